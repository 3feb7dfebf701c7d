"""The plugin API, as a tool's author meets it."""

import gc
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import pytest
from recorder import AccessLog, Recorder
from support import PROGRAMS, ROOT, cli, line_of, refusal

from instrument import Counters, InstrumentError, Pass, Records, Tool, guard, hook, ir, sites
from instrument.plugin import codegen
from instrument.plugin.loading import configure, load_all

SOURCE = PROGRAMS / "plugins.cu"
OUTPUT = "0 3 6 9 12 15 18 21 sum 84\n"
SCALED, TWICE, ADDED = (line_of(SOURCE, f"// {word}") for word in ("scaled", "twice", "added"))


def test_values_before_and_after(cuda):
    log = AccessLog()
    assert cuda.run(SOURCE, tools=[log]).assert_clean().stdout == OUTPUT

    def values(when, line, kind):
        rows = (r for r in log[when] if (r.site.line, r.site.kind) == (line, kind))
        return [row.low for row in sorted(rows, key=lambda row: row.thread)]

    tripled = list(range(0, 24, 3))
    assert values("after", SCALED, "read") == list(range(8))
    assert values("before", SCALED, "write") == values("after", SCALED, "write") == tripled
    assert values("before", ADDED, "atomic") == tripled
    # In whatever order the additions came, each found what another left, but for the first.
    found = values("after", ADDED, "atomic")
    assert sorted([0, *map(sum, zip(found, tripled, strict=True))]) == sorted([*found, 84])


class HiddenValues(Recorder):
    """Only its macro names the value."""

    cuda = cpp = "#define STORED access.value<int>()"
    device, host = Counters("sum"), Counters("sum")
    on_store = hook(sites.writes("global"), cuda="device.sum.add(site, STORED);")
    on_host_store = hook(sites.writes("host").where(file="*.cu"), cpp="host.sum.add(site, STORED);")


def test_a_macro_can_read_the_value(cuda):
    source = """__global__ void k(int* p) { p[threadIdx.x] = 7; }
    int total;
    int main() {
      int* p;
      cudaMalloc(&p, 12);
      k<<<1, 3>>>(p);
      total = 5;
      return cudaDeviceSynchronize();
    }"""
    tool = HiddenValues()
    cuda.run(source, tools=[tool]).assert_clean()
    assert [n.sum for n in tool["device"].values()] == [21]
    assert [n.sum for site, n in tool["host"].items() if site.line == 7] == [5]


class NoValues(Tool):
    """Its guards speak of `access`, but not of its value."""

    on_device = guard(sites.accesses(), cuda="auto& a = access; return a.address && a.size < 12;")
    on_host = guard(sites.accesses("host"), cpp="auto& a = access; return a.size != 12;")


def test_a_copys_source_is_not_read_for_a_guard_that_ignores_it(cuda):
    source = """struct Three { int a, b, c; } copy;
    __global__ void k(Three* to, Three* from) { *to = *from; }
    int main(int argc, char**) {
      Three *to, *nowhere = (Three*)size_t(argc - 1);
      cudaMalloc(&to, sizeof *to);
      k<<<1, 1>>>(to, nowhere);
      copy = *nowhere;
      return cudaDeviceSynchronize();
    }"""
    assert cuda.run(source, tools=[NoValues]).exit_code == 0


def test_a_site_has_its_inlined_stack(cuda):
    log = AccessLog()
    cuda.run(SOURCE, tools=[log])
    found = {record.site for record in log["before"]}
    (fetch,) = (site for site in found if site.file.endswith("plugins.h"))
    assert [(Path(f.file).name, f.line, f.function) for f in fetch.stack] == [
        ("plugins.h", 3, "fetch"),
        ("plugins.cu", ADDED, "total"),
    ]
    (atomic,) = (site for site in found if site.kind == "atomic")
    assert (atomic.file, atomic.line, atomic.kernel) == (str(SOURCE), ADDED, "total(int*, int*)")
    assert atomic.stack[0].file != str(SOURCE)


class Guards(Tool):
    odd_writes = guard(sites.writes(), cuda="return threadIdx.x % 2;")
    early_writes = guard(sites.writes(), cuda="return threadIdx.x < 6;")
    most_reads = guard(sites.reads().where(function="fetch"), cuda="return threadIdx.x != 7;")
    on_host = guard(
        sites.writes("host").where(file="plugins.cu"), cpp="return access.value<int>() != 4;"
    )


def test_guards_skip_accesses_and_their_after_hooks(cuda):
    log = AccessLog()
    run = cuda.run(SOURCE, tools=[log, Guards]).assert_clean()
    # Managed memory is not promised to start as zero, so the skipped host write is read back.
    *data, _, total = run.stdout.split()
    assert data[:4] + data[5:] == ["0", "3", "2", "9", "15", "6", "7"]
    assert data[4] != "4"
    assert int(total) == sum(map(int, data[:7]))
    for when, threads in (("before", list(range(8))), ("after", [1, 3, 5])):
        assert sorted(r.thread for r in log[when] if r.site.kind == "write") == threads


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ("kernel=scale", {SCALED}),
        ("kernel=app::sc*|nothing", {SCALED}),
        ("kernel=total", {TWICE, ADDED, 3}),
        ("file=programs/*.h", {3}),
        ("function=fetch,kernel=total", {3}),
    ],
)
def test_filters(cuda, options, lines):
    run = cuda.run(SOURCE, tools=[f"count:{options}"]).assert_clean()
    assert {row.line for row in run.report.sites} == lines


