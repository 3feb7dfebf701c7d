"""Compiles the C++ of our runtime and of tools. On every platform it includes CUDA's headers."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from instrument.platforms.cuda.sdk import find_cuda
from instrument.support import cache, process
from instrument.toolchain import RUNTIME, find_host_compiler, native


def compile(
    source: Path | str, flags: Sequence[str] = (), what: str = "the runtime"
) -> cache.Product:
    """Makes an object from a C++ file or from C++ text, with the host compiler, once."""
    compiler = find_host_compiler()
    includes = [f"-isystem{folder}" for folder in find_cuda().include_directories]
    command: list[str | Path] = [compiler, "-std=c++17", "-O2", "-fPIC", "-pthread"]
    command += ["-Wall", "-Wextra", f"-I{RUNTIME / 'include'}", *includes, *flags, "-c"]
    command += [source] if isinstance(source, Path) else ["-xc++", "-"]

    def make() -> cache.Product:
        with tempfile.TemporaryDirectory() as name:
            output, rule = Path(name, "out.o"), Path(name, "out.d")
            finished = process.run_tool(
                [*command, "-o", output, "-MD", "-MT", "x", "-MF", rule],
                f"compiling {what}",
                stdin=b"" if isinstance(source, Path) else os.fsencode(source),
            )
            return cache.Product(
                output.read_bytes(), native.read_dependencies(rule), finished.stderr
            )

    return cache.obtain(cache.digest(cache.identify_program(compiler), command, source), make)


def library(folder: str, flags: Sequence[str] = ()) -> Path:
    """Makes a static library of the sources in one of the runtime's folders, once."""
    sources = sorted(path for path in (RUNTIME / folder).iterdir() if path.suffix in (".cpp", ".S"))
    headers = sorted(
        path
        for place in (folder, "include")
        for path in (RUNTIME / place).rglob("*")
        if path.suffix in (".h", ".inc")
    )

    def make() -> bytes:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            compiled = pool.map(functools.partial(compile, flags=flags), sources)
            return native.archive(each.data for each in compiled)

    compiler = cache.identify_program(find_host_compiler())
    key = cache.digest(compiler, find_cuda(), flags, *map(cache.digest_file, sources + headers))
    return cache.obtain_file(f"{key}.a", make)
