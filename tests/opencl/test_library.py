"""`instrument build` on OpenCL C, and C programs that use what it makes."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, cli, refusal

PROGRAMS = Path(__file__).parent / "programs"
EXAMPLE = ROOT / "examples" / "opencl"
TOOLS = ["--tool", "count", "--tool", "memcheck"]


def link(folder, output, *libraries):
    command = ["gcc", "-Wall", "-Werror", "-I.", PROGRAMS / "library.c", "-L.", "-pthread"]
    subprocess.run(
        [*command, "-Wl,-rpath,$ORIGIN", *libraries, "-o", output], cwd=folder, check=True
    )


@pytest.fixture(scope="module")
def opencl():
    return shlex.split(cli("doctor", "--opencl-flags").stdout)


@pytest.fixture(scope="module")
def built(tmp_path_factory, opencl):
    """From a source with a byte-order mark and CRLF, in a folder with an awkward name."""
    folder = tmp_path_factory.mktemp("café and tea")
    text = (PROGRAMS / "library.cl").read_text().replace("\n", "\r\n")
    source = Path("naïve *", "a b.cl")
    (folder / source.parent).mkdir()
    (folder / source).write_text(text, encoding="utf-8-sig", newline="")
    cli("build", source, *TOOLS, "--shared", "-o", "liblibrary.so", cwd=folder)
    cli("build", source, *TOOLS, "-o", "library.spv", cwd=folder)
    link(folder, "host", "-llibrary", *opencl)
    return folder


def run(folder, *words, status=0, program="./host", **environment):
    """Its output, its report, and the count of the kernel's one write."""
    options = ["--json", "out.json", "--timeout", 60]
    done = cli("run", *options, program, "--", *words, cwd=folder, status=status, **environment)
    report = json.loads((folder / "out.json").read_text())
    assert report["device"] == "opencl"
    writes = [row for row in report["sites"] if row["access"] == "write"]
    assert {(row["file"], row["line"]) for row in writes} <= {("naïve */a b.cl", 2)}
    return done.stdout, report, sum(row["count"] for row in writes)


@pytest.mark.parametrize(
    ("words", "output", "writes"),
    [
        (["plain"], "1 from binary\n", 64),
        (["spirv", "library.spv"], "1 from SPIR-V\n", 64),
        (["gated"], "6 from binary\n", 6 * 64),
        (["threads"], "0 from binary\n", 3 * 20 * 64),
        (["task"], "1 from binary\n", 1),
        (["unawaited"], "", 64),
    ],
)
def test_each_way_of_launching_is_counted(built, words, output, writes):
    said, report, counted = run(built, *words)
    assert (said, counted, report["reasons"], report["findings"]) == (output, writes, [], [])


def test_another_device_gets_the_spirv(built):
    if "pocl" not in cli("doctor").stdout:
        pytest.skip("needs PoCL, which can pose as two devices")
    said, report, counted = run(built, POCL_DEVICES="basic")
    assert (said, counted, report["complete"]) == ("1 from SPIR-V\n", 64, True)


@pytest.mark.parametrize(
    ("words", "status", "reason"),
    [
        (["svm"], 67, "a b.cl:2: memcheck cannot check a pointer"),
        (["source", PROGRAMS / "library.cl"], 67, "not the instrumented ones"),
        (["abandoned"], 67, "the program ended before add did"),
        (["abort"], 134, "killed by signal 6"),
    ],
)
def test_what_was_not_seen_makes_the_run_incomplete(built, words, status, reason):
    _, report, counted = run(built, *words, status=status)
    assert not report["complete"] and any(reason in each for each in report["reasons"])
    assert counted == (64 if words[0] in ("svm", "abort") else 0)


def test_a_host_that_knows_only_the_spirv_file_is_served_by_preloading(built, opencl):
    nothing = ["-Dlibrary_program(...)=0", '-Dlibrary_origin(...)="a file"', "-Wno-address"]
    (built / "bare").mkdir()
    (built / "bare" / "library.h").write_text(
        "#define CL_TARGET_OPENCL_VERSION 300\n#include <CL/cl.h>\n"
    )
    link(built / "bare", "host", *nothing, *opencl)
    (built / "preloaded").write_text('#!/bin/sh\nLD_PRELOAD=./liblibrary.so exec bare/host "$@"\n')
    (built / "preloaded").chmod(0o755)
    said, report, counted = run(built, "spirv", "library.spv", program="./preloaded")
    assert (said, counted, report["complete"]) == ("1 from a file\n", 64, True)


def test_the_wrong_order_of_libraries_is_named(built, opencl):
    link(built, "backwards", *opencl, "-llibrary")
    _, report, _ = run(built, status=3, program="./backwards")
    assert "link their library ahead of -lOpenCL" in report["reasons"][0]


