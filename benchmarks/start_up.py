"""Measures what instrument-cc adds to a call before it compiles. It needs no GPU.

    python benchmarks/start_up.py [--tool memcheck] [--rounds 10]

Start-up is the time from the call until clang is started on a source that the cache has never seen.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from instrument.toolchain.clang import find_clang

COMPILER = Path(sys.executable).with_name("instrument-cc")
# The time, and the ticks of processor time that the caller has used so far.
STAMP = """case "$*" in *k.cu*)
  echo $(date +%s.%N) $(cut -d')' -f2 /proc/$PPID/stat | cut -d' ' -f13,14) >>stamps
esac"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tool", default="memcheck")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        source, stamps, clang = Path(name, "k.cu"), Path(name, "stamps"), Path(name, "clang")
        real = shlex.quote(str(find_clang().path))
        clang.write_text(f'#!/bin/sh\n{STAMP}\nexec {real} "$@"\n')
        clang.chmod(0o755)
        settings = {"INSTRUMENT_TOOLS": arguments.tool, "INSTRUMENT_CLANG": str(clang)}

        def call(*words: str) -> tuple[float, float]:
            """When it began, and how long it took."""
            began = time.time()
            options = {"cwd": name, "env": os.environ | settings, "stdout": subprocess.DEVNULL}
            subprocess.run([COMPILER, *words], check=True, **options)
            return began, time.time() - began

        rows: dict[str, list[float]] = {}
        for _ in range(arguments.rounds + 1):
            source.write_text(f"__global__ void k{uuid.uuid4().hex}(int* p) {{ *p = 1; }}\n")
            stamps.write_text("")
            began, whole = call("-arch=sm_90", "-c", source.name)
            reached, *ticks = map(float, stamps.read_text().split()[:3])
            seconds = {
                "start-up": reached - began,
                "its processor time": sum(ticks) / os.sysconf("SC_CLK_TCK"),
                "the whole call": whole,
                "the same call again": call("-arch=sm_90", "-c", source.name)[1],
                "--version": call("--version")[1],
            }
            for what, value in seconds.items():
                rows.setdefault(what, []).append(value)
    for what, (_, *values) in rows.items():  # the first round fills the cache
        print(f"{what:20} median {statistics.median(values):.2f} s, best {min(values):.2f} s")


if __name__ == "__main__":
    main()
