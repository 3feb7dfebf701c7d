"""This package finds the compilers that every platform uses, sorts their flags and runs them."""

from __future__ import annotations

import importlib
import os
import re
import shutil
from pathlib import Path

from instrument.support import cache
from instrument.support.errors import InstrumentError
from instrument.toolchain.clang import ask_version, find_clang

RUNTIME = Path(importlib.import_module("instrument.runtime").__path__[0]).resolve()
OLDEST_GCC = 11  # the first whose std::from_chars reads a double


@cache.per_environment
def find_host_compiler() -> Path:
    """Returns the g++ that builds our runtime and links programs."""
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
    """Reads it from a line such as `g++ (Debian 12.2.0-14) 12.2.0`. Other makes give None."""
    found = re.match(r"\S+ \(.*?\) (\d+(?:\.\d+)+)", ask_version(compiler))
    return found[1] if found else None


@cache.per_environment
def identity(*more: Path) -> str:
    """Returns a digest that changes when we do, or a compiler, or one of `more` files."""
    from importlib.metadata import version

    clang = find_clang()
    programs = map(cache.identify_program, (clang.path, find_host_compiler(), *more))
    return cache.digest(*programs, clang.version, version("llvmlite"), cache.own_digest())
