"""Measures what `instrument run` adds to the launches of programs that nvcc built.

    python benchmarks/launch_cost.py [--tool memcheck] [--only launches|first-launches]

The first table gives the cost of each launch. The second gives the time of each workload's first
launch, at which its kernels are instrumented or come from the cache. With `--device cpu` there is
no plain run to compare with.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slowdown import HERE, INSTRUMENT, Command, build, nvcc

from instrument import InstrumentError
from instrument.platforms.cuda.build import choose_archs
from instrument.platforms.cuda.gpu import find_gpu
from instrument.platforms.cuda.sdk import find_cuda


def figures(runner: Command, program: Path) -> dict[str, float]:
    done = subprocess.run([*runner, program], capture_output=True, text=True, cwd=program.parent)
    if done.returncode or "incomplete" in done.stderr:
        sys.exit(f"{program.name} did not pass:\n{done.stdout}{done.stderr}")
    return {name: float(x) for name, x in re.findall(r"(.+) ([\d.]+) [um]s\n", done.stdout)}


def launches(program: Path, runners: list[Command], rounds: int) -> None:
    runs = [figures(runner, program) for runner in runners * rounds]
    print("| A launch of | plain, us | with the tool, us |\n|---|---|---|")
    for name in runs[0]:
        best = [min(run[name] for run in runs[i :: len(runners)]) for i in range(len(runners))]
        print(row(name, best, 2))
    print()


def first_launches(programs: list[Path], runners: list[Command]) -> None:
    print("| First launch of | plain, ms | cold, ms | from the cache, ms |\n|---|---|---|---|")
    for program in programs:
        times = [figures(runner, program)["first launch"] for runner in (*runners, runners[-1])]
        print(row(program.name, times, 3), flush=True)


def row(title: str, values: list[float], columns: int) -> str:
    cells = [""] * (columns - len(values)) + [f"{each:,.2f}" for each in values]
    return f"| {title} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tool", default="memcheck")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--only", choices=["launches", "first-launches"])
    parser.add_argument("--workloads", nargs="*", help="their names; the default is all")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    is_gpu = options.device == "gpu"
    try:
        print(find_gpu().name if is_gpu else "The CPU device", end="\n\n")
    except InstrumentError as error:
        sys.exit(error.cause)
    compiler = [*nvcc(find_cuda(), *choose_archs([], options.device))]
    compiler += [] if is_gpu else ["-cudart=none", "-l:libcudart.so.13"]
    ours = *INSTRUMENT, "run", "--device", options.device, "--tool", options.tool, "--"
    runners: list[Command] = [(), ours] if is_gpu else [ours]
    with tempfile.TemporaryDirectory() as name:
        # The lines of these copies have paths that the cache has never seen, so they start cold.
        copies = shutil.copytree(HERE / "workloads", Path(name, "workloads"))
        names = options.workloads or sorted(each.stem for each in copies.glob("*.cu"))
        workloads = [copies / each for each in names if options.only != "launches"]
        cold, launcher = [*compiler, "-lineinfo", "-DPRINT_FIRST_LAUNCH"], Path(name, "launches")
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(build, cold, each.with_suffix(".cu"), each) for each in workloads]
            build(compiler, HERE / "launches.cu", launcher)
            figures(ours, launcher)  # this builds the runtime and the tool, once for all programs
        for job in jobs:
            job.result()
        if options.only != "first-launches":
            launches(launcher, runners, options.rounds)
        if workloads:
            first_launches(workloads, runners)


if __name__ == "__main__":
    main()
