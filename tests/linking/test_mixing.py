"""Beside objects that nvcc built, and cuBLAS."""

from pathlib import Path

import pytest
from support import line_of, nvcc

from instrument import InstrumentError
from instrument.platforms.cuda.sdk import find_cuda
from instrument.testing import Harness

PROGRAMS = Path(__file__).parent / "programs"
MIXED = PROGRAMS / "mixed.cu"
TOOLS = ["memcheck", "count"]
RELOCATABLE = ["-rdc=true", "-DRELOCATABLE"]


def by_nvcc(folder, *flags):
    nvcc(*flags, "-c", PROGRAMS / "by_nvcc.cu", "-o", folder / "by_nvcc.o")
    return str(folder / "by_nvcc.o")


def has_unseen_launch(run):
    return any(each.startswith("another compiler built ") for each in run.report.reasons)


def check(built, expected):
    run = built.run()
    assert (run.stdout, run.exit_code, run.findings) == (f"{expected}\n", 0, []), run
    assert has_unseen_launch(run)
    assert run.count("read") == 32
    built.run("overrun").assert_finding("out-of-bounds", line=line_of(MIXED, "// updates"))
    return run.report


@pytest.mark.gpu
def test_an_object_from_nvcc_and_cublas(cuda, tmp_path):
    roots = (find_cuda().root, Path("/usr/local/cuda"))
    root = next((each for each in roots if (each / "include" / "cublas_v2.h").exists()), None)
    if not root:
        pytest.skip("needs cuBLAS")
    library = next(root.glob("lib*/libcublas.so*"))
    blas = ["-DBLAS", f"-idirafter{root / 'include'}", str(library), f"-Wl,-rpath,{library.parent}"]
    built = cuda.build(MIXED, tools=[*TOOLS, "initcheck"], flags=[by_nvcc(tmp_path), *blas])
    report = check(built, 2 * 31 * 3 + 1)
    assert len(report.reasons) == 1
    assert "unknown" not in report.reasons[0]
    calls = [each.kernel for each in report.coverage if each.is_library]
    assert calls == ["cublasScopy_v2", "cublasSscal_v2"]


@pytest.mark.gpu
def test_device_code_from_nvcc_and_ours_call_each_other(cuda, tmp_path):
    built = cuda.build(MIXED, tools=TOOLS, flags=[by_nvcc(tmp_path, *RELOCATABLE), *RELOCATABLE])
    assert len(check(built, 2 * 31 + 1).reasons) == 3


@pytest.mark.parametrize(("tool", "flags"), [("count", []), ("count", ["-DGRAPH"]), ("none", [])])
def test_a_kernel_from_nvcc_leaves_a_tool_incomplete(cuda, tmp_path, tool, flags):
    run = cuda.build(MIXED, tools=[tool], flags=[by_nvcc(tmp_path, *flags)]).run()
    # The CPU device refuses the kernel, which is a gap with any tool or none.
    assert has_unseen_launch(run) == (tool != "none" and cuda.device == "gpu"), run
    assert run.report.complete == (tool == "none" and cuda.device == "gpu"), run
    assert ("kernels that were compiled for a GPU" in run.stderr) == (cuda.device == "cpu"), run


@pytest.mark.devices("cpu")
def test_device_code_from_nvcc_links_only_for_a_gpu(cuda, tmp_path):
    flags = [by_nvcc(tmp_path, *RELOCATABLE), *RELOCATABLE]
    messages = (
        Harness("gpu", tmp_path, PROGRAMS).build(MIXED, tools=["count"], flags=flags).messages
    )
    assert "their_successor(int) was built by nvcc" in messages
    assert "our_twice(int) is used by code from nvcc" in messages
    with pytest.raises(InstrumentError, match="which the CPU device cannot link"):
        cuda.build(MIXED, flags=flags)
