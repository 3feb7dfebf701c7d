import subprocess
from pathlib import Path

import pytest
from cases import check_cases
from support import line_of

from instrument.platforms.cuda.sdk import find_cuda

PROGRAMS = Path(__file__).parent / "programs"


def launches_by_kernel(run):
    return {
        each.kernel.partition("(")[0]: (each.launches, each.checked) for each in run.report.coverage
    }


def test_addresses_copies_graphs_and_contexts(cuda, tmp_path):
    source = PROGRAMS / "calls.cu"
    program = cuda.build(source, tools=["memcheck:leaks=false"], flags=["-lcuda"])
    runs = check_cases(program, source, has_twins=True)

    for case in ("lands_in_small", "lands_in_large", "lands_in_managed"):
        assert runs[case].findings[0].count == 6
    for case in ("small_parts", "large_parts", "managed_parts"):
        assert not runs[f"ok_{case}"].findings
    assert {each.severity for each in runs["ok_crowded_parts"].findings} == {"warning"}
    assert "79600 bytes past the end of the 400-byte" in runs["far_past"].findings[0].message
    related = {each.role: each.line for each in runs["captured"].findings[0].related}
    assert related["freed"] == line_of(source, "cudaFree(gone)")
    assert related["graph launched"] == line_of(source, "cudaGraphLaunch(executable, stream) == k")
    assert launches_by_kernel(runs["ok_replays"]) == {"use": (3, 3), "put": (8, 8)}
    assert launches_by_kernel(runs["ok_driver_launch"]) == {"put": (2, 2)}
    if cuda.device == "cpu":  # a GPU's driver needs more addresses than this
        limited = f'ulimit -v {16 << 20} && exec "$0" "$1"'
        for case, finding in [("large_reused", "use-after-free"), ("ok_large_parts", "")]:
            command = ["sh", "-c", limited, program.path, case]
            done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
            assert done.returncode == (66 if finding else 0) and finding in done.stderr
    assert program.run("limit_lowered").stdout.split() == ["cudaSuccess", "cudaErrorInvalidValue"]


def test_nvtx_pool_annotations(cuda):
    folders = find_cuda().include_directories
    if not any((each / "nvtx3/nvToolsExtMem.h").exists() for each in folders):
        pytest.skip("NVTX's headers are not installed")
    source = PROGRAMS / "nvtx.cu"
    program = cuda.build(source, tools=["memcheck"])
    runs = check_cases(program, source, has_twins=True)

    (finding,) = runs["into_next"].findings
    assert "just past the end of the 256-byte piece of a pool" in finding.message
    assert finding.related[0].line == line_of(source, "nvtxMemRegionsRegister(")


@pytest.mark.gpu
def test_arrays_conditional_nodes_and_the_drivers_graphs(cuda):
    source = PROGRAMS / "gpu_calls.cu"
    program = cuda.build(source, tools=["memcheck:leaks=false"], flags=["-lcuda"])
    runs = check_cases(program, source, has_twins=True)

    assert launches_by_kernel(runs["ok_driver_graph"]) == {"put": (1, 1)}
