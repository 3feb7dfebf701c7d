"""Finds an OpenCL device that takes SPIR-V, and installs PoCL into the cache when there is none."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from instrument.support import cache, process
from instrument.support.errors import InstrumentError
from instrument.toolchain import conda
from instrument.toolchain.commands import Scratch, Word, produce

_LOADER = "libOpenCL.so.1"
_POCL = ("pocl-cpu 7.*", "ocl-icd", "opencl-headers")
_MEND = "install an OpenCL driver that takes SPIR-V, or set INSTRUMENT_OPENCL to a libOpenCL.so"
_WORKER = [sys.executable, "-P", "-S", str(Path(__file__).with_name("worker.py"))]


@dataclass(frozen=True)
class Device:
    """This is an OpenCL device, with the loader through which it was found."""

    loader: str
    """This is a path, or the name by which the system finds its own."""
    index: int
    platform: str
    platform_version: str
    name: str
    driver_version: str
    kind: str
    takes_spirv: bool

    def __str__(self) -> str:
        return f"{self.name} ({self.platform} {self.driver_version})"

    @property
    def identity(self) -> bytes:
        """This says whose binaries it takes, as runtime/opencl/library.cpp spells it."""
        parts = self.platform, self.platform_version, self.name, self.driver_version
        return os.fsencode("\n".join(parts))

    def compile(self, spirv: bytes, what: object) -> bytes:
        command: list[Word] = [*_WORKER, self.loader, str(self.index), Scratch.OUTPUT]
        key, doing = (
            cache.digest("opencl binary", self.identity, spirv),
            f"compiling {what} for {self}",
        )
        return cache.obtain(key, lambda: produce(command, doing, stdin=spirv)).data

    def host_flags(self) -> list[str]:
        """Returns the flags with which a host program finds OpenCL's headers and this loader."""
        folder = Path(self.loader).parent if os.path.isabs(self.loader) else None
        places = [*([folder.parent / "include"] if folder else []), Path("/usr/include")]
        headers = next((each for each in places if (each / "CL" / "cl.h").exists()), None)
        if not headers:
            mend = "install OpenCL's headers (on Debian or Ubuntu: apt install opencl-headers)"
            headers = conda.obtain("opencl-headers", ["opencl-headers"], mend) / "include"
        flags = [f"-I{headers}"] if headers != places[-1] else []
        flags += [f"-L{folder}", f"-Wl,-rpath,{folder}"] if folder else []
        return [*flags, f"-l:{Path(self.loader).name}"]


def find_device(wanted: str = "", *, only_cpu: bool = False, install: bool = True) -> Device:
    """Returns the first GPU, or else device, with `wanted` in its or its platform's name."""
    seen: list[Device] = []
    for loader in _loaders(install):
        devices = _list(loader)
        seen += devices
        fitting = [
            each
            for each in devices
            if each.takes_spirv
            and wanted.casefold() in str(each).casefold()
            and (each.kind == "cpu" or not only_cpu)
        ]
        if fitting:
            return min(fitting, key=lambda each: each.kind != "gpu")
    found = "".join(f"\n  {each}{'' if each.takes_spirv else ', without SPIR-V'}" for each in seen)
    kind = "CPU device" if only_cpu else "device"
    which = f" matches {wanted!r} and" if wanted else ""
    raise InstrumentError(
        f"no OpenCL {kind}{which} takes SPIR-V{found and '; there are:'}{found}",
        "give part of one's name to --opencl-device" if wanted and seen else _MEND,
    )


def _loaders(install: bool) -> Iterator[str]:
    if named := os.environ.get("INSTRUMENT_OPENCL"):
        if not Path(named).is_file():
            raise InstrumentError(f"INSTRUMENT_OPENCL is {named}, which is not a file", _MEND)
        yield os.path.abspath(named)
    else:
        yield _LOADER
        yield str(conda.obtain("pocl", _POCL, _MEND, install=install) / "lib" / _LOADER)


def _list(loader: str) -> list[Device]:
    try:
        said = process.run_tool([*_WORKER, loader], f"asking {loader} for its devices").stdout
    except process.ToolFailed as error:
        if loader == _LOADER:  # the system need not have one
            return []
        raise InstrumentError(error.cause, _MEND) from None
    listing = next(line for line in reversed(said.splitlines()) if line.startswith(("[{", "[]")))
    return [Device(loader, index, **each) for index, each in enumerate(json.loads(listing))]
