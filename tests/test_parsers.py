"""Each parser reads back what was written, and answers damage with an error of ours."""

import contextlib
import json
import struct
import subprocess
from typing import Literal

import pytest
from support import PROGRAMS, ROOT, program, seeded

from instrument import InstrumentError, Pass, ir
from instrument.dialects.discovery import discover
from instrument.ir import llvm
from instrument.plugin import loading
from instrument.ptx import syntax as ptx
from instrument.reports import text
from instrument.results import merging
from instrument.run.reporting import make_report
from instrument.toolchain.flags import sort_flags

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies
quick = seeded(200)


@st.composite
def damaged(draw, samples, pieces):
    """A sample with a few runs of it deleted, or replaced by pieces."""
    sample = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(sample)))
        end = start + draw(st.integers(0, 8))
        sample = sample[:start] + draw(st.sampled_from(pieces)) + sample[end:]
    return sample


# LLVM IR

SCALARS = st.sampled_from([ir.I8, ir.I16, ir.I64, ir.FLOAT, ir.DOUBLE, ir.PTR, ir.PointerType(3)])
TYPES = st.recursive(
    SCALARS
    | st.builds(ir.IntType, st.integers(1, 200))
    | st.builds(ir.VectorType, st.integers(1, 9), SCALARS),
    lambda inner: (
        st.builds(ir.ArrayType, st.integers(0, 5), inner)
        | st.builds(ir.StructType, st.lists(inner, max_size=4).map(tuple), st.booleans())
    ),
    max_leaves=8,
)
NAMES = st.text(st.characters(exclude_characters="\0", codec="utf-8"), max_size=8).map("v".__add__)


@hypothesis.settings(quick, max_examples=80)
@given(TYPES, NAMES, st.binary(min_size=1).filter(any))
def test_types_names_and_strings_survive_llvm(type, name, data):
    module = ir.Module(llvm.read('target datalayout = "e-p3:32:32-i64:64-i128:128-v16:16"'))
    string = module.add_string(data)
    module.declare(name, ir.FunctionType(type, (type,)))
    module.add_function(f"""define i64 @size() {{
        ret i64 ptrtoint (ptr getelementptr ({type}, ptr null, i64 1) to i64)\n}}""")
    module.keep([module.function(name), module.variable(string.name)])
    again = ir.Module(llvm.transform(str(module), llvm.Machine("nvptx64"), ["O1"]))
    assert again.function(name).type == ir.FunctionType(type, (type,))
    assert again.variable(string.name).data == data + b"\0"
    assert module.layout.size(type) == again.function("size").blocks[0].last.operands[0].as_int


INSTRUCTIONS = [
    '%x = load atomic volatile i32, ptr addrspace(3) @"a b" syncscope("block") acquire, align 4',
    "%x = tail call noundef { i32, ptr } (ptr, ...) @f(ptr byval([2 x i8]) align 1 %p, i1 true)",
    '%x = call i32 asm sideeffect "mov.u32 $0, 1;", "=r"(), !srcloc !1',
    "%x = getelementptr inbounds nuw [4 x <2 x float>], ptr %p, i64 0, i64 %i",
    "%x = phi double [ 1.000000e+00, %a ], [ 0x7FF0000000000000, %b ]",
    "%x = extractvalue { i8, [2 x i32] } %s, 1, 0",
    "%x = cmpxchg weak ptr %p, i64 0, i64 1 acq_rel monotonic, align 8",
    "%x = shufflevector <2 x i8> %a, <2 x i8> poison, <4 x i32> zeroinitializer",
    "switch i32 %x, label %a [ i32 1, label %b ]",
    "invoke void @f(i64 ptrtoint (ptr @g to i64)) to label %a unwind label %b",
]


