"""Status 0 from a checker means that the run was checked, and that nothing was found."""

import json
import os
import subprocess

import pytest
from support import PROGRAMS, cli, line_of, nvcc

SOURCE = PROGRAMS / "verdicts.cu"
FILL, INCREMENT = "fill(int*)", "increment(int*)"


@pytest.fixture
def build(cuda, tmp_path):
    """The program calls a stand-in for cuBLAS, whose own kernels no tool would see either."""
    library = tmp_path / "library.c"
    library.write_text("int cublasSscal_v2() { return 0; }\nint cublasCreate_v2() { return 0; }\n")
    return lambda *tools: cuda.build(SOURCE, library, tools=tools or ["memcheck"])


def alone(program, *arguments, **environment):
    variables = {**os.environ, **environment}
    command = [program.path, *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def rows(run):
    return {each.kernel: (each.launches, each.checked) for each in run.report.coverage}


def script(folder, text):
    path = folder / "launcher.sh"
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_launches_are_counted_by_kernel(build, tmp_path):
    program, report = build(), tmp_path / "report.json"
    said = cli("run", program.path, "--json", report, "--", "clean").stderr
    assert said.endswith("; 4 of 4 launches checked\n")
    assert json.loads(report.read_text())["coverage"] == [
        {"kernel": FILL, "launches": 3, "checked": 3, "reason": None},
        {"kernel": INCREMENT, "launches": 1, "checked": 1, "reason": None},
    ]
    assert alone(program, "clean").returncode == 0
    assert rows(program.run("graph").assert_clean()) == {FILL: (3, 3)}


def test_an_incomplete_run_has_a_status_of_its_own(build, tmp_path):
    program, results = build(), tmp_path / "results"
    run = program.run("refused", results=results)
    assert rows(run) == {FILL: (2, 1)}
    assert run.report.coverage[0].reason.startswith(f"CUDA refused to launch {FILL}: invalid")
    assert run.report.exit_status == alone(program, "refused").returncode == 67
    assert alone(program, "refused", INSTRUMENT_ALLOW_INCOMPLETE="1").returncode == 0
    cli("report", results, status=67)
    cli("report", results, INSTRUMENT_ALLOW_INCOMPLETE=1)
    said = cli("run", "--allow-incomplete", program.path, "--", "refused").stderr
    assert said.endswith("1 of 2 launches checked; the run is incomplete\n")


def test_a_gap_counts_only_in_a_kernel_that_is_launched(build):
    program = build()
    program.run("clean").assert_clean()
    run = program.run("undecodable")
    assert rows(run) == {"undecodable(int*)": (1, 0)}
    (reason,) = run.report.reasons
    assert f":{line_of(SOURCE, 'asm volatile')}: cannot decode" in reason
    assert alone(program, "undecodable").returncode == 67


def test_a_run_that_checked_nothing_is_incomplete(build):
    program = build()
    run = program.run("only_library")
    assert rows(run) == {"cublasSscal_v2": (2, 0)}
    assert run.report.exit_status == alone(program, "only_library").returncode == 67
    run = program.run("also_library").assert_clean()
    assert "1 of 1 launch checked, and 1 in NVIDIA's libraries (cublasSscal_v2)" in str(run.report)
    assert alone(program, "also_library").returncode == 0
    assert program.run("idle").report.exit_status == 67
    # A build system lists a program's tests by running it.
    assert alone(program, "idle").returncode == 0


def test_a_filter_must_leave_something_to_check(build):
    program = build("memcheck:kernel=increment")
    run = program.run("clean").assert_clean()
    assert rows(run) == {FILL: (3, 0), INCREMENT: (1, 1)}
    assert f"not checked: 3 launches of {FILL}: the filters of memcheck" in str(run.report)
    run = program.run("longer_overrun")
    assert run.report.exit_status == alone(program, "longer_overrun").returncode == 67
    assert "memcheck checked no launch" in run.report.reasons[0]


def test_a_script_is_held_to_the_tool_that_was_asked_for(build, tmp_path):
    launcher = script(tmp_path, f"{build().path} idle; {build().path} clean")
    cli("run", "--tool", "memcheck", launcher)
    said = cli("run", "--tool", "racecheck", launcher, status=67).stderr
    assert "verdicts.cu was built without racecheck" in said
    assert "0 of 4 launches checked" in said


def test_a_program_that_finds_no_gpu_is_incomplete(tmp_path):
    source, program = tmp_path / "polite.cu", tmp_path / "polite"
    source.write_text("int main() { int count; cudaGetDeviceCount(&count); }\n")
    cli("build", "--device", "gpu", "--tool", "memcheck", source, "-o", program)
    said = cli("run", script(tmp_path, program), status=67, CUDA_VISIBLE_DEVICES="").stderr
    assert "the program found no GPU that it could use: NVIDIA's driver" in said
    assert subprocess.run([program], env={"CUDA_VISIBLE_DEVICES": ""}).returncode == 67


def test_a_child_that_outlives_its_parent_is_waited_for(build):
    assert "[memcheck: out-of-bounds]" in cli("run", build().path, "--", "orphan", status=66).stderr


def test_each_finding_is_shown_once_wherever_the_programs_stderr_goes(build, tmp_path):
    program = build().path
    for command in (f"{program} overrun", f"{program} overrun 2>/dev/null"):
        said = cli("run", script(tmp_path, command), status=66).stderr
        assert said.count("error: read of 4 bytes") == said.count("error: write of 4 bytes") == 1


def test_a_write_is_not_folded_into_a_read_across_processes(build, tmp_path):
    program, report = build().path, tmp_path / "report.json"
    cli("run", script(tmp_path, f"{program} overrun\n" * 2), "--json", report, status=66)
    findings = json.loads(report.read_text())["findings"]
    found = sorted((each["message"].split()[0], each["count"]) for each in findings)
    assert found == [("read", 2), ("write", 2)]


def test_suppressed_findings_are_counted(build, tmp_path):
    rules = tmp_path / "rules"
    rules.write_text("out-of-bounds:increment\n")
    run = build().run("overrun", environment={"INSTRUMENT_SUPPRESSIONS": str(rules)})
    assert run.assert_clean().report.as_json()["suppressed"] == 2
    assert "; 2 suppressed" in str(run.report)


def test_a_failed_assertion_is_a_finding(build):
    run = build().run("assertion")
    finding = run.assert_finding("assertion", line=line_of(SOURCE, "// the assertion"))
    assert finding.message == "assertion failed: a[threadIdx.x] > 0"
    assert finding.kernel == "positive(int const*)"
    assert run.report.exit_status == 66


def test_no_report_names_a_variant_of_a_kernel(build):
    run = build().run("trap")
    assert not run.report.complete
    assert "__memcheck" not in run.stderr + json.dumps(run.report.as_json())


def test_an_allocation_has_the_hosts_stack(build):
    program = build()
    for case, caller in (("overrun", "first"), ("longer_overrun", "second")):
        run, line = program.run(case), line_of(SOURCE, f"// the {caller} caller")
        (allocation,) = run.report.errors[0].related
        assert allocation.line == line_of(SOURCE, "// the helper")
        assert [(each.function, each.line) for each in allocation.callers] == [("main", line)]
        assert f"called from main at {SOURCE}:{line}" in run.stderr


def test_results_stay_out_of_a_file_that_takes_their_descriptor(build, tmp_path):
    run = build().run("descriptors", tmp_path / "own")
    assert (tmp_path / "own").read_bytes() == b""
    run.assert_finding("out-of-bounds")
    assert run.report.complete


def test_kernels_that_a_system_header_loads_are_a_gap_once_it_does(cuda, tmp_path):
    (tmp_path / "loader.h").write_text(
        "#include <cuda.h>\ninline int load() { return cuModuleLoadFatBinary(0, 0); }\n"
    )
    (driver := tmp_path / "driver.c").write_text("int cuModuleLoadFatBinary() { return 0; }\n")
    source = """#include <loader.h>
        __global__ void nothing() {}
        int main(int count, char**) { nothing<<<1, 1>>>(); return count > 1 && load(); }"""
    program = cuda.build(source, driver, tools=["memcheck"], flags=[f"-isystem{tmp_path}"])
    program.run().assert_clean()
    (reason,) = program.run("load").report.reasons
    assert reason.endswith("loader.h:2: no tool sees the kernels that cuModuleLoadFatBinary loads")


def test_a_library_with_a_runtime_of_its_own_is_a_gap(build, tmp_path):
    (source := tmp_path / "theirs.cu").write_text("__global__ void theirs() {}\n")
    nvcc("-shared", "-Xcompiler=-fPIC", source, "-o", library := tmp_path / "libtheirs.so")
    run = build().run("clean", environment={"LD_PRELOAD": str(library)})
    assert run.report.exit_status == 67
    assert run.report.reasons[0].startswith("libtheirs.so has kernels that another compiler built")


def test_a_child_that_ends_with_exit_is_checked(build):
    program = build()
    assert rows(program.run("child", 32).assert_clean()) == {FILL: (1, 1)}
    assert alone(program, "child", "33").returncode == 66


def test_results_from_before_launches_were_counted_still_open(build, tmp_path):
    build().run("clean", results=tmp_path / "results")
    (journal,) = (tmp_path / "results").iterdir()
    header, *rest = map(json.loads, journal.read_text().splitlines())
    modules = [entry for entry in rest if "module" in entry]
    for table in (entry["module"] for entry in modules):
        del table["coverage"], table["variants"], table["tools"][0]["is_checker"]
    for ending, status in (([{"end": 0}], 0), ([], 67)):
        journal.write_text("".join(f"{json.dumps(each)}\n" for each in [header, *modules, *ending]))
        assert "launches" not in cli("report", journal, status=status).stderr