def test_finding_no_sites_is_said(cuda):
    program = cuda.build(SOURCE, tools=["count:kernel=absent"])
    assert program.messages == "instrument: count found no sites to instrument\n"
    assert program.run().stdout == OUTPUT


class Optimized(Recorder):
    placement = "optimized"
    n = Counters("reads")
    on_read = hook(sites.reads(), cuda="n.reads.add(site, 1);")


def test_placements(cuda):
    tool = Optimized()
    assert cuda.run(SOURCE, tools=[tool]).assert_clean().stdout == OUTPUT
    # The optimiser sees that `first - again` is zero.
    assert {site.line: n.reads for site, n in tool["n"].items()} == {SCALED: 8, 3: 8}
    assert cuda.run(SOURCE, tools=["count"]).count("read", line=TWICE) == 16


class Busy(Recorder):
    """Its hooks access memory themselves."""

    cuda = "__device__ unsigned busy_total;"
    on_access = hook(sites.accesses(), cuda="atomicAdd(&busy_total, *(const char*)access.address);")


class LateCount(Recorder):
    placement = "optimized"
    n = Counters("atomics")
    on_atomic = hook(sites.atomics(), cuda="n.atomics.add(site, 1);")


def test_tools_compose_and_hooks_are_never_hooked(cuda):
    late = LateCount()
    alone = cuda.run(SOURCE, tools=["count"])
    together = cuda.run(SOURCE, tools=[Busy, "count", late]).assert_clean()
    assert (together.stdout, together.report.sites) == (OUTPUT, alone.report.sites)
    assert [(site.line, n.atomics) for site, n in late["n"].items()] == [(ADDED, 8)]


class Everything(Recorder):
    """Options and record fields of each type; far more records than the channel holds at once."""

    repeats: int = 1
    ratio: float = 0.25
    negate: bool = False
    label: str = "none"
    mode: Literal["fast", "exact"] = "fast"
    log = Records(a="i8", b="u64", c="i16", d="f64", e="u8", f="f32", g="i32", h="i64", i="u16")
    on_write = hook(
        sites.writes(),
        cuda="""
        for (int i = 0; i < options::repeats; ++i)
          log.push(site, options::negate ? -3 : 3, ~0ull, -300, options::ratio, options::label[1],
                   1.5f, i, -int64_t(threadIdx.x), options::mode[0]);""",
    )


def test_options_reach_hooks_and_no_record_is_lost(cuda):
    given = {"repeats": "0x5000", "ratio": "1e-3", "negate": "yes", "label": 'a"', "mode": "exact"}
    tool = configure(Everything, given)
    cuda.run(SOURCE, tools=[tool]).assert_clean()
    assert sorted(record[1:] for record in tool["log"]) == [
        (-3, 2**64 - 1, -300, 0.001, ord('"'), 1.5, index, thread, ord("e"))
        for index in range(0x5000)
        for thread in range(-7, 1)
    ]


class Rewrite(Pass):
    """Changes both sides, and calls code of its own."""

    sides = ("device", "host")
    cuda = 'extern "C" __device__ int plus(int value) { return value + options::extra; }'
    cpp = """#include <cstdio>
    extern "C" void greet() { puts("hello"); }"""
    extra: int = 100

    def run(self, module, context):
        if context.side == "host":
            ir.Builder.at_start(module.function("main").blocks[0]).call("greet")
            return
        for site in context.sites:
            if site.kind == "write":
                store = site.instruction
                store.set_operand(0, site.before().call("plus", [store.operands[0]], ir.I32))
        context.warn("stores were changed")


def test_a_plain_pass_comes_before_tools(cuda):
    log = AccessLog()
    program = cuda.build(SOURCE, tools=[log, Rewrite(extra=10)])
    assert program.messages == "instrument: rewrite: stores were changed\n"
    assert program.run().stdout == "hello\n10 13 16 19 22 25 28 31 sum 164\n"
    assert {r.low for r in log["before"] if r.site.kind == "write"} == set(range(10, 32, 3))


class Careless(Pass):
    def run(self, module, context):
        context.data["sites"] = set(context.sites)


def test_data_that_cannot_be_embedded_names_its_pass(device_ir):
    with pytest.raises(InstrumentError, match=r"data of the pass careless.*not JSON serializable"):
        device_ir(SOURCE, tools=[Careless])