@quick
@given(damaged(INSTRUCTIONS, ["", *'[]{}<>(),"%@!9', " ", " i32 ", "²"]))
@hypothesis.example("%x = shufflevector <2 x i8> %a")
@hypothesis.example("%x = extractvalue { i8 } %s, 9")
def test_a_damaged_instruction(line):
    source = f"define void @f() {{\n  {line}\n}}\n"
    module = ir.Module(source)
    with contextlib.suppress(ir.IRSyntaxError):
        for instruction in module.function("f").instructions:
            assert all(operand.text in line for operand in instruction.operands)
    assert str(module) == source


# Inline PTX

REGISTERS = st.builds(ptx.Placeholder, st.integers(0, 40)) | st.builds(
    ptx.Name, st.sampled_from(["a", "%tid.x", "_", "%r12"])
)
OPERANDS = (
    REGISTERS
    | st.builds(ptx.Number, st.integers(-(2**63), 2**64))
    | st.builds(ptx.Group, st.just("{"), st.lists(REGISTERS, min_size=1, max_size=4).map(tuple))
    | st.builds(
        lambda base, offset: ptx.Memory((ptx.Arithmetic("+", base, ptx.Number(offset)),)),
        REGISTERS,
        st.integers(-99, 99),
    )
)
OPERATIONS = st.builds(
    ptx.Operation,
    st.sampled_from(["ld", "st", "cp", "mov"]),
    st.lists(st.sampled_from(["global", "shared::cta", "v4", "u32", "L2::128B"])).map(tuple),
    st.lists(OPERANDS, max_size=4).map(tuple),
    st.none() | REGISTERS | st.builds(ptx.Negated, REGISTERS),
)


def written(item):
    match item:
        case ptx.Placeholder(index):
            return f"${index}"
        case ptx.Name(name):
            return name
        case ptx.Number(value):
            return hex(value) if value % 2 else str(value)
        case ptx.Negated(inner):
            return f"!{written(inner)}"
        case ptx.Group(_, items):
            return f"{{{', '.join(map(written, items))}}}"
        case ptx.Memory((address,)):
            return f"[{written(address.left)}+{written(address.right)}]"
    guard = f"@{written(item.predicate)} " if item.predicate else ""
    return f"{guard}{item.mnemonic} {', '.join(map(written, item.operands))};"


@quick
@given(st.lists(OPERATIONS, max_size=3), st.sampled_from(["", "\n\t", " // st;\n", "/* ; */"]))
def test_ptx_reads_back(operations, separator):
    assert ptx.parse(separator.join(map(written, operations))) == tuple(operations)


STATEMENTS = [
    "{ .reg .pred p<2>; setp.ne.u32 p0, $2, 0; @!p0 ld.global.v2.u16 {$0, _}, [$1+(4*2)]; }",
    "{ .reg .u64 a; cvta.to.global.u64 a, $1; add.u64 a, a, 0x10; atom.cas.b32 $0, [a], $2, 1; }",
    "cp.async.ca.shared.global [$2], [$1], 16, $2; shfl.sync.up.b32 $0|p, $2, 1, 0, -1;",
    "{ .reg .s64 a; cvt.s64.s32 a, $2; st.f32 [a], 0f3F800000; red.add.f64 [$1], 1.5; }",
]


@hypothesis.settings(quick, max_examples=600)
@given(damaged(STATEMENTS, ["", *"[]{}(),;.@!|+-/<$09 ", "$7", "1.5", "[$1]", ".b8"]))
@hypothesis.example("setp.e.u32 p, $2, 0; @p st.u32 [$1], 1;")
def test_damaged_ptx_gives_valid_sites_or_none(template):
    module = ir.Module(f"""define void @f(ptr %p, i32 %n) {{
  %x = call i32 asm sideeffect "{template}", "=r,l,r"(ptr %p, i32 %n)
  ret void\n}}\n""")
    for site in discover(module, "device", set()).sites:
        for part in (site.address, site.length, site.value, site.predicate):
            if part:
                part(site.before())
        if site.result:
            site.result(site.after())
    llvm.verify(str(module))


# Results

