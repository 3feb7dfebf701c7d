"""Measures what instrumenting adds to a build. It needs no GPU.

    python benchmarks/build_time.py [--tool count] [--sources FILE.cu ...] [--scales 1 2 5 10]

First, builds of a file that the cache has never seen, against plain clang's, taking turns. Then
our own stages on modules made of several copies of thrust_sort's.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from instrument import ir, platforms
from instrument.ir import llvm
from instrument.pipeline.device import compile_device
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.platforms.cuda import frontend as cuda
from instrument.platforms.cuda import host
from instrument.platforms.cuda.sdk import find_cuda
from instrument.plugin.loading import load_all
from instrument.toolchain import find_host_compiler
from instrument.toolchain.clang import find_clang
from instrument.toolchain.flags import sort_flags

WORKLOADS = Path(__file__).resolve().parent / "workloads"
ARCH = "sm_90"
Command = Sequence[str | Path]


def seconds(*commands: Command) -> tuple[float, float]:
    """By the clock, and of processor time."""

    def now() -> tuple[float, float]:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    start = now()
    for command in commands:
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    end = now()
    return end[0] - start[0], end[1] - start[1]


def plain_build(source: Path, flags: Sequence[str]) -> list[Command]:
    toolkit, compiled = find_cuda(), source.with_suffix(".o")
    options = [f"--cuda-path={toolkit.root}", f"--cuda-gpu-arch={ARCH}", "--no-offload-new-driver"]
    options += (f"-isystem{folder}" for folder in toolkit.include_directories)
    libraries = toolkit.library_directory / "libcudart_static.a", "-pthread", "-ldl", "-lrt"
    return [
        [*find_clang().command, *options, *flags, "-w", "-c", source, "-o", compiled],
        [find_host_compiler(), compiled, *libraries, "-o", source.with_suffix(".plain")],
    ]


def compare_with_clang(sources: Sequence[Path], tool: str, rounds: int, folder: Path) -> None:
    def new_copy(source: Path) -> tuple[list[Command], Command]:
        copy = Path(shutil.copy(source, folder / f"{uuid.uuid4().hex}.cu"))
        flags = ["-O3", f"-I{source.resolve().parent}"]
        ours = [sys.executable, "-m", "instrument", "build", "--tool", tool, "--arch", ARCH]
        return plain_build(copy, flags), [*ours, *flags, copy, "-o", folder / "ours"]

    seconds(new_copy(WORKLOADS / "triad.cu")[1])  # puts our runtime and the tool in the cache
    print(f"| Source | clang, s | {tool}, s | Ratio | Ratio of CPU time | Built again, s |")
    print("|---" * 6 + "|")
    for source in sources:
        samples = []
        for _ in range(rounds):
            plain, ours = new_copy(source)
            samples.append((*seconds(*plain), *seconds(ours), seconds(ours)[0]))
        clang, clang_cpu, first, first_cpu, again = map(min, zip(*samples, strict=True))
        cells = clang, first, first / clang, first_cpu / clang_cpu, again
        print(f"| {source.stem} | {' | '.join(f'{cell:.2f}' for cell in cells)} |", flush=True)


def multiplied(text: str, copies: int) -> str:
    """The linker renames internal symbols, so each copy keeps all its own functions."""
    module = ir.Module(text)
    roots = module.kernels or [
        function for function in module.definitions if function.name == "main"
    ]
    for function in module.definitions:
        function.linkage = "internal"
    module.keep(roots)
    return llvm.link(str(module), [str(module)] * (copies - 1), only_needed=False)


def measure_growth(scales: Sequence[int], tool: str) -> None:
    job = Job(WORKLOADS / "thrust_sort.cu", platforms.find("gpu"), sort_flags(["-O3"])[1], (ARCH,))
    recipe = Recipe(load_all([tool]), "gpu")
    sides = cuda.device_ir(job, ARCH, for_tools=True).text, cuda.host_ir(job).text
    print("\n| Copies | IR, MB | Sites | Python, CPU s | A copy | With LLVM, s | A copy |")
    print("|---" * 7 + "|")
    for scale in scales:
        on_device, on_host = (multiplied(text, scale) for text in sides)
        recipe.hook_libraries(job, ARCH)  # puts them in the cache
        start = time.process_time(), time.perf_counter()
        table = compile_device(job, recipe, {ARCH: on_device}.get).table
        host.instrument_host(on_host, job, recipe, table, None)
        table.encode()
        python, whole = time.process_time() - start[0], time.perf_counter() - start[1]
        size, sites = (len(on_device) + len(on_host)) / 1e6, sum(map(len, table.sites.values()))
        cells = " | ".join(f"{n:.2f}" for n in (python, python / scale, whole, whole / scale))
        print(f"| {scale} | {size:.1f} | {sites} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tool", default="count")
    parser.add_argument("--sources", nargs="*", type=Path, default=sorted(WORKLOADS.glob("*.cu")))
    parser.add_argument("--scales", nargs="*", type=int, default=[1, 2, 5, 10])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.sources:
        with tempfile.TemporaryDirectory() as folder:
            compare_with_clang(options.sources, options.tool, options.rounds, Path(folder))
    if options.scales:
        measure_growth(options.scales, options.tool)


if __name__ == "__main__":
    main()
