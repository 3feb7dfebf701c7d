"""What the preloaded library changes in compilers, which add line info, and in CUPTI."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from support import cli, program

from instrument.interposer import libraries
from instrument.platforms.cuda.build import choose_archs
from instrument.platforms.cuda.sdk import find_cuda

CALLER = Path(__file__).parent / "programs" / "nvrtc_caller.c"
FAULTY = """__global__ void fill(int* values) {
  values[threadIdx.x] = 1;
}
int main() {
  int* values;
  cudaMalloc(&values, 128);
  fill<<<1, 33>>>(values);
  cudaFree(values);
}
"""


@pytest.fixture
def preloaded(tmp_path):
    def call(*command, **environment):
        environment = {**os.environ, **environment, "LD_PRELOAD": libraries.preloaded("gpu")}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return call


@pytest.mark.parametrize(
    ("words", "environment", "has_lines"),
    [
        ("-c -g -Xcompiler -G", {}, True),
        ("-cubin -gencode arch=compute_90,code=sm_90", {}, True),
        ("-c --options-file=plain.rsp", {"NVCC_APPEND_FLAGS": "-Xptxas -v"}, True),
        ("-c -G", {}, False),
        ("-c -Xptxas -v,-g", {}, False),
        ("-c -optf plain.rsp,nested.rsp", {}, False),
        ("-c", {"NVCC_PREPEND_FLAGS": "--device-debug"}, False),
        ("-c", {"NVCC_APPEND_FLAGS": "-G"}, False),
    ],
)
def test_nvcc_adds_lines_unless_it_debugs(preloaded, tmp_path, words, environment, has_lines):
    files = {
        "plain.rsp": '-DX="a -G b"',
        "nested.rsp": '-optf "de bug.rsp"\r\n',
        "de bug.rsp": "-G",
    }
    for name, text in (files | {"a.cu": ""}).items():
        (tmp_path / name).write_text(text)
    nvcc = program(find_cuda().program("nvcc"), "nvcc")
    said = preloaded(nvcc, *words.split(), "a.cu", "--dryrun", **environment)
    (ptxas,) = (line.split() for line in said.splitlines() if line.startswith("#$ ptxas"))
    assert ("--generate-line-info" in ptxas, "-g" in ptxas) == (has_lines, not has_lines)
    assert ("-v" in ptxas) == ("-v" in words + str(environment))
    assert "warning" not in said


def test_each_release_of_nvrtc_adds_lines(preloaded, tmp_path):
    releases = [tmp_path / f"libnvrtc.so.{number}" for number in (12, 13)]
    for each in releases:
        flags = "-shared", "-fPIC", f"-DSTAND_IN={each.suffix[1:]}"
        preloaded(program("gcc"), *flags, CALLER, "-o", each)
    preloaded("gcc", CALLER, releases[1], "-o", "caller")
    assert preloaded("./caller", *releases).splitlines() == [
        "release 13, none: -lineinfo",
        "release 13, debug: -arch=sm_90 -G",
        "release 12, looked up: -arch=sm_90 -lineinfo",
        "release 13, looked up: -arch=sm_90 -lineinfo",
        str(3 * 13 + 12),
    ]
    preloaded("gcc", "-shared", "-fPIC", CALLER, releases[1], "-o", tmp_path / "libcudnn.so.9")
    preloaded("gcc", tmp_path / "libcudnn.so.9", "-o", "vendors")
    said = preloaded("./vendors", *releases)
    assert said.count("release") == 4 and "-lineinfo" not in said


def test_cupti_shows_one_call_for_each_correlation_id(preloaded, tmp_path):
    reader, cupti = CALLER.with_name("cupti_reader.c"), tmp_path / "libcupti.so"
    preloaded(program("gcc"), "-shared", "-fPIC", "-DSTAND_IN", reader, "-o", cupti)
    preloaded("gcc", reader, cupti, "-o", "reader")
    assert preloaded("./reader").split() == ["BDEF", "BDEF", "H"]


def test_a_build_with_no_ptx_is_checked_with_its_lines(cuda_device, tmp_path):
    (tmp_path / "a.cu").write_text(FAULTY)
    cuda, (arch,) = find_cuda(), choose_archs([], "gpu")
    build = [
        *(program(cuda.program("nvcc"), "nvcc"), "a.cu", "-Werror=all-warnings"),
        f"--generate-code=arch={arch.replace('sm', 'compute')},code=[{arch}]",
        f"-L{cuda.library_directory}",
        *(["-cudart=none", "-l:libcudart.so.13"] if cuda_device == "cpu" else []),
    ]
    options = "--device", cuda_device, "--tool", "memcheck", "--json", "report.json"
    cli(
        "run",
        *options,
        "--",
        "sh",
        "-c",
        f"{shlex.join(map(str, build))} && ./a.out",
        cwd=tmp_path,
        status=66,
    )
    report = json.loads((tmp_path / "report.json").read_text())
    found = [(each["kind"], Path(each["file"]).name, each["line"]) for each in report["findings"]]
    assert (found, report["complete"]) == ([("out-of-bounds", "a.cu", 2)], True)
