"""The places of calls from host code that nvcc built. Lines are those that the source marks."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import cli, line_of, nvcc

from instrument import Pass, Tool, hook, sites
from instrument.interposer.host_unit import host_unit
from instrument.passes.trace import Trace
from instrument.passes.trace.reader import open_trace
from instrument.pipeline.recipe import Recipe
from instrument.platforms.cuda.sdk import find_cuda

PROGRAMS = Path(__file__).parent / "programs"
SOURCE = PROGRAMS / "host_lines.cu"
LAUNCHES = ["a function", "a template", "a C function"]
on_cpu = pytest.mark.devices("cpu")


def at(comment):
    return line_of(SOURCE, f"// {comment}")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Builds with nvcc alone. For a GPU that is with CUDA's static runtime, as by default."""

    @functools.cache
    def build(device, *flags, source=SOURCE, name="app"):
        path = tmp_path_factory.mktemp("by nvcc") / name
        shared = "-cudart=none", "-Xlinker", find_cuda().library_directory / "libcudart.so.13"
        nvcc(*flags, *(shared if device == "cpu" else ()), source, "-o", path)
        return path

    return build


@pytest.fixture
def run(cuda_device, tmp_path):
    """Gives the JSON report, with what was printed as `stderr`."""

    def run_program(program, *cases, tools=("memcheck",), options=(), status=66, **environment):
        words = [f"--device={cuda_device}", *(f"--tool={each}" for each in tools), *options]
        words += [f"--json={tmp_path / 'r.json'}", f"--results={tmp_path / 'results'}"]
        done = cli("run", *words, program, "--", *cases, status=status, **environment)
        return json.loads((tmp_path / "r.json").read_text()) | {"stderr": done.stderr}

    return run_program


def of_kind(report, kind):
    return [each for each in report["findings"] if each["kind"] == kind]


def lines(place):
    return [place["line"], *(each["line"] for each in place.get("callers", []))]


def functions(place):
    return [each["function"] for each in place["stack"] + place.get("callers", [])]


def related(finding):
    return {each["role"]: each for each in finding["related"]}


@pytest.mark.parametrize("level", ["-O0", "-O3"])
def test_findings_have_the_users_lines_and_callers(cuda_device, compiled, run, level, tmp_path):
    options = f"--sarif={tmp_path / 'r.sarif'}", f"--html={tmp_path / 'r.html'}"
    program = compiled(cuda_device, level, "-g", "-lineinfo")
    report = run(program, "free", "thread", "copy", "leak", "overrun", options=options)
    assert {each["file"] for each in report["findings"]} == {str(SOURCE)}

    in_main, in_thread = of_kind(report, "double-free")
    assert lines(in_main) == [at("the second free"), at("main frees")]
    assert lines(in_thread) == [at("the second free")]
    assert {role: lines(place) for role, place in related(in_main).items()} == {
        "allocated": [at("the allocation"), at("allocates to free twice"), at("main frees")],
        "freed": [at("the first free"), at("main frees")],
    }
    leaks = {
        lines(related(each)["allocated"])[1]: each["count"] for each in of_kind(report, "leak")
    }
    assert leaks == {at("one leak"): 3, at("another leak"): 3}

    copy, *overruns = of_kind(report, "out-of-bounds")
    assert (copy["line"], copy["kernel"]) == (at("the long copy"), "copy_too_much()")
    assert overruns[0]["line"] == at("the store")
    assert [lines(related(each)["launched"]) for each in overruns] == [
        [at(f"launches {each}"), at("main overruns")] for each in LAUNCHES
    ]

    launch = f"launched at {SOURCE}:{at('launches a function')}\n"
    launch += f"        called from main at {SOURCE}:{at('main overruns')}\n"
    assert launch in report["stderr"]
    assert launch in cli("report", tmp_path / "results", status=66).stderr
    assert "-lineinfo" not in report["stderr"]
    result = json.loads((tmp_path / "r.sarif").read_text())["runs"][0]["results"][0]
    frames = [each["location"]["physicalLocation"] for each in result["stacks"][0]["frames"]]
    assert [each["region"]["startLine"] for each in frames] == lines(in_main)
    assert re.search(
        f"launched at <a [^>]*>.*{SOURCE.name}:{at('launches a template')}</a>",
        (tmp_path / "r.html").read_text(),
    )


@on_cpu
def test_a_kernel_that_two_places_launched_names_neither(compiled, run):
    (finding,) = run(compiled("cpu", "-O0", "-g", "-lineinfo"), "others")["findings"]
    assert "launched" not in related(finding)


