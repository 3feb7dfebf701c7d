"""Finds the compilers, CUDA and the GPU."""

from __future__ import annotations

import functools
import importlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from instrument.platforms.cuda.sdk import Cuda, find_cuda
from instrument.support import cache
from instrument.support.errors import InstrumentError
from instrument.toolchain.clang import Clang, ask_version, find_clang

RUNTIME = Path(importlib.import_module("instrument.runtime").__path__[0]).resolve()
OLDEST_GCC = 11  # the first whose std::from_chars reads a double


def find_host_compiler() -> Path:
    """The g++ that builds our runtime and links programs."""
    wanted = os.environ.get("INSTRUMENT_CXX") or "g++"
    if not (found := shutil.which(wanted)):
        raise InstrumentError(
            f"the host compiler {wanted} was not found",
            "install g++ (on Debian or Ubuntu: apt install g++), or set INSTRUMENT_CXX",
        )
    version = gcc_version(Path(found))
    if version and int(version.partition(".")[0]) < OLDEST_GCC:
        raise InstrumentError(
            f"the host compiler {found} is g++ {version}, and {OLDEST_GCC} or later is needed",
            "install a newer g++, and set INSTRUMENT_CXX to it",
        )
    return Path(found)


def gcc_version(compiler: Path) -> str | None:
    """As in `g++ (Debian 12.2.0-14) 12.2.0`; None for a compiler of another make."""
    found = re.match(r"\S+ \(.*?\) (\d+(?:\.\d+)+)", ask_version(compiler))
    return found[1] if found else None


@dataclass(frozen=True)
class Toolchain:
    """Each part is looked for when first needed: `instrument link` needs no clang."""

    @functools.cached_property
    def clang(self) -> Clang:
        return find_clang()

    @functools.cached_property
    def cuda(self) -> Cuda:
        return find_cuda()

    @functools.cached_property
    def host_compiler(self) -> Path:
        return find_host_compiler()

    @functools.cached_property
    def identity(self) -> str:
        """Changes when any program that shapes a build does."""
        from importlib.metadata import version

        programs = self.clang.path, self.cuda.program("ptxas"), self.cuda.libdevice
        return cache.digest(
            *map(cache.identify_program, (*programs, self.host_compiler)),
            self.clang.version,
            version("llvmlite"),
            cache.own_digest(),
        )
