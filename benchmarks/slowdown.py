"""Measures each tool's slowdown on a GPU, against `nvcc -O3`, in one run.

    python benchmarks/slowdown.py [--tools none count ...] [--no-rebuild none memcheck ...]
                                  [--sanitizer memcheck compile-time ...]

`--tools` builds the workloads from source with a tool. `--no-rebuild` runs nvcc's own builds under
`instrument run`, and `--sanitizer` runs them under compute-sanitizer. Its `compile-time` is its
memcheck on a build with `-fdevice-sanitize=memcheck`, which needs CUDA 13.1 or later.

A workload prints the median of three timed launches. It is run several times, in turn with the
other builds, and the least of those medians counts. To spare a rented GPU's time, build elsewhere
with `--programs DIR --build-for sm_90`, and measure with `--programs DIR`, which builds the rest.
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
from dataclasses import dataclass
from pathlib import Path

from instrument import InstrumentError
from instrument.platforms.cuda.gpu import find_gpu
from instrument.platforms.cuda.sdk import Cuda, find_cuda

HERE = Path(__file__).resolve().parent
BASELINE, COMPILE_TIME = "nvcc", "compile-time"
INSTRUMENT = sys.executable, "-m", "instrument"
Command = Sequence[str | Path]


@dataclass(frozen=True)
class Column:
    """A column is one way to build a workload and to run it."""

    title: str
    variant: str
    runner: Command = ()
    is_sanitizer: bool = False

    def command(self, source: Path, folder: Path) -> Command:
        return [*self.runner, program_path(source, self.variant, folder)]


def choose_columns(options: argparse.Namespace) -> list[Column]:
    columns = [Column(each, each) for each in (BASELINE, *options.tools)]
    for tool in options.no_rebuild:
        runner = *INSTRUMENT, "run", *choice_of(tool), "--"
        columns.append(Column(f"no rebuild: {tool}", BASELINE, runner))
    for mode in options.sanitizer:
        variant, tool = (mode, "memcheck") if mode == COMPILE_TIME else (BASELINE, mode)
        # A launch that it failed to track is an error too, and would look fast.
        strict = ["--error-exitcode", "1"] if tool == "memcheck" else []
        sanitizer = options.sanitizer_program, "--tool", tool, *strict
        columns.append(Column(f"sanitizer {mode}", variant, sanitizer, is_sanitizer=True))
    return columns


def choice_of(tool: str) -> list[str]:
    return ["--hooks", str(HERE / "hooks.cu")] if tool == "hooks" else ["--tool", tool]


def program_path(source: Path, variant: str, folder: Path) -> Path:
    return folder / f"{source.stem}-{re.sub(r'[^a-z0-9]', '_', variant)}"


def nvcc(cuda: Cuda, arch: str) -> Command:
    return [cuda.program("nvcc"), f"-arch={arch}", f"-L{cuda.library_directory}"]


def compiler(variant: str, arch: str, sanitizer: Path | None) -> Command:
    if variant == BASELINE:
        return nvcc(find_cuda(), arch)
    if variant == COMPILE_TIME and sanitizer:  # the two must be of one release
        return [*nvcc(Cuda(sanitizer.parents[1], (13, 1)), arch), "-fdevice-sanitize=memcheck"]
    return [*INSTRUMENT, "build", "--arch", arch, *choice_of(variant)]


def build(command: Command, source: Path, output: Path) -> None:
    if not shutil.which(command[0]):
        sys.exit(f"building {output.name} needs {command[0]}")
    done = subprocess.run([*command, "-O3", source, "-o", output], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"building {output.name} failed:\n{done.stderr}")


def build_all(options: argparse.Namespace, columns: list[Column], arch: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            pool.submit(build, compiler(variant, arch, options.sanitizer_program), source, output)
            for source in options.sources[::-1]
            for variant in dict.fromkeys(each.variant for each in columns)
            if not (output := program_path(source, variant, folder)).exists() or options.build_for
        ]
    for job in jobs:
        job.result()


def milliseconds(command: Command, limit: float | None = None) -> float | str:
    """Returns a workload's time, or what to show in its place. The limit is in seconds."""
    with tempfile.TemporaryDirectory() as folder:
        timeout = ["timeout", "--signal=KILL", str(limit)] if limit else []
        done = subprocess.run(
            [*timeout, *command, "large"], capture_output=True, text=True, cwd=folder
        )
    if limit and done.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return f"over {limit:g} s"
    verdict = re.search(r"PASS ([\d.]+) ms", done.stdout)
    if done.returncode or not verdict or "incomplete" in done.stderr:
        said = (done.stdout + done.stderr)[-1000:]
        print(f"{' '.join(map(str, command))} did not pass:\n{said}", file=sys.stderr)
        return "failed"
    return float(verdict[1])


