"""Finds clang, and installs it into the cache when there is none."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from instrument.ir.llvm import MAJOR_VERSION
from instrument.support import cache, process
from instrument.support.errors import InstrumentError
from instrument.toolchain import conda

_NAME = f"clang-{MAJOR_VERSION}"
_MEND = f"install {_NAME} (on Debian or Ubuntu: apt install {_NAME}), or set INSTRUMENT_CLANG to it"


@dataclass(frozen=True)
class Clang:
    """This is a clang whose LLVM matches llvmlite's."""

    path: Path
    version: str

    @property
    def command(self) -> list[str | Path]:
        # conda-forge's build would otherwise look for a sysroot of its own.
        return [self.path, "--no-default-config", "--target=x86_64-linux-gnu"]


@cache.per_environment
def find_clang(*, install: bool = True) -> Clang:
    if named := os.environ.get("INSTRUMENT_CLANG"):
        if not (path := shutil.which(named)):
            raise InstrumentError(f"INSTRUMENT_CLANG is {named}, which is not a program", _MEND)
        return _examine(Path(path))
    for path in filter(None, map(shutil.which, (_NAME, f"clang++-{MAJOR_VERSION}", "clang"))):
        try:
            return _examine(Path(path))
        except InstrumentError:
            continue
    prefix = conda.obtain(_NAME, [_NAME], _MEND, install=install)
    return _examine(prefix / "bin" / _NAME)


def ask_version(path: Path) -> str:
    """Returns what a compiler prints for `--version`, from the cache if it can."""

    def ask() -> cache.Product:
        return cache.Product(process.run_tool([path, "--version"], str(path)).stdout.encode())

    # The name tells apart the links to one wrapper, such as ccache.
    key = cache.digest("version", path.name, cache.identify_program(path))
    return cache.obtain(key, ask).data.decode()


def _examine(path: Path) -> Clang:
    found = re.search(r"clang version ((\d+)\S*)", ask_version(path))
    if not found:
        raise InstrumentError(f"{path} is not clang", _MEND)
    if int(found[2]) != MAJOR_VERSION:
        raise InstrumentError(
            f"{path} is clang {found[1]}, but it must match llvmlite's LLVM {MAJOR_VERSION}", _MEND
        )
    return Clang(path.absolute(), found[1])
