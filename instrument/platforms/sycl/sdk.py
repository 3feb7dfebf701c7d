"""Finds Intel's DPC++, the compiler for SYCL, and installs it into the cache when there is none."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from instrument.support.errors import InstrumentError
from instrument.toolchain import conda
from instrument.toolchain.clang import ask_version

# Each release changes the driver's steps, and the interface through which kernels are launched.
RELEASE = "2025.3"
_VERSION = f"{RELEASE}.2"
# Not `dpcpp_linux-64`, which adds only a GCC of its own.
_PACKAGES = ("dpcpp_impl_linux-64", "intel-opencl-rt", "intel-cmplr-lib-rt")
_NOTICE = "it is proprietary, under Intel's licence for developer tools, and takes up to 3.4 GB"
_MEND = f"install Intel's oneAPI DPC++ {RELEASE}, and set INSTRUMENT_DPCPP to its icpx"


@dataclass(frozen=True)
class Dpcpp:
    """This is an installation of DPC++."""

    path: Path
    version: str

    @property
    def include_directory(self) -> Path:
        return self.path.resolve().parents[1] / "include"

    @property
    def library_directory(self) -> Path:
        return self.path.resolve().parents[1] / "lib"


def find_dpcpp(*, install: bool = True) -> Dpcpp:
    if named := os.environ.get("INSTRUMENT_DPCPP"):
        if not (path := shutil.which(named)):
            raise InstrumentError(f"INSTRUMENT_DPCPP is {named}, which is not a program", _MEND)
        return _examine(Path(path))
    if path := shutil.which("icpx"):
        try:
            return _examine(Path(path))
        except InstrumentError:
            pass
    specs = [f"{package}=={_VERSION}" for package in _PACKAGES]
    prefix = conda.obtain(f"dpcpp-{_VERSION}", specs, _MEND, install=install, notice=_NOTICE)
    return _examine(prefix / "bin" / "icpx")


def _examine(path: Path) -> Dpcpp:
    found = re.search(r"DPC\+\+/C\+\+ Compiler ((\d+\.\d+)\S*)", ask_version(path))
    if not found:
        raise InstrumentError(f"{path} is not Intel's DPC++", _MEND)
    if found[2] != RELEASE:
        raise InstrumentError(f"{path} is DPC++ {found[1]}, but {RELEASE} is needed", _MEND)
    return Dpcpp(path.absolute(), found[1])
