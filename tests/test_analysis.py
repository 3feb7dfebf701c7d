"""The shared analyses, against hand-worked modules and against following every path."""

import networkx
import pytest
from support import cli, seeded

from instrument import analysis, ir
from instrument.analysis import Argument, CallGraph

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

TABLES = """
@tile = internal addrspace(3) global [8 x i32] undef
@table = global [1 x ptr] [ptr @listed]
@outer = global ptr @table
@slot = global ptr null
@llvm.compiler.used = appending global [1 x ptr] [ptr @only_called], section "llvm.metadata"
@other_name = alias void (), ptr @aliased
define void @leaf() {
  store i32 0, ptr addrspace(3) @tile
  ret void
}
define void @listed() {
  call void @leaf()
  ret void
}
define void @stored() {
  ret void
}
define void @aliased() {
  ret void
}
define void @only_called() {
  ret void
}
define ptx_kernel void @fills() {
  call void @stored()
  store ptr @stored, ptr @slot
  call void @only_called()
  ret void
}
define ptx_kernel void @calls_argument(ptr %f) {
  call void %f()
  ret void
}
declare void @unseen(ptr)
define ptx_kernel void @hands_table_on() {
  call void @unseen(ptr @outer)
  call void @other_name()
  call void asm "// @stored", ""()
  ret void
}
define ptx_kernel void @launches(ptr %p) {
  %only_compared = icmp eq ptr %p, @table
  call void @unseen(ptr @fills)
  ret void
}
"""


def names(functions):
    return {each.name for each in functions}


@pytest.mark.parametrize(
    ("kernel", "reached"),
    [
        ("fills", {"stored", "only_called"}),
        ("calls_argument", {"listed", "leaf", "stored", "aliased"}),
        ("hands_table_on", {"listed", "leaf", "aliased"}),
        ("launches", {"fills", "stored", "only_called"}),
    ],
)
def test_a_kernel_reaches_all_that_a_function_pointer_may_lead_to(kernel, reached):
    module = ir.Module(TABLES)
    calls, start = CallGraph(module), module.function(kernel)
    assert names(calls.reached_from(start)) == {kernel, *reached}
    assert ("tile" in calls.symbols_reached(start)) == ("leaf" in reached)


def test_a_launch_is_not_a_call():
    module = ir.Module(TABLES)
    calls, function = CallGraph(module), module.function("only_called")
    assert names(calls.kernels_reaching(function)) == {"fills", "launches"}
    assert names(calls.kernels_reaching(function, launches=False)) == {"fills"}


STRUCT = """
define ptx_kernel void @k(i32 %n, ptr byval({{ i64, [2 x ptr] }}) %s, i64 %i) {{
  %second = getelementptr {{ i64, [2 x ptr] }}, ptr %s, i64 0, i32 1, i64 1
  %field = load ptr, ptr %second
  %any = getelementptr {{ i64, [2 x ptr] }}, ptr %s, i64 0, i32 1, i64 %i
  %indexed = load ptr, ptr %any
  %past = getelementptr i8, ptr %second, i64 4
  %overhanging = load i64, ptr %past
  {extra}
  ret void
}}
"""


@pytest.mark.parametrize(
    ("extra", "is_unchanged"),
    [
        ("call void @llvm.memcpy.p0.p0.i64(ptr %field, ptr %s, i64 8, i1 false)", True),
        ("call void @llvm.memcpy.p0.p0.i64(ptr %s, ptr %field, i64 8, i1 false)", False),
        ("store ptr null, ptr %any", False),
        ("store ptr %second, ptr %field", False),
        ("call void @unseen(ptr %past)", False),
    ],
)
def test_fields_are_arguments_while_nothing_can_change_their_struct(extra, is_unchanged):
    (kernel,) = ir.Module(STRUCT.format(extra=extra)).kernels
    found = {value.name: place for value, place in analysis.kernel_arguments(kernel).items()}
    fields = {"field": Argument(1, 16)} if is_unchanged else {}
    assert found == {"n": Argument(0), "i": Argument(2), **fields}
    space = analysis.Spaces(kernel).of(ir.Value(ir.PTR, "%indexed"))
    assert space == ("global" if is_unchanged else "generic")


