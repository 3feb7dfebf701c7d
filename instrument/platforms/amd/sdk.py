"""Finds ROCm's device libraries, HIP's header and the linker, and installs them if need be."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from instrument.binary.elf import Elf
from instrument.ir.llvm import MAJOR_VERSION
from instrument.support import cache
from instrument.support.damage import reading
from instrument.support.errors import InstrumentError
from instrument.support.files import read_bytes, write_atomically
from instrument.toolchain import conda

# Only their data is used, so the LLVM and the runtime that they depend on are left out.
_PACKAGES = ("rocm-device-libs 6.4.*", "hip-runtime-amd 6.3.*")
_MEND = "set INSTRUMENT_ROCM to a folder that holds ROCm 6"
_LINKER = f"ld.lld-{MAJOR_VERSION}"


def _find(what: str, places: tuple[str, ...], install: bool) -> Path:
    if named := os.environ.get("INSTRUMENT_ROCM"):
        root = Path(named).absolute()
    else:
        root = conda.obtain("rocm-6", _PACKAGES, _MEND, install=install, dependencies=False)
    for place in places:
        if found := sorted(root.glob(place)):
            return found[0]
    raise InstrumentError(f"{root} does not have {what}, {places[0]}", _MEND)


def device_libraries(*, install: bool = True) -> Path:
    """Returns the folder of their bitcode."""
    places = "amdgcn/bitcode/ocml.bc", "lib/amdgcn/bitcode/ocml.bc"
    return _find("ROCm's device libraries", places, install).parent


def hip_headers() -> Path:
    """Returns a folder with `hiprtc_runtime.h`: HIP's device API, as hipRTC gives it to kernels."""
    library = _find("hipRTC's header", ("lib/libhiprtc-builtins.so*",), install=True)
    header = cache.directory("hip", cache.digest(cache.identify_program(library)))
    header /= "hiprtc_runtime.h"
    if not header.exists():
        write_atomically(header, _embedded_header(library))
    return header.parent


def _embedded_header(library: Path) -> bytes:
    with reading(library):
        elf = Elf(read_bytes(library))
        symbols = {each.name: each for each in elf.symbols}
    text, size = symbols.get("__hipRTC_header"), symbols.get("__hipRTC_header_size")
    if not (text and text.section and size and size.section):
        raise InstrumentError(f"{library} does not hold hipRTC's header", _MEND)
    length = int.from_bytes(elf.data(size.section)[size.offset :][:4], "little")
    return elf.data(text.section)[text.offset :][:length].rstrip(b"\0")


def linker(*, install: bool = True) -> Path:
    """Returns LLVM's linker, since GNU's know nothing of AMD's GPUs."""
    if found := shutil.which(_LINKER):
        return Path(found)
    name = f"lld-{MAJOR_VERSION}"
    mend = f"install {name} (on Debian or Ubuntu: apt install {name})"
    return conda.obtain(name, [f"lld {MAJOR_VERSION}.*"], mend, install=install) / "bin" / "ld.lld"
