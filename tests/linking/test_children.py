"""Dynamic parallelism: each tool is right about a child kernel, or says that it is incomplete."""

import subprocess
from pathlib import Path

import pytest
from support import line_of, nvcc

SOURCE = Path(__file__).parent / "programs" / "children.cu"
READS, WRITES = line_of(SOURCE, "// reads"), line_of(SOURCE, "// writes")
OUTPUTS = {
    "order": "12345 0 1 0 0\n",
    "tree": f"{2 * (2**5 - 1)} 0 0 0 0\n",
    "heap": "67 0 0 0 0\n",
    "reverse": "63 62 61 60 64\n",
}


def build(cuda, *tools, flags=()):
    return cuda.build(SOURCE, tools=tools, flags=["-rdc=true", *flags])


def run_correct_cases(program):
    runs = {case: program.run(case, timeout=60) for case in OUTPUTS}
    outcomes = {case: (run.stdout, run.exit_code, run.findings) for case, run in runs.items()}
    assert outcomes == {case: (output, 0, []) for case, output in OUTPUTS.items()}, str(outcomes)
    return runs


def only_error(run):
    assert run.report.complete and len(run.report.errors) == 1, run
    (error,) = run.report.errors
    return error.kind, error.line, error.count


@pytest.mark.gpu
def test_nvcc_gives_what_is_expected_of_us(tmp_path):
    nvcc(SOURCE, "-rdc=true", "-o", tmp_path / "app")
    outputs = {
        case: subprocess.check_output([tmp_path / "app", case], text=True) for case in OUTPUTS
    }
    assert outputs == OUTPUTS


def test_memcheck_and_count(cuda):
    program = build(cuda, "memcheck", "count")
    runs = run_correct_cases(program)
    assert all(run.report.complete for run in runs.values()), runs
    assert runs["reverse"].count("read", space="global", line=READS) == 128
    assert (
        runs["reverse"].count(kernel="parent", space="global") == 0
    )  # passing arguments is no access
    assert runs["tree"].count("write", line=line_of(SOURCE, "// votes")) == 2 * (2**5 - 1)

    overread = program.run("overread")
    assert only_error(overread) == ("out-of-bounds", READS, 1)
    assert overread.findings[0].kernel.startswith("reverse")
    assert overread.findings[0].related[0].line == line_of(SOURCE, "// allocates")
    assert only_error(program.run("freed")) == ("use-after-free", READS, 128)
    assert only_error(program.run("heap_overread")) == ("out-of-bounds", READS, 1)


def test_initcheck_and_synccheck(cuda):
    program = build(cuda, "initcheck", "synccheck")
    runs = run_correct_cases(program)
    assert all(run.report.complete for run in runs.values()), runs
    assert only_error(program.run("unwritten")) == ("uninitialized-read", READS, 1)
    program.run("split").assert_finding("barrier-divergence", line=line_of(SOURCE, "// waits"))


def test_racecheck_says_that_it_skipped_children(cuda):
    program = build(cuda, "racecheck")
    runs = run_correct_cases(program)
    for run in (runs["reverse"], program.run("race")):
        assert any("such as one from the device" in each for each in run.report.reasons), run
    assert any("did not check tree(" in each for each in runs["tree"].report.reasons)


def test_profile_and_trace(cuda):
    run = build(cuda, "profile", "trace").run("reverse").assert_clean()
    rows = [row for row in run.report.sites if row.space == "global"]
    for line in (READS, WRITES):
        figures = [
            (r.count, r.figures["requests"], r.figures["sectors"]) for r in rows if r.line == line
        ]
        assert figures == [(128, 128 // 32, 128 * 4 // 32)], run


def test_copies_that_a_kernel_starts_are_made_but_not_checked(cuda):
    run = build(cuda, "count", flags=["-DCOPIES"]).run("copies")
    assert run.stdout == "0 9 5 0 0\n", run
    assert any(f":{line_of(SOURCE, '// copies')}: " in reason for reason in run.report.reasons), run