LEAVES = {"%a": "local", "%g": "global", "%s": "shared", "%loaded": "generic"}
POINTERS = """
@tile = addrspace(3) global i32 undef
define ptx_kernel void @k(ptr %g, i1 %c) {{
entry:
  %a = alloca [64 x i8]
  %s = addrspacecast ptr addrspace(3) @tile to ptr
  %loaded = load ptr, ptr %g
{}
  ret void
}}
"""


@seeded(100)
@hypothesis.given(st.lists(st.tuples(st.integers(0, 99), st.integers(-9, 99)), max_size=8))
def test_roots_spaces_and_offsets_agree_with_every_path(steps):
    # Each pointer's possible (leaf, offset) pairs; the offset is None once a select is passed.
    places, lines = {leaf: {(leaf, 0)} for leaf in LEAVES}, []
    for number, (first, second) in enumerate(steps):
        known, made = list(places), f"%p{number}"
        one, other = known[first % len(known)], known[second % len(known)]
        if second % 2:
            lines.append(f"  {made} = select i1 %c, ptr {one}, ptr {other}")
            places[made] = {(leaf, None) for leaf, _ in places[one] | places[other]}
        else:
            lines.append(f"  {made} = getelementptr i16, ptr {one}, i64 {second}")
            places[made] = {
                (leaf, at if at is None else at + 2 * second) for leaf, at in places[one]
            }
    lines += (f"  store i8 0, ptr {each}" for each in places)
    (kernel,) = ir.Module(POINTERS.format("\n".join(lines))).kernels
    spaces = analysis.Spaces(kernel)
    for text, possible in places.items():
        pointer, leaves = ir.Value(ir.PTR, text), {leaf for leaf, _ in possible}
        found = [root.text.replace("@tile", "%s") for root in analysis.roots(kernel, pointer)]
        assert sorted(found) == sorted(leaves)
        assert spaces.of(pointer) == (LEAVES[leaves.pop()] if len(leaves) == 1 else "generic")
    uses = analysis.uses_of(kernel, ir.Value(ir.PTR, "%a"))
    assert {a.pointer.text: None if a.is_indexed else a.offset for a in uses.accesses} == {
        text: at for text, possible in places.items() for leaf, at in possible if leaf == "%a"
    }


@seeded(100)
@hypothesis.given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=6, max_size=6))
def test_bits_flow_along_every_path(targets):
    body = "".join(
        f"b{n}:\n  br i1 %c, label %b{a}, label %b{b}\n" for n, (a, b) in enumerate(targets)
    )
    (function,) = ir.Module(f"define void @f(i1 %c) {{\n{body}}}\n").definitions
    blocks, graph = function.blocks, ir.control_flow_graph(function)
    live = {blocks[0], *networkx.descendants(graph, blocks[0])}
    found = analysis.flow_forward(function, 0, lambda block, bits: bits | 1 << blocks.index(block))
    assert set(found) == live
    for block in live:
        earlier = {
            each
            for each in live
            if any(networkx.has_path(graph, after, block) for after in each.successors)
        }
        assert found[block] == sum(1 << blocks.index(each) for each in earlier)


def test_a_kernel_filter_keeps_what_another_kernel_put_in_the_table(tmp_path):
    (source := tmp_path / "table.cu").write_text("""
        __device__ void overrun(int* p) { p[4] = 1; }
        __device__ void (*table[1])(int*);
        __global__ void fill() { table[0] = overrun; }
        __global__ void use(int* p) { table[0](p); }
        int main() {
          int* p;
          cudaMalloc(&p, 4 * sizeof(int));
          fill<<<1, 1>>>();
          use<<<1, 1>>>(p);
          cudaFree(p);
        }""")
    done = cli("run", "--tool=memcheck:kernel=use", source, status=66)
    assert "table.cu:2: error:" in done.stderr
