"""Measures each tool's slowdown on a GPU, against `nvcc -O3`, in one run.

    python benchmarks/slowdown.py [--tools none count ...] [--sanitizer memcheck ...]

A workload prints the median of three timed launches. It is run several times, in turn with the
other builds, and the least of those medians counts. To spare a rented GPU's time, build elsewhere
with `--programs DIR --build-for sm_90`, and measure with `--programs DIR`.
"""

import argparse
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from instrument import InstrumentError
from instrument.platforms.cuda.gpu import find_gpu
from instrument.platforms.cuda.sdk import find_cuda

HERE = Path(__file__).resolve().parent
BASELINE = "nvcc"


def program_path(source: Path, variant: str, folder: Path) -> Path:
    return folder / f"{source.stem}-{re.sub(r'[^a-z0-9]', '_', variant)}"


def build(source: Path, variant: str, arch: str, folder: Path) -> None:
    output = program_path(source, variant, folder)
    command: list[str | Path]
    if variant == BASELINE:
        cuda = find_cuda()
        command = [cuda.program("nvcc"), f"-arch={arch}", f"-L{cuda.library_directory}"]
    else:
        choice = ["--hooks", str(HERE / "hooks.cu")] if variant == "hooks" else ["--tool", variant]
        command = [sys.executable, "-m", "instrument", "build", "--arch", arch, *choice]
    done = subprocess.run([*command, "-O3", source, "-o", output], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"building {source.name} with {variant} failed:\n{done.stderr}")


def build_all(sources: list[Path], variants: list[str], arch: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(build, s, v, arch, folder) for s in sources[::-1] for v in variants]
    for job in jobs:
        job.result()


def milliseconds(command: Sequence[str | Path], limit: float | None = None) -> float | None:
    """None if the program outlasts the limit, in seconds."""
    with tempfile.TemporaryDirectory() as folder:
        timeout = ["timeout", "--signal=KILL", str(limit)] if limit else []
        done = subprocess.run(
            [*timeout, *command, "large"], capture_output=True, text=True, cwd=folder
        )
    if limit and done.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return None
    verdict = re.search(r"PASS ([\d.]+) ms", done.stdout)
    if done.returncode or not verdict or "incomplete" in done.stderr:
        sys.exit(f"{command[-1]} did not pass:\n{done.stdout}{done.stderr}")
    return float(verdict[1])


def measure(sources: list[Path], options: argparse.Namespace, folder: Path) -> None:
    variants = [BASELINE, *options.tools]
    columns = [*options.tools, *(f"sanitizer {tool}" for tool in options.sanitizer)]
    ratios: dict[str, list[float]] = {column: [] for column in columns}
    print(f"| Workload | nvcc, ms | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
    for source in sources:
        programs = {variant: program_path(source, variant, folder) for variant in variants}
        times: dict[str, float] = {}
        for variant in variants * options.rounds:
            if time := milliseconds([programs[variant]]):
                times[variant] = min(time, times.get(variant, time))
        for tool in options.sanitizer:
            command = ["compute-sanitizer", "--tool", tool, str(programs[BASELINE])]
            if time := milliseconds(command, options.limit):
                times[f"sanitizer {tool}"] = time
        cells = dict.fromkeys(columns, f"over {options.limit:g} s")
        for column in filter(times.__contains__, columns):
            ratios[column].append(times[column] / times[BASELINE])
            cells[column] = as_text(ratios[column][-1])
        print(
            f"| {source.stem} | {times[BASELINE]:.3f} | {' | '.join(cells.values())} |", flush=True
        )
    means = [
        as_text(statistics.geometric_mean(own)) + f" (of {len(own)})" * (len(own) < len(sources))
        if own
        else ""
        for own in ratios.values()
    ]
    print(f"| geometric mean | | {' | '.join(means)} |")


def as_text(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="*", default=["none", "count"], help="or `hooks`")
    parser.add_argument("--sanitizer", nargs="*", default=[], help="compute-sanitizer's tools")
    parser.add_argument("--limit", type=float, default=25, help="seconds for a sanitizer's run")
    parser.add_argument("--sources", nargs="*", type=Path, help="default: benchmarks/workloads")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--programs", type=Path, help="a folder of programs that are built")
    parser.add_argument("--build-for", metavar="ARCH", help="only build them, into that folder")
    options = parser.parse_args()
    sources = [path.resolve() for path in options.sources or sorted(HERE.glob("workloads/*.cu"))]
    variants = [BASELINE, *options.tools]
    if options.build_for:
        folder = options.programs or parser.error("--build-for needs --programs")
        return build_all(sources, variants, options.build_for, folder)
    try:
        gpu = find_gpu()
    except InstrumentError as error:
        sys.exit(error.cause)
    if options.sanitizer and not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on PATH")
    with tempfile.TemporaryDirectory() as name:
        if not options.programs:
            build_all(sources, variants, gpu.arch, Path(name))
        print(f"{gpu.name}\n")
        measure(sources, options, (options.programs or Path(name)).resolve())


if __name__ == "__main__":
    main()
