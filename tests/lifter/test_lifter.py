"""What the lifter makes of PTX modules, damaged ones included."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_ptx import HEAD
from support import seeded

from instrument import InstrumentError, ir
from instrument.analysis import roots
from instrument.ir import llvm
from instrument.pipeline import variables
from instrument.platforms.cuda import lowering
from instrument.ptx import module as ptx
from instrument.ptx.lifter import lift
from instrument.ptx.module import parse_module

SAMPLE = """// a comment with { and "
.version 8.0
.target sm_90a
.address_size 64
.extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);
.global .align 1 .b8 $str[3] = {104, 105};
.const .align 4 .f32 grid[2][2] = {{0f3F800000}, {2.0, -1.0}};
.global .attribute(.managed) .align 4 .u32 count = 3;
.extern .shared .align 16 .b8 sized[];
.func (.param .b32 r) next(.param .b32 x) {
  .reg .b32 %r<2>;
  ld.param.u32 %r0, [x]; add.s32 %r1, %r0, 1; st.param.b32 [r+0], %r1; ret;
}
.global .align 8 .u64 table[3] = {next, 0, generic(grid)+4};
.visible .entry direct(.param .u64 p, .param .align 8 .b8 s[16]) .maxntid 32, 1, 1 {
  .reg .b32 %r<3>; .reg .b64 %d<3>; .reg .pred %p; .reg .f32 %f<2>;
  .loc 1 5 1
  ld.param.u64 %d0, [s+8]; mov.u32 %r0, %tid.x;
top:
  .pragma "nounroll";
  .loc 1 2 3, function_name $L__s, inlined_at 1 5 1
  { .param .b32 a; .param .b32 b; st.param.b32 [a], %r0;
    call.uni (b), next, (a); ld.param.b32 %r0, [b]; }
  ld.const.v2.f32 {%f0, %f1}, [grid+8]; mul.f32 %f0, %f0, %f1;
  shfl.sync.up.b32 %r1|%p, %r0, 1, 0, -1;
  @%p st.global.f32 [%d0+4], %f0;
  atom.shared.add.u32 %r2, [sized], %r1; setp.lt.u32 %p, %r0, 9;
  @%p bra top;
  red.global.add.u32 [count], 1;
}
.visible .entry indirect() {
  .reg .b64 %d<2>;
  ld.global.u64 %d0, [table]; mov.u64 %d1, $str;
  { .param .b32 a; .param .b32 b; st.param.b32 [a], 1;
    t: .callprototype (.param .b32 _) _ (.param .b32 _); call (b), %d0, (a), t; }
  { .param .b64 a; .param .b32 b; st.param.b64 [a], %d1; call (b), vprintf, (a, a); }
}
.file 1 "/caf\\303\\251/a.cu"
.section .debug_str { $L__s: .b8 102,0 }
"""


def kernel(body, parameters=".param .u64 a, .param .u64 b"):
    registers = ".reg .b32 %r<9>; .reg .b64 %d<9>; .reg .f32 %f<9>; .reg .pred %p<2>;"
    loads = "ld.param.u64 %d0, [a]; ld.param.u64 %d1, [b]; mov.u32 %r0, %tid.x;"
    return f"{HEAD}.visible .entry k({parameters}) {{ {registers} {loads}\n{body} }}\n"


def lifted(*texts, roots=None):
    made = lift([parse_module(each) for each in texts], roots)
    assert not made.refused
    return ir.Module(llvm.read(made.text))


def round_trip(text):
    machine = lowering.machine("sm_90a")
    return llvm.emit_assembly(llvm.transform(str(lifted(text)), machine, ["O3"]), machine, 3)


def test_the_top_level():
    module = parse_module(SAMPLE)
    assert (module.target, module.files) == ("sm_90a", {1: "/café/a.cu"})
    assert {
        name: (each.is_kernel, each.is_defined, each.references, each.uses_function_pointers)
        for name, each in module.functions.items()
    } == {
        "vprintf": (False, False, set(), False),
        "next": (False, True, set(), False),
        "direct": (True, True, {"next", "grid", "sized", "count"}, False),
        "indirect": (True, True, {"table", "$str", "vprintf"}, True),
    }
    assert {
        name: (each.space, each.size, each.is_defined, each.is_managed, each.references)
        for name, each in module.variables.items()
    } == {
        "$str": ("global", 3, True, False, set()),
        "grid": ("const", 16, True, False, set()),
        "count": ("global", 4, True, True, set()),
        "sized": ("shared", 0, False, False, set()),
        "table": ("global", 24, True, False, {"next", "grid"}),
    }


def test_only_what_the_roots_reach_is_lifted():
    module = lifted(SAMPLE, roots=["indirect"])
    assert {each.name for each in module.definitions} == {"indirect", "next"}
    assert {each.name for each in variables.shared(module)} == {"table", "grid"}
    assert module.variable("$str").data == b"hi\0"
    assert module.variable("grid").data.hex() == "0000803f" + "00000000" + "00000040" + "000080bf"
    assert "ptr @next" in str(module.variable("table"))


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("levitate.b32 %r0;", "the PTX instruction levitate.b32, which is unknown"),
        ("ld.global.warm.u32 %r0, [%d0];", "has the unknown qualifier .warm"),
        ("add.s32 %r0, %r1;", "the PTX instruction add.s32 with such operands"),
        ("mov.u32 %r0, %r9;", "the name %r9, which is not declared"),
        ("bra nowhere;", "damaged: there is no label nowhere"),
        ("ld.local.u32 %r0, [%r0]; st.u32 [%d0], %r0;", "a 32-bit address of local"),
        ("{" * 65 + "}" * 65, "nested more than 64 deep"),
    ],
)
def test_a_kernel_that_cannot_be_lifted_leaves_the_others(statement, reason):
    helper = kernel(statement).replace(".visible .entry k", ".func helper")
    caller = ".entry caller() { call helper, (0, 0); }\n.entry other() { ret; }"
    made = lift([parse_module(helper + caller)])
    assert list(made.refused) == ["caller"] and reason in made.refused["caller"]
    assert [each.name for each in ir.Module(made.text).definitions] == ["other"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "this is not PTX"),
        (".version 8.0\n.address_size 64", "names no architecture"),
        (HEAD.replace("64", "32"), "32-bit addresses"),
        (HEAD + "\n\nnonsense", "line 6: 'nonsense' is not understood"),
        (HEAD + ".global .u32 x; .global .u32 x;", "x is defined twice"),
        (HEAD + ".global .u32 x[99999999999999];", "impossible size"),
        (HEAD + " " * 2000, "has more than"),
    ],
    ids=lambda value: value[-20:].strip(),
)
def test_damaged_modules(text, cause, monkeypatch):
    monkeypatch.setattr(ptx, "MAX_BYTES", 2000)
    with pytest.raises(InstrumentError, match=cause):
        parse_module(text)


TOKENS = re.findall(r"[\w$%]+|\s+|.", SAMPLE)
POSITIONS = st.integers(0, len(TOKENS) - 1)
EDITS = st.lists(
    st.tuples(POSITIONS, st.sampled_from(["", "9" * 30, *sorted({*TOKENS})])), max_size=3
)


@seeded(400)
@given(EDITS)
def test_any_damage_is_refused_or_gives_valid_ir(edits):
    tokens = list(TOKENS)
    for position, token in edits:
        tokens[position] = token
    try:
        module = parse_module("".join(tokens))
    except InstrumentError:
        return
    made = lift([module])
    kept = {each.name for each in ir.Module(llvm.read(made.text)).kernels}
    kernels = {
        name for name, each in module.functions.items() if each.is_kernel and each.is_defined
    }
    assert kept == kernels - made.refused.keys()


def test_modules_are_linked_by_name():
    def module(text, number):
        return f"""{HEAD}.global .b8 $str[1] = {{{number}}}; .common .global .u32 pool[{number}];
            .func own() {{ .reg .b64 %d; mov.u64 %d, $str; st.u64 [pool], %d; }}
            {text} {{ call own; call shared; st.global.u32 [pool], {number}; }}"""

    first = module(".weak .func shared() { trap; } .visible .entry k()", 1)
    linked = lifted(first, module(".visible .func shared()", 2), roots=["k"])
    assert len(linked.definitions) == 4 and "store i32 2" in str(linked.function("shared"))
    assert sorted(each.data for each in linked.variables if each.is_constant) == [b"\1", b"\2"]
    assert linked.layout.size(linked.variable("pool").type) == 8


WIDE = "mul.wide.u32 %d2, %r0, 4;"
SHARED = ".shared .b32 tile[8]; mov.u32 %r1, tile;"


@pytest.mark.parametrize(
    ("body", "origins"),
    [
        (f"{WIDE} add.s64 %d3, %d2, %d1;", {"%1"}),
        ("mad.wide.u32 %d2, %r0, 4, %d0; sub.s64 %d3, %d2, %d1;", {"%0"}),
        (f"{WIDE} and.b64 %d2, %d2, 0xFFFFFFFFF0; add.s64 %d3, %d2, %d1;", {"%1"}),
        ("setp.eq.u32 %p0, %r0, 0; selp.b64 %d3, %d0, %d1, %p0;", {"%0", "%1"}),
        (
            "mov.b64 %d3, %d0; L: add.s64 %d3, %d3, 4; setp.ne.u64 %p0, %d3, %d1; @%p0 bra L;",
            {"%0"},
        ),
        ("ld.u64 %d4, [%d0]; add.s64 %d3, %d4, 8;", {"load"}),
        ("cvta.to.global.u64 %d4, %d1; add.s64 %d3, %d0, %d4;", {"%1"}),
        (
            f"{SHARED} add.s32 %r2, %r0, %r1; cvt.u64.u32 %d4, %r2; cvta.shared.u64 %d3, %d4;",
            {"@tile"},
        ),
        # Either may be the pointer, and a distance may lead from one object to another.
        ("add.s64 %d3, %d0, %d1;", {"inttoptr"}),
        (
            "st.u8 [%d0], 0; st.u8 [%d1], 0; sub.s64 %d4, %d1, %d0; add.s64 %d3, %d0, %d4;",
            {"inttoptr"},
        ),
    ],
)
def test_an_address_leads_to_its_object_or_to_none(body, origins):
    (function,) = lifted(kernel(f"{body} st.u32 [%d3+4], 7;")).kernels
    *_, store = (each for each in function.instructions if each.opcode == "store")
    found = {each: function.definition(each) for each in roots(function, store.operands[1])}
    assert {made.opcode if made else value.text for value, made in found.items()} == origins


def test_a_local_address_may_be_cut_to_32_bits():
    body = """.local .b32 words[8]; mov.u64 %d2, words; add.u64 %d2, %d2, 4; cvt.u32.u64 %r1, %d2;
        L: st.local.b32 [%r1], 1; add.s32 %r1, %r1, 4; sub.s32 %r0, %r0, 1;
        setp.ne.u32 %p0, %r0, 0; @%p0 bra L; sub.s32 %r2, %r1, %r0; st.local.b32 [%r2+-4], 2;"""
    (function,) = lifted(kernel(body)).kernels
    stores = [each for each in function.instructions if each.opcode == "store"]
    found = [root for each in stores for root in roots(function, each.operands[1])]
    assert [function.definition(each).opcode for each in found] == ["alloca"] * 2


def handing_on(body):
    """Each of 32 threads has two pointers and a slot in shared memory, and writes through %d3."""
    return f"""{HEAD}.extern .shared .align 16 .b8 room[];
    .entry k(.param .u64 .ptr .global a, .param .u64 .ptr .global b) .reqntid 32 {{
      .reg .b64 %d<5>; .reg .b32 %r<7>; .reg .pred %p;
      ld.param.b64 %d0, [a]; ld.param.b64 %d1, [b]; mov.u32 %r0, %tid.x;
      mad.wide.u32 %d2, %r0, 4, %d0; mad.wide.u32 %d4, %r0, 4, %d1;
      mov.b32 %r1, room; shl.b32 %r2, %r0, 3; xor.b32 %r3, %r2, 40;
      add.s32 %r2, %r1, %r2; add.s32 %r3, %r1, %r3; setp.lt.u32 %p, %r0, 9;
      {body} st.global.u32 [%d3], 7; }}"""


PUT, TAKE = "st.shared.b64 [%r2], %d2; bar.sync 0;", "ld.shared.b64 %d3, [%r3];"


@pytest.mark.parametrize(
    ("body", "is_followed"),
    [
        (PUT + TAKE, True),
        (f"st.shared.b64 [%r2], %d4; bar.sync 0; st.shared.b64 [%r2+256], %d4; {PUT} {TAKE}", True),
        (
            f"{PUT} sub.s32 %r3, %r2, %r1; sub.s32 %r3, %r1, %r3; ld.shared.b64 %d3, [%r3+248];",
            True,
        ),
        (
            """mov.b64 {%r4, %r5}, %d2; shfl.sync.bfly.b32 %r4, %r4, 1, 31, -1;
            shfl.sync.bfly.b32 %r5, %r5, 1, 31, -1; mov.b64 %d3, {%r4, %r5};""",
            True,
        ),
        (f"{PUT} ld.shared.b64 %d3, [%r3+8];", False),
        (f"{PUT} st.shared.b64 [%r2+64], %d4; bar.sync 0; {TAKE}", False),
        (f"{PUT} @%p st.shared.b64 [%r2], %d4; bar.sync 0; {TAKE}", False),
        (f"{PUT} st.u64 [%d1], %d4; bar.sync 0; {TAKE}", False),
        (f"selp.b64 %d2, %d2, %d4, %p; {PUT} {TAKE}", False),
        (f"ld.global.b64 %d2, [%d2]; {PUT} {TAKE}", False),
    ],
    ids=lambda value: value if isinstance(value, bool) else "",
)
def test_a_pointer_from_another_thread_leads_to_the_one_object_that_it_can(body, is_followed):
    (function,) = lifted(handing_on(body)).kernels
    *_, store = (each for each in function.instructions if each.opcode == "store")
    (root,) = roots(function, store.operands[1])
    assert (root.text == "%0") if is_followed else function.definition(root)


def test_a_constant_guard_is_decided():
    body = """mov.pred %p0, -1; @%p0 st.u32 [%d0], 1; @!%p0 ld.u32 %r0, [%d1]; st.u32 [%d1], %r0;"""
    (function,) = lifted(kernel(body)).kernels
    assembly = [each.assembly.template for each in function.instructions if each.assembly]
    assert assembly == ["st.u32 [$0], 1;"]


@pytest.mark.parametrize(
    "statements",
    [
        ["mul.f32 %f2, %f0, %f1;", "add.f32 %f0, %f2, %f1;"],
        ["mul.rn.f32 %f2, %f0, %f1;", "add.rn.f32 %f0, %f2, %f1;"],
        ["fma.rn.ftz.f32 %f2, %f0, %f1, %f1;", "div.rn.f32 %f0, %f2, %f1;"],
        ["atom.sys.global.add.u32 %r1, [%d1], 1;", "atom.cta.global.exch.b32 %r1, [%d1], 1;"],
        ["atom.acq_rel.gpu.global.or.b32 %r1, [%d1], 1;", "atom.global.add.u32 %r1, [%d1], 1;"],
        ["ld.acquire.gpu.global.u32 %r1, [%d1];", "st.global.cs.u32 [%d1], %r1;"],
        ["ld.volatile.global.b32 %r1, [%d1];", "ld.volatile.global.b32 %r1, [%d1];"],
        ["ld.global.nc.b32 %f0, [%d1];", "griddepcontrol.wait;", "ld.global.nc.b32 %f1, [%d1];"],
    ],
    ids=lambda statements: statements[0].split()[0],
)
def test_qualifiers_survive_llvm(statements):
    load, store = "ld.v2.f32 {%f0, %f1}, [%d0];", "st.v2.f32 [%d0+8], {%f0, %f1};"
    wanted = [each.split()[0].rstrip(";") for each in statements]
    found = re.findall(
        r"^\s*([\w.]+)", round_trip(kernel(load + "".join(statements) + store)), re.M
    )
    assert [each for each in found if each in wanted] == wanted


@pytest.mark.parametrize("pragma", ["", '.pragma "nounroll";'])
def test_loops_are_left_for_ptxas_to_unroll(pragma):
    loop = "st.volatile.u32 [%d0], %r1; add.s32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 8; @%p0 bra L;"
    text = round_trip(kernel(f"mov.u32 %r1, 0; L: {pragma} {loop}"))
    assert (text.count("st.volatile"), "nounroll" in text) == (1, bool(pragma))


def test_accumulators_are_read_only_after_their_wait():
    product = (
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%f0,%f1,%f2,%f3}, %d1, %d1, 1,1,1,0,0;"
    )
    body = f"""ld.v4.f32 {{%f0,%f1,%f2,%f3}}, [%d0]; wgmma.fence.sync.aligned; {product}
        wgmma.commit_group.sync.aligned; mov.f32 %f4, %f0; wgmma.wait_group.sync.aligned 0;
        st.f32 [%d0], %f4;"""
    (function,) = lifted(kernel(body)).kernels
    *_, wait, pin, store, _ = function.instructions
    assert "wait_group" in wait.text and pin.assembly.has_side_effects
    assert store.operands[0] == pin.value


def test_products_in_a_loop_that_may_be_skipped_are_not_serialised():
    zeros = "".join(f"mov.f32 %f{n}, 0f00000000;" for n in range(4))
    body = f"""{zeros} setp.eq.u32 %p0, %r0, 0; @%p0 bra END; {zeros}
        L: wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%f0,%f1,%f2,%f3}}, %d1, %d1, 1,1,1,0,0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;
        sub.s32 %r0, %r0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra L;
        END: wgmma.wait_group.sync.aligned 0; st.v4.f32 [%d0], {{%f0,%f1,%f2,%f3}};"""
    said = lowering.run_ptxas(round_trip(kernel(body)).encode(), "sm_90a", ["-v"], "ptxas").messages
    assert "registers" in said and "serialized" not in said


def test_unusual_operands_still_assemble():
    body = """.shared .b64 tile[2]; .reg .b128 %q; .reg .f64 %x; .reg .b16 %h;
        mapa.shared::cluster.u32 %r1, tile, 1; ld.shared::cluster.f64 %x, [%r1+8];
        mul.f64 %x, %x, 1e3; st.f64 [%d0+-8], %x; elect.sync _|%p0, -1;
        mov.b128 %q, {%d0, %d1}; @!%p0 atom.exch.b128 %q, [%d0], %q; st.b128 [%d1], %q;
        vadd.s32.u32.s32 %r2, %r0.b1, %r1.h0; cvt.u64.u32 %d2, %clock;
        st.v2.u32 [%d2], {%r2, WARP_SZ};"""
    original = kernel(body).replace("8.0", "8.3").replace("sm_75", "sm_90")
    for text in (original, round_trip(original)):
        assert lowering.run_ptxas(text.encode(), "sm_90a", [], "ptxas").data
    assert all(each in text for each in ("1e3", ".b1", ".h0", "%clock", "atom.exch.b128"))


def test_each_part_of_a_frame_is_as_aligned_as_its_accesses():
    text = f"""{HEAD}
    .visible .entry k() {{
      .local .align 16 .b8 __local_depot0[48];
      .reg .b64 %SP, %SPL, %d;
      mov.u64 %SPL, __local_depot0; cvta.local.u64 %SP, %SPL;
      add.u64 %d, %SP, 4; st.u32 [%d], 1;
      st.v2.u64 [%SP+16], {{%d, %d}}; st.u64 [%SP+32], %d;
    }}"""
    (kernel,) = ir.Module(lift([parse_module(text)]).text).kernels
    stores = [each for each in kernel.instructions if each.opcode == "store"]
    assert [each.alignment for each in stores] == [4, 16, 8]
    for store in stores:
        place = ir.decompose(kernel, store.operands[1])
        assert kernel.definition(place.base).alignment % store.alignment == 0
        assert place.constant % store.alignment == 0
