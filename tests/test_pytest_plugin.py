"""The fixtures, in a project of a user's own."""

import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

from instrument import platforms
from instrument.pipeline.job import Job
from instrument.platforms.cuda import frontend as cuda_frontend
from instrument.platforms.cuda.gpu import present_gpu
from instrument.testing import IR
from instrument.toolchain.flags import Flags

TESTS = """import pytest

@pytest.mark.parametrize("copy", range(3))
def test_passes(cuda, copy):
    assert cuda.run("demo.cu", tools=["count"]).assert_clean().count("atomic") == 40

@pytest.mark.devices("cpu")
def test_finding_is_missing(cuda):
    cuda.run("demo.cu", tools=["count"]).assert_finding("race", line=3)

@pytest.mark.devices("cpu")
def test_build_fails(cuda):
    cuda.run("int main() {\\n  return wrong;\\n}")

@pytest.mark.gpu
def test_needs_a_gpu():
    pass
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_a_users_suite(tmp_path, workers):
    if workers:
        pytest.importorskip("xdist")
    (tmp_path / "test_mine.py").write_text(TESTS)
    shutil.copy(ROOT / "examples/demo.cu", tmp_path)
    options = ["-n", str(workers)] if workers else ["--instrument-device=cpu"]
    command = [sys.executable, "-m", "pytest", "--strict-markers", "-rs", *options]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    on_gpu = (4 if workers else 1) if present_gpu() else 0
    assert f"2 failed, {3 + on_gpu} passed" in said
    assert present_gpu() or "no GPU" in said
    # A failure shows what the program did, and none of our own code.
    assert "no race finding at line 3" in said
    assert "the sum of 0 to 9999" in said
    assert ".cu:2:10: error: use of undeclared identifier 'wrong'" in said
    assert "instrument/pipeline" not in said


@pytest.mark.devices("cpu")
def test_a_run_that_is_not_clean(cuda):
    program = cuda.build("programs/endings.cu", tools=["count"])
    for how, shown in (("status", "exit code 7"), ("exec", "did not end normally")):
        with pytest.raises(AssertionError, match=shown):
            program.run(how).assert_clean()


@pytest.mark.parametrize(
    "translate",
    [cuda_frontend.host_ir, lambda job: cuda_frontend.device_ir(job, "sm_90", for_tools=True)],
    ids=["host", "device"],
)
def test_precompiled_headers_give_the_code_of_an_ordinary_build(translate):
    def lines(**choice):
        job = Job(
            ROOT / "tests/projects/programs/dialect.cu",
            platforms.find("gpu"),
            Flags(),
            ("sm_90",),
            **choice,
        )
        # Inline assembly carries offsets into clang's buffers, which are only for its diagnostics.
        return re.sub(r"!\{i64 \d+(, i64 \d+)*\}", "", translate(job).text).splitlines()

    assert lines(precompiles_headers=True) == lines()


@pytest.mark.devices("cpu")
def test_a_users_header_may_replace_one_that_cuda_includes(cuda, tmp_path):
    (tmp_path / "math.h").write_text("#include_next <math.h>\n#define STATUS 7\n")
    assert cuda.run("int main() {\n  return STATUS;\n}", flags=[f"-I{tmp_path}"]).exit_code == 7


def test_expected_lines():
    code = IR("load a\nstore b\ncall f(12)\nret")
    code.check("load\n NOT: ret\n call f({{[0-9]+}})\n NOT: store")
    for expected, message in (
        ("store\nload", "not found after line 2 of the IR: load"),
        ("call f(.)", "not found"),
        ("load\nNOT: store\nret", "found store at line 2"),
        ("store\nNOT: ret", "found ret at line 4"),
    ):
        with pytest.raises(AssertionError, match=message):
            code.check(expected)
