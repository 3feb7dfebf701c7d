"""What the first release (commit d8bd267) stored still opens whole, and its plugins still run.

That release wrote the results folders, the site table and the record in first_release/, on the CPU
device. Its own commands gave `expected/`, and the output below. `plugins/` has the plugins of its
docs and examples. None of these files may be edited, or written again by a later release.
"""

import json
import subprocess
from pathlib import Path

import pytest
from support import ROOT, cli, program

from instrument.passes.trace.reader import open_trace

STORED = Path(__file__).parent / "first_release"
PLUGINS = STORED / "plugins"
GIVEN = "--tool", PLUGINS / "nan_stores.py", "--tool", PLUGINS / "zero_stores.py"


def expected(name):
    return json.loads((STORED / "expected" / f"{name}.json").read_text())


def as_far_as(old, new):
    """Returns `new` without the members that have been added since, which the formats allow."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_far_as, old, new))
    return new


def object_with(section, content, folder):
    """Stands in for an object of that release, which is over a megabyte with its runtime."""
    (folder / "content").write_bytes(content)
    text = f'.section {section}\n.incbin "content"\n.section .note.GNU-stack\n'
    subprocess.run([program("as"), "-o", "old.o"], input=text, text=True, cwd=folder, check=True)
    return folder / "old.o"


@pytest.mark.parametrize(
    ("name", "tools", "status"), [("checkers", (), 66), ("figures", GIVEN, 66), ("trace", (), 0)]
)
def test_results_give_the_same_report(tmp_path, name, tools, status):
    report = tmp_path / "report.json"
    cli("report", name, *tools, "--json", report, cwd=STORED, status=status)
    assert as_far_as(expected(name), json.loads(report.read_text())) == expected(name)


def test_a_trace_gives_the_same_tables():
    trace = open_trace(STORED / "trace")
    assert trace.complete
    for name, columns in expected("trace_tables").items():
        read = trace.batches(name).read_all().select(list(columns)).to_pydict()
        assert read == columns, name


def test_a_json_report_serves_as_a_baseline(tmp_path):
    limits = "--baseline", "expected/figures.json", "--fail-on", "count,sectors,findings"
    cli(
        "report", "figures", *GIVEN, *limits, "--json", tmp_path / "now.json", cwd=STORED, status=66
    )
    now = json.loads((tmp_path / "now.json").read_text())
    assert not any(now["comparison"].values()), now["comparison"]
    assert now["findings"] == expected("figures")["findings"]


def test_a_site_table_is_inspected_alike(tmp_path):
    table = (STORED / "faults.sites.json").read_bytes() + b"\0"
    cli("inspect", object_with(".instrument", table, tmp_path), "--json", tmp_path / "found.json")
    (part,) = json.loads((tmp_path / "found.json").read_text())["parts"]
    assert as_far_as(expected("inspect"), part["units"]) == expected("inspect")


def test_a_relocatable_record_is_linked_and_instrumented(tmp_path):
    old = object_with(".instrument.device", (STORED / "twice.record").read_bytes(), tmp_path)
    done = cli("run", "--device", "cpu", "-rdc=true", "calls_twice.cu", old, cwd=STORED)
    assert done.stdout == "42\n"
    assert "twice.cu:1 read global 4 1 4" in " ".join(done.stderr.split())


def test_the_plugins_for_the_demo(cuda):
    tools = [PLUGINS / name for name in ("transfers.py", "one_block.py", "subtract.py")]
    built = cuda.build(ROOT / "examples/demo.cu", tools=tools, hooks=PLUGINS / "hooks.cu")
    assert "subtract: line 13 writes in a loop" in built.messages
    run = built.run()
    assert run.stdout == "the sum of 0 to 9999 is -32640\n"
    assert "launch sum(int const*, int, int*) with 40 blocks of 256 threads" in run.stderr
    assert "read 121760 bytes on the device" in run.stderr
    assert [(each.line, each.kind, each.message) for each in run.findings] == [
        (30, "small-copy", "only 4 bytes")
    ]


def test_the_plugins_for_the_averages(cuda):
    names = "zero_stores.py:threshold=0.7", "nan_stores.py", "safe_division.py:result=-7"
    run = cuda.run(ROOT / "examples/averages.cu", tools=[f"{PLUGINS}/{name}" for name in names])
    assert run.stdout == "the first mean is 3.5, and 7 / 0 is -7\n"
    assert [(each.line, each.message, each.count) for each in run.findings] == [
        (6, "48 of 64 stores wrote zero", 1),
        (7, "thread 1 of block 0 stored a NaN", 48),
    ]