def test_a_program_reports_by_itself_and_every_format_reads_its_results(built):
    done = subprocess.run(["./host", "part"], cwd=built, capture_output=True, text=True)
    assert done.returncode == 66
    assert "a b.cl:2: error: read of 4 bytes" in done.stderr
    assert "the 128-byte global buffer 'numbers'" in done.stderr
    outputs = ["--json", "r.json", "--html", "r.html", "--sarif", "r.sarif"]
    cli("report", "host.results", *outputs, cwd=built, status=66)
    findings = json.loads((built / "r.json").read_text())["findings"]
    assert sum(each["count"] for each in findings) == 2 * 32
    assert json.loads((built / "r.sarif").read_text())["runs"][0]["results"]
    assert "get_global_id" in (built / "r.html").read_text()


def test_the_library_needs_neither_cuda_nor_opencl_to_load(built):
    listing = subprocess.check_output(
        ["readelf", "-Wd", "--dyn-syms", built / "liblibrary.so"]
    ).decode()
    assert "library_program" in listing
    assert "cuda" not in listing.lower() and "libOpenCL" not in listing


def test_the_example_with_make_and_in_one_command(tmp_path):
    for name in ("Makefile", "host.c", "kernels.cl"):
        shutil.copy(EXAMPLE / name, tmp_path)
    found = cli("run", "host.c", "kernels.cl", "--tool", "memcheck", cwd=tmp_path, status=66)
    assert (
        "kernels.cl:6: error: read of 4 bytes by work-item (63,0,0) of group (15,0,0)"
        in found.stderr
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        ["make", "TOOLS=memcheck"], cwd=tmp_path, env={**os.environ, "PATH": path}, check=True
    )
    assert cli("run", "./host", cwd=tmp_path, status=66).stdout == found.stdout
    assert found.stdout == "out[100] is 100, by kernels from binary\n"


def test_several_sources_are_linked(tmp_path):
    (tmp_path / "a.cl").write_text(
        "int get(global int*);\nkernel void k(global int* n) { n[1] = get(n); }"
    )
    (tmp_path / "b.cl").write_text("int get(global int* n) { return *n; }")
    said = cli("build", "a.cl", "b.cl", "--tool", "count", "-o", "k.spv", cwd=tmp_path).stderr
    assert "sites: 1 device read, 1 device write" in said
    assert (tmp_path / "k.spv").read_bytes()[:4] == (0x07230203).to_bytes(4, "little")
    assert "a.cl:2: the device function get is used but not defined" in refusal(
        "build", "a.cl", "-o", "k.spv", cwd=tmp_path
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        *(
            (f"k.cl --tool {tool} -o k.spv", f"the tool {tool} does not work on OpenCL")
            for tool in ("initcheck", "racecheck", "synccheck", "profile")
        ),
        ("k.cl --tool trace:host=true -o k.spv", "host code only in CUDA programs"),
        ("k.cl --tool on_host.py -o k.spv", "the tool odd does not work on OpenCL"),
        ("k.cl --tool cuda_only.py -o k.spv", "compiling the tool odd failed"),
        ("k.cl --hooks k.cl -o k.spv", "a hooks file works only on CUDA"),
        ("k.cl --arch sm_90 -o k.spv", "cannot be built for sm_90"),
        ("k.cl -o k", "end its name with .spv"),
        ("k.cl --shared -o libmine.so", "would replace mine.h"),
        ("k.cl --shared -o libk.so --opencl-device abacus", "no OpenCL device matches 'abacus'"),
        ("broken.cl -o k.spv", "broken.cl:1:23: error"),
        ("empty.cl -o k.spv", "empty.cl has no kernel"),
        ("absent.cl -o k.spv", "there is no file absent.cl"),
    ],
)
def test_refusals(tmp_path, words, message):
    plugin = "from instrument import *\nclass Odd(Tool):\n    on_each = hook({})"
    files = {
        "k.cl": "kernel void k(global int* n) { *n = 1; }",
        "broken.cl": "kernel void k(void) { nothing; }",
        "empty.cl": "",
        "mine.h": "// mine",
        "on_host.py": plugin.format("sites.launches(), cpp=''"),
        "cuda_only.py": plugin.format("sites.writes(), cuda='__nanosleep(1);'"),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert message in refusal("build", *words.split(), cwd=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_doctor_names_the_device_or_how_to_get_one(tmp_path, opencl):
    assert "ok       OpenCL" in cli("doctor").stdout
    said = cli("doctor", INSTRUMENT_OPENCL=tmp_path / "libOpenCL.so").stdout
    assert "absent   OpenCL   INSTRUMENT_OPENCL is" in said