TABLE = {
    "format": 1,
    "device": "cpu",
    "incomplete": [],
    "kernels": ["k()"],
    "host_sites": [],
    "tools": [{"name": "count", "file": None, "digest": None, "reports": True, "options": {}}],
    "frames": [["a.cu", 7, 3, "k"]],
    "device_sites": [
        {"kind": "read", "space": "global", "size": 4, "operation": "load"}
        | {"kernel": 0, "stack": [0], "own": 0}
    ],
    "counters": [[["count.executions.in_global", 0, 2]]],
    "indexed_counters": ["count.executions.in_global"],
}
FINDING = {"tool": "t", "kind": "k", "severity": "error", "message": "m", "kernel": "k()"}
FINDING |= {"file": "a.cu", "line": 7, "site": 0, "count": 1, "related": [["allocated", 0]]}
ENTRIES = [
    {"format": 1, "pid": 12},
    {"module": TABLE, "device_base": 0, "host_base": 1},
    {"counters": 0, "values": [21], "indexed": [[0, 100]]},
    {"host_counter": "t.n.a", "values": [[0, 5]]},
    {"records": struct.pack("<IHBBQ", 0, 0x8001, 1, 0xA5, 9).hex()},
    {"finding": FINDING, "id": 0},
    {"repeats": 0, "count": 3},
    {"end": 0},
]
JOURNAL = "".join(json.dumps(entry) + "\n" for entry in ENTRIES)


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    file = tmp_path_factory.mktemp("results") / "12.instrument.jsonl"

    def read(content):
        file.write_text(content)
        report = make_report(merging.read(file.parent))
        text.render(report)
        json.dumps(report.as_json())
        assert report.exit_status in range(256)
        return report

    return read


def test_the_documented_results_format(report_of):
    report = report_of(JOURNAL)
    assert (report.complete, report.exit_status, report.findings[0].count) == (True, 66, 3)
    assert [(row.file, row.line, row.count) for row in report.sites] == [("a.cu", 7, 2 * 21 + 100)]
    assert report_of("\ufeff" + JOURNAL.replace("\n", "\r\n") + "\r\n") == report
    with pytest.raises(InstrumentError, match="has format 2, and this release reads 1"):
        report_of(JOURNAL.replace('"format": 1', '"format": 2', 1))


@quick
@given(st.integers(0, len(JOURNAL) - 2))
def test_results_that_are_cut_short_are_incomplete(report_of, size):
    assert not report_of(JOURNAL[:size]).complete


