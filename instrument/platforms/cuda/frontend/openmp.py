"""Runs openMP on g++'s library, as with nvcc, so that a program has one pool of threads.

clang can only emit calls to LLVM's library; runtime/openmp turns those into calls to g++'s.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from instrument.platforms import host_runtime
from instrument.support import cache, process
from instrument.toolchain import RUNTIME, find_host_compiler, native

VERSION = "_OPENMP=201511"
HOST_OPTIONS = ["-fopenmp=libomp", "-U_OPENMP", f"-D{VERSION}"]


@cache.per_environment
def header_folders() -> list[Path]:
    """Returns a folder with g++'s omp.h, if it has one, and none of the headers beside that."""
    folder = cache.directory("openmp", cache.digest(cache.identify_program(find_host_compiler())))
    link = folder / "omp.h"
    if not link.exists():
        command: process.Command = [find_host_compiler(), "-print-file-name=include/omp.h"]
        header = process.run_tool(command, "looking for omp.h").stdout.strip()
        with contextlib.suppress(FileExistsError):
            os.symlink(header, link)
    return [folder] if link.exists() else []


def with_runtime(code: bytes) -> bytes:
    """Adds the adapter to an object.

    Its definitions are weak, so that each object can carry them.
    """
    adapter = host_runtime.compile(RUNTIME / "openmp" / "adapter.cpp")
    return native.merge([code, adapter.data])