def fill_caches(sources: list[Path], columns: list[Column], folder: Path) -> None:
    """Has the kernels instrumented at once, and not one by one between the timed runs."""
    ours = [each for each in columns if each.runner and not each.is_sanitizer]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        [*pool.map(milliseconds, (c.command(s, folder) for s in sources[::-1] for c in ours))]


def measure(options: argparse.Namespace, columns: list[Column], folder: Path) -> bool:
    """Prints the table, and returns whether every run passed."""
    baseline, *others = columns
    ratios: dict[str, list[float]] = {column.title: [] for column in others}
    print(f"| Workload | nvcc, ms | {' | '.join(ratios)} |\n{'|---' * (len(ratios) + 2)}|")
    has_passed = True
    for source in options.sources:
        times: dict[Column, list[float]] = {column: [] for column in columns}
        excuses: dict[Column, str] = {}
        for column in columns * options.rounds:
            if column not in excuses and not (column.is_sanitizer and times[column]):
                limit = options.limit if column.is_sanitizer else None
                time = milliseconds(column.command(source, folder), limit)
                if isinstance(time, str):
                    excuses[column] = time
                else:
                    times[column].append(time)
        if baseline in excuses:
            return False
        has_passed &= "failed" not in excuses.values()
        plain = min(times[baseline])
        for column in others:
            ratios[column.title] += [] if column in excuses else [min(times[column]) / plain]
        cells = [excuses.get(each) or as_text(ratios[each.title][-1]) for each in others]
        print(f"| {source.stem} | {plain:.3f} | {' | '.join(cells)} |", flush=True)
    means = [
        as_text(statistics.geometric_mean(own))
        + f" (of {len(own)})" * (len(own) < len(options.sources))
        if own
        else ""
        for own in ratios.values()
    ]
    print(f"| geometric mean | | {' | '.join(means)} |")
    return has_passed


def as_text(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tools", nargs="*", default=["none", "count"], help="or `hooks`")
    parser.add_argument("--no-rebuild", nargs="*", default=[], help="tools for nvcc's own builds")
    parser.add_argument("--sanitizer", nargs="*", default=[], help="compute-sanitizer's tools")
    parser.add_argument("--sanitizer-program", default="compute-sanitizer", help="in CUDA's bin/")
    parser.add_argument("--limit", type=float, default=25, help="seconds for a sanitizer's run")
    parser.add_argument("--sources", nargs="*", type=Path, help="default: benchmarks/workloads")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--programs", type=Path, help="a folder of programs that are built")
    parser.add_argument("--build-for", metavar="ARCH", help="only build them, into that folder")
    options = parser.parse_args()
    options.sources = [p.resolve() for p in options.sources or sorted(HERE.glob("workloads/*.cu"))]
    sanitizer = shutil.which(options.sanitizer_program)
    if (
        not sanitizer
        and options.sanitizer
        and (not options.build_for or COMPILE_TIME in options.sanitizer)
    ):
        sys.exit(f"there is no {options.sanitizer_program}")
    options.sanitizer_program = sanitizer and Path(sanitizer).absolute()
    columns = choose_columns(options)
    if options.build_for:
        folder = options.programs or parser.error("--build-for needs --programs")
        return build_all(options, columns, options.build_for, folder)
    try:
        gpu = find_gpu()
    except InstrumentError as error:
        sys.exit(error.cause)
    print(gpu.name)
    if sanitizer and options.sanitizer:
        version = subprocess.check_output([sanitizer, "--version"], text=True).splitlines()[-1]
        print(f"compute-sanitizer: {version}")
    print()
    with tempfile.TemporaryDirectory() as name:
        folder = (options.programs or Path(name)).resolve()
        build_all(options, columns, gpu.arch, folder)
        fill_caches(options.sources, columns, folder)
        sys.exit(not measure(options, columns, folder))


if __name__ == "__main__":
    main()