def places(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


@hypothesis.settings(quick, max_examples=800)
@given(
    st.sampled_from(list(places(ENTRIES))),
    st.sampled_from([None, -1, 10**30, 0.5, float("inf"), "x", [], {}, [[]], "absent"]),
)
def test_damaged_results_are_refused_or_reported(report_of, place, value):
    entries = holder = json.loads(json.dumps(ENTRIES))
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    if value == "absent":
        del holder[place[-1]]
    with contextlib.suppress(InstrumentError):
        report_of("".join(json.dumps(entry) + "\n" for entry in entries))


# The runtime's JSON


@pytest.fixture(scope="module")
def runtime_parse(tmp_path_factory):
    echo = tmp_path_factory.mktemp("json") / "echo"
    sources = PROGRAMS / "json_echo.cpp", ROOT / "runtime/host/json.cpp"
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover", "-D_GLIBCXX_ASSERTIONS"
    command = [program("g++"), "-std=c++17", f"-I{ROOT}/runtime/include", *sources, "-o", echo]
    if subprocess.run([*command, *checks]).returncode or subprocess.run(echo, input=b"").returncode:
        subprocess.run([*command, checks[-1]], check=True)  # the sanitizers do not work everywhere
    with subprocess.Popen(echo, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:

        def parse(content):
            child.stdin.write(content.encode().hex().encode() + b"\n")
            child.stdin.flush()
            return json.loads(child.stdout.readline().decode(errors="replace"))

        yield parse


def as_echoed(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [
        int(value) if isinstance(value, int | float) else 0,
        value if isinstance(value, str) else "",
        list(value) if isinstance(value, dict) else [],
        *map(as_echoed, items),
    ]


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(-1e18, 1e18)
    | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=10,
)


@quick
@given(JSON, st.booleans(), st.sampled_from([None, 1]))
def test_the_runtime_reads_what_python_writes(runtime_parse, value, is_ascii, indent):
    content = json.dumps(value, ensure_ascii=is_ascii, indent=indent)
    assert runtime_parse(content) == as_echoed(value)


def test_the_runtime_reads_numbers_beyond_its_range(runtime_parse):
    numbers = [2**64 - 1, 1e300, -(10**30)]
    assert runtime_parse(json.dumps(numbers)) == as_echoed([-1, 2**63 - 1, -(2**63)])


@quick
@given(damaged([json.dumps(TABLE), '["\\ud83d\\ude00\\n"]'], ["", *'[]{}",:\\-', "\\u", "[" * 99]))
def test_the_runtime_survives_damaged_json(runtime_parse, content):
    parsed = runtime_parse(content)
    if parsed is None:
        with pytest.raises(json.JSONDecodeError):
            json.loads(content)


# The command line


class Options(Pass):
    number: int = 0
    real: float = 0
    switch: bool = False
    long_name: str = ""
    choice: Literal["a", "b"] = "a"


@quick
@given(st.integers(), st.floats(allow_nan=False), st.booleans(), st.text("ab/.*|:=é"))
def test_tool_options_read_back(number, real, switch, word):
    spec = f"{__file__}:number={number}, real={real},switch={switch},long-name={word},choice=b"
    (tool,) = loading.load(spec)
    assert vars(tool) == vars(
        Options(number=number, real=real, switch=switch, long_name=word, choice="b")
    )


@quick
@given(damaged(["count:kernel=a*,file=b.py", "none", "a/b.py:x=1"], ["", *":,= é", ".py"]))
def test_a_damaged_tool_spec(spec):
    with contextlib.suppress(InstrumentError):
        assert [tool.name for tool in loading.load(spec)] in ([], ["count"])


WORDS = {
    ("a.cu",): ("sources", ["a.cu"]),
    ("-I", "my dir"): ("compiler", ["-Imy dir"]),
    ("-DN=a.o",): ("compiler", ["-DN=a.o"]),
    ("-std", "c++20"): ("compiler", ["-std=c++20"]),
    ("-include", "b.cu"): ("compiler", ["-include", "b.cu"]),
    ("-Xcompiler", "-Wall,-O2,-Wextra"): ("compiler", ["-Wall", "-Wextra"]),
    ("-l", "m"): ("linker", ["-lm"]),
    ("lib.so.1",): ("linker", ["lib.so.1"]),
    ("-Xlinker", "-O1"): ("linker", ["-Xlinker", "-O1"]),
    ("-Xptxas", "-v,-O1"): ("ptxas", ["-v", "-O1"]),
}


@quick
@given(st.lists(st.sampled_from(list(WORDS))))
def test_flags_keep_their_order_and_reach_their_step(groups):
    expected = {"sources": [], "compiler": [], "linker": [], "ptxas": []}
    for step, words in map(WORDS.get, groups):
        expected[step] += words
    sources, flags = sort_flags([word for group in groups for word in group])
    found = {"sources": sources, **vars(flags)}
    assert {step: list(map(str, found[step])) for step in expected} == expected
    assert flags.level == (2 if ("-Xcompiler", "-Wall,-O2,-Wextra") in groups else None)


@quick
@given(st.lists(st.sampled_from([*(w for group in WORDS for w in group), "", "-", "-c", "-G"])))
def test_any_flags_are_sorted_or_refused(words):
    try:
        sources, _ = sort_flags(words)
    except InstrumentError as error:
        assert "needs a value" in error.cause or "not supported" in error.cause
    else:
        assert not any(str(source).startswith("-") for source in sources)
