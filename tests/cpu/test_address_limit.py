"""The CPU device under `ulimit -v`, as batch systems set it, on a machine with many cores."""

from dataclasses import replace
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent / "programs" / "address_limit.cu"


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    "tools", ["memcheck initcheck", "racecheck synccheck", "count profile trace"]
)
def test_each_tool_runs_in_16_gb(cuda, tmp_path, tools):
    program = cuda.build(SOURCE, tools=tools.split())
    limited = replace(program, path=tmp_path / "limited")
    limited.path.write_text('#!/bin/sh\nulimit -v 16000000 && exec "$1"\n')
    limited.path.chmod(0o755)
    run = limited.run(program.path, environment={"INSTRUMENT_CPU_THREADS": "128"}).assert_clean()
    assert run.stdout == f"cudaSuccess {32 * 1023} {16 * 32} cudaErrorMemoryAllocation\n"