def test_an_installed_tool_is_found_by_its_entry_point(tmp_path):
    (tmp_path / "zero_stores.py").write_bytes((ROOT / "examples/zero_stores.py").read_bytes())
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[instrument.tools]\nzero-stores = zero_stores:ZeroStores\nlost = absent_module:Lost\n"
    )
    listed = cli("tools", PYTHONPATH=tmp_path).stdout
    assert "zero-stores Find global stores that mostly write zero.\n" in listed
    assert "threshold=0.5" in listed
    assert "cannot be loaded" in listed
    report = tmp_path / "report.json"
    cli("run", "--tool=zero-stores:threshold=0.1", SOURCE, "--json", report, PYTHONPATH=tmp_path)
    (finding,) = json.loads(report.read_text())["findings"]
    assert (finding["tool"], finding["line"]) == ("zero-stores", SCALED)
    assert finding["message"] == "1 of 8 stores wrote zero"


FAULTY = {
    "device body": 'h = hook(sites.reads(), cuda="""\n    int a = 1;\n    wrong(a);""")',
    "host body": 'h = hook(\n        sites.reads("host"),\n        cpp="wrong(1);")',
    "prelude": 'h = hook(sites.reads(), cuda="")\n    cuda = """\n    wrong f();"""',
    "run": "def run(self, module, context):\n        module.wrong()",
    "declaration": 'h = hook(sites.reads("wrong"), cuda="")',
    "syntax": "def wrong(:",
    "report": "def report(self, results):\n        yield results.wrong",
}


@pytest.mark.parametrize("fault", FAULTY)
def test_errors_point_into_the_authors_file(cuda, tmp_path, fault):
    file = tmp_path / "mine.py"
    file.write_text(f"from instrument import *\n\nclass Mine(Tool):\n    {FAULTY[fault]}\n")
    with pytest.raises(InstrumentError, match=f"{file}:{line_of(file, 'wrong')}\\b"):
        cuda.run(SOURCE, tools=[file])


def test_threads_may_generate_code_at_once(tmp_path):
    """A collection that lets another thread in must not upset the parse of a tool's file."""
    files = [tmp_path / f"tool{number}.py" for number in range(4)]
    for number, file in enumerate(files):
        padding = "x = [1, 2]\n" * (500 + number)
        tool = "class Mine(Tool):\n    h = hook(sites.reads(), cuda='wrong();')\n"
        file.write_text(f"from instrument import *\n{padding}{tool}")
    tools = [load_all([file])[0] for file in files]

    def generate(tool, depth):
        return generate(tool, depth - 1) if depth else codegen.source(tool, "device")

    gc.callbacks.append(lambda *_: time.sleep(0.001))
    try:
        with ThreadPoolExecutor(len(tools)) as pool:
            sources = list(pool.map(generate, tools, range(len(tools))))
    finally:
        gc.callbacks.pop()
    for file, source in zip(files, sources, strict=True):
        assert f'#line {line_of(file, "wrong")} "{file}"\nwrong();' in source


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: hook(sites.reads, cuda=""), "needs a selector"),
        (lambda: guard(sites.reads, cuda=""), "needs a selector"),
        (lambda: hook(sites.reads(), cpp=""), "on the device\n.*cuda="),
        (lambda: hook(sites.launches(), cuda=""), "on the host\n.*cpp="),
        (lambda: hook(sites.reads(), cuda="", when="during"), "'before' or 'after'"),
        (lambda: hook(sites.exits(), cuda="", when="after"), "after an exit"),
        (lambda: hook(sites.reads("host") | sites.frees(), cpp=""), "both host accesses and CUDA"),
        (lambda: guard(sites.barriers(), cuda=""), "only reads, writes and atomics"),
        (lambda: sites.reads() | sites.launches(), "both host and device"),
        (lambda: Counters("a", "a"), "distinct"),
        (lambda: Counters("a b"), "'a b' cannot be"),
        (lambda: Records(a="int"), "unknown field type 'int'"),
        (lambda: load_all(["count", "count"]), "given twice"),
        (lambda: load_all(["cuont"]), "did you mean count"),
        (lambda: load_all(["count:kernels=a"]), "no option 'kernels'\n.*kernel"),
        (lambda: load_all(["count:kernel"]), "key=value"),
        (lambda: load_all([Path(__file__).with_name("support.py")]), "defines no plugin"),
        (lambda: configure(Everything, {"repeats": "1.5"}), "repeats must be an integer"),
        (lambda: configure(Everything, {"mode": "slow"}), "'slow'\n.*fast, exact"),
        (lambda: configure(Everything, {"negate": "maybe"}), "'maybe'\n.*true"),
    ],
)
def test_a_wrong_declaration_is_explained(declare, message):
    with pytest.raises(InstrumentError, match=message):
        declare()


def test_results_load_only_the_tool_that_made_them(tmp_path):
    tool, results = tmp_path / "tool.py", tmp_path / "results"
    tool.write_bytes((ROOT / "examples/zero_stores.py").read_bytes())
    cli("run", f"--tool={tool}:threshold=0.1", SOURCE, "--results", results)
    assert "1 of 8 stores" in cli("report", results).stderr
    tool.write_text(tool.read_text().replace("wrote zero", "were zero"))
    assert f"incomplete: the tool zero-stores could not report: {tool} has changed" in (
        cli("report", results).stderr
    )
    assert "were zero" in cli("report", results, f"--tool={tool}:threshold=0.1").stderr
    assert "no tool 'absent'" in refusal("report", results, "--tool=absent")
