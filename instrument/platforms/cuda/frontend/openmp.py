"""OpenMP on g++'s library, as with nvcc, so that a program has one pool of threads.

clang can only emit calls to LLVM's library; runtime/openmp turns those into calls to g++'s.
"""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path

from instrument.support import cache, process
from instrument.toolchain import RUNTIME, Toolchain, native

VERSION = "_OPENMP=201511"
HOST_OPTIONS = ["-fopenmp=libomp", "-U_OPENMP", f"-D{VERSION}"]


@functools.cache
def header_folders(toolchain: Toolchain) -> list[Path]:
    """A folder with g++'s omp.h, if it has one, and none of the other headers beside that."""
    folder = cache.directory(
        "openmp", cache.digest(cache.identify_program(toolchain.host_compiler))
    )
    link = folder / "omp.h"
    if not link.exists():
        command: process.Command = [toolchain.host_compiler, "-print-file-name=include/omp.h"]
        header = process.run_tool(command, "looking for omp.h").stdout.strip()
        with contextlib.suppress(FileExistsError):
            os.symlink(header, link)
    return [folder] * link.exists()


def with_runtime(code: bytes, toolchain: Toolchain) -> bytes:
    """Its definitions are weak, so that each object can carry them."""
    adapter = native.compile_host(toolchain, RUNTIME / "openmp" / "adapter.cpp")
    return native.merge([code, adapter.data])