def test_without_debug_information_places_are_functions_and_offsets(
    cuda_device, compiled, run, tmp_path
):
    program = compiled(cuda_device, "-O3")
    report = run(program, "free", "leak", "overrun", options=[f"--sarif={tmp_path / 'r.sarif'}"])
    (finding,) = of_kind(report, "double-free")
    assert (finding["line"], functions(finding)) == (0, ["free_twice()", "main"])
    binary, _, offset = finding["file"].rpartition("+")
    listing = subprocess.check_output(["nm", "-SP", program], text=True)
    start, size = (
        int(n, 16) for n in re.search(r"_Z10free_twicev T (\w+) (\w+)", listing).groups()
    )
    assert (binary, int(offset, 16) - start in range(size)) == (str(program), True)
    assert related(finding)["freed"]["file"] != finding["file"]
    assert [each["count"] for each in of_kind(report, "leak")] == [3, 3]
    result = json.loads((tmp_path / "r.sarif").read_text())["runs"][0]["results"][0]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": program.as_uri()},
        "address": {"absoluteAddress": int(offset, 16)},
    }

    overruns = of_kind(report, "out-of-bounds")
    assert [functions(related(each)["launched"]) for each in overruns] == [
        ["overrun()", "main"]
    ] * 3
    stored = cli("report", tmp_path / "results", status=66).stderr
    for text in (report["stderr"], stored):
        assert f"    allocated in allocate(unsigned long) at {program}+0x" in text
        assert "\n    in fill(int*, int)\n" in text
        assert (text.count("-lineinfo"), re.findall(r".*:0\b", text)) == (1, [])


@on_cpu
def test_places_in_a_stripped_program_stay_apart(compiled, run, tmp_path):
    subprocess.run(["strip", compiled("cpu", "-O3"), "-o", tmp_path / "app"], check=True)
    leaks = of_kind(run(tmp_path / "app", "leak", status=0), "leak")
    assert [(each["count"], each["kernel"]) for each in leaks] == [(3, "")] * 2


@on_cpu
def test_suppressions_match_lines_and_functions(compiled, run, tmp_path):
    rules = tmp_path / "rules"
    rules.write_text(f"double-free:{SOURCE.name}:{at('the second free')}\nleak:allocate*\n")
    program = compiled("cpu", "-O0", "-g", "-lineinfo")
    report = run(program, "free", "leak", "copy", options=[f"--suppressions={rules}"])
    assert [each["line"] for each in report["findings"]] == [at("the long copy")]
    assert report["suppressed"] == 3


@on_cpu
def test_a_vendors_library_may_keep_memory_and_needs_no_lines(compiled, run, tmp_path):
    (source := tmp_path / "keep.cpp").write_text(
        '#include <cuda_runtime.h>\nextern "C" void keep() { void* p; cudaMalloc(&p, 9); }\n'
    )
    ours = compiled("cpu", "-g", "-shared", "-Xcompiler=-fPIC", source=source, name="libkeep.so")
    theirs = shutil.copy(ours, tmp_path / "libcublas.so.13")
    log, spy = tmp_path / "log", tmp_path / "addr2line"
    spy.write_text(
        f'#!/bin/sh\necho "[$LD_PRELOAD]" >> {log}\nexec {shutil.which("addr2line")} "$@"\n'
    )
    spy.chmod(0o755)
    program, path = compiled("cpu", "-O0", "-g", "-lineinfo"), f"{tmp_path}:{os.environ['PATH']}"
    assert run(program, theirs, status=0, PATH=path)["findings"] == []
    assert not log.exists()
    (leak,) = run(program, ours, status=0, PATH=path)["findings"]  # though it was unloaded
    assert leak["file"] == str(source)
    assert lines(related(leak)["allocated"])[:2] == [2, at("calls the library")]
    assert log.read_text() == "[]\n[]\n"  # once for each binary


@on_cpu
def test_tools_and_hooks_tell_host_lines_apart(compiled, run, tmp_path):
    program = compiled("cpu", "-O0", "-g", "-lineinfo")
    tools = "memcheck", "profile", "trace", PROGRAMS / "host_calls.py"
    report = run(program, "overrun", "leak", tools=tools)
    launches = [at("the good launch"), *(at(f"launches {each}") for each in LAUNCHES)]
    counted = {row["line"]: row["count"] for row in report["sites"] if row["access"] == "launch"}
    assert counted == dict.fromkeys(launches, 1)
    assert {(each["line"], each["message"], each["count"]) for each in of_kind(report, "size")} == {
        (at("the allocation"), size, count) for size, count in (("16", 1), ("4", 3), ("8", 3))
    }
    (traffic,) = (each for each in report["tables"] if each["title"].startswith("Traffic"))
    assert [row[1]["line"] for row in traffic["rows"]] == [at("the allocation")]
    traced = open_trace(tmp_path / "results").batches("launches").read_all()
    assert traced["line"].to_pylist() == launches


@on_cpu
def test_code_from_nvcc_in_a_program_of_ours_has_lines(cuda, compiled):
    theirs = compiled("gpu", "-g", "-c", name="theirs.o")
    run = cuda.run(
        "__global__ void ours() {}\n", tools=["memcheck"], flags=[str(theirs)], arguments=["free"]
    )
    finding = run.assert_finding("double-free", line=at("the second free"))
    assert [(each.function, each.line) for each in finding.callers] == [("main", at("main frees"))]


class Copies(Tool):
    on_copy = hook(sites.copies(), cpp="")


class Rewrites(Pass):
    sides = ("host",)


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        (Copies(), ""),
        (Trace(file="a.cu"), ""),
        (Trace(host=True), "trace hooks the host's memory accesses"),
        (Copies(file="a.cu"), "copies chooses among the host's CUDA calls by their source"),
        (Rewrites(), "rewrites edits host code"),
    ],
)
def test_what_cannot_be_done_to_a_binary_makes_the_run_incomplete(plugin, cause):
    reasons = host_unit(Recipe([plugin], "cpu")).table["incomplete"]
    assert reasons == ([f"{cause}, which needs a build from source"] if cause else [])
