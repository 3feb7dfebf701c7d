"""Finds CUDA: a toolkit that the user names, NVIDIA's wheels, or an installed toolkit."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from instrument.support import cache
from instrument.support.errors import InstrumentError

_OLDEST = (13, 0)
_NEEDED = {
    "bin/ptxas": "nvcc",
    "bin/fatbinary": "nvcc",
    "include/cuda_runtime.h": "cudart",
    "include/crt/host_config.h": "crt",
    "include/curand_mtgp32_kernel.h": "curand",  # clang's CUDA wrapper includes it
    "nvvm/libdevice/libdevice.10.bc": "nvvm",
}
_MEND = (
    "pip install 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm,curand]==13.*', "
    "or set INSTRUMENT_CUDA to a CUDA 13 toolkit"
)


@dataclass(frozen=True)
class Cuda:
    """This is a CUDA toolkit, or NVIDIA's wheels of one."""

    root: Path
    version: tuple[int, int]
    supplement: Cuda | None = None
    """An installed toolkit gives the headers and libraries that this one lacks, such as cuBLAS."""

    def program(self, name: str) -> Path:
        return self.root / "bin" / name

    @property
    def include_directories(self) -> list[Path]:
        own = [self.root / "include", self.root / "include" / "cccl"]
        return own + (self.supplement.include_directories[:1] if self.supplement else [])

    @property
    def library_directory(self) -> Path:
        return self.root / "lib64" if (self.root / "lib64").is_dir() else self.root / "lib"

    @property
    def library_directories(self) -> list[Path]:
        return [each.library_directory for each in (self, self.supplement) if each]

    @property
    def libdevice(self) -> Path:
        return self.root / "nvvm" / "libdevice" / "libdevice.10.bc"


@cache.per_environment
def find_cuda() -> Cuda:
    if named := os.environ.get("INSTRUMENT_CUDA"):
        return _examine(Path(named))
    reasons = []
    for root in _candidates():
        try:
            return _supplemented(_examine(root))
        except InstrumentError as error:
            reasons.append(f"\n  {error.cause}")
    raise InstrumentError("no usable CUDA was found" + "".join(dict.fromkeys(reasons)), _MEND)


def _candidates() -> Iterator[Path]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(variable):
            yield Path(os.environ[variable])
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        yield Path(folder, "cu13")
    yield from _installed()


def _installed() -> Iterator[Path]:
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parents[1]
    if Path("/usr/local/cuda").is_dir():
        yield Path("/usr/local/cuda")


def _examine(root: Path) -> Cuda:
    root = root.resolve()
    if not root.is_dir():
        raise InstrumentError(f"there is no CUDA folder {root}", _MEND)
    for file, package in _NEEDED.items():
        if not (root / file).exists():
            raise InstrumentError(f"the CUDA in {root} lacks {file} (part of {package})", _MEND)
    major, minor = _version(root)
    if (major, minor) < _OLDEST:
        raise InstrumentError(f"the CUDA in {root} is {major}.{minor}, older than 13.0", _MEND)
    return Cuda(root, (major, minor))


def _supplemented(cuda: Cuda) -> Cuda:
    for root in map(Path.resolve, _installed()):
        # A toolkit that is spread over /usr would bring all the system's headers with it.
        if root != cuda.root and (root / "nvvm").is_dir() and _version(root)[0] == cuda.version[0]:
            return Cuda(cuda.root, cuda.version, Cuda(root, _version(root)))
    return cuda


def _version(root: Path) -> tuple[int, int]:
    header = root / "include" / "cuda_runtime_api.h"
    text = header.read_text(errors="replace") if header.is_file() else ""
    found = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", text)
    major, rest = divmod(int(found[1]) if found else 0, 1000)
    return major, rest // 10
