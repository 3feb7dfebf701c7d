"""`instrument doctor` checks what is installed."""

from __future__ import annotations

import platform
import shlex
import shutil
import sys
from argparse import Namespace
from collections.abc import Callable
from importlib.metadata import version

from instrument.ir import llvm
from instrument.platforms.amd import sdk as rocm
from instrument.platforms.cuda.gpu import UnusableDriver, find_gpu
from instrument.platforms.cuda.sdk import find_cuda
from instrument.platforms.opencl.sdk import find_device
from instrument.platforms.sycl.sdk import find_dpcpp
from instrument.support import cache
from instrument.support.errors import InstrumentError
from instrument.toolchain import find_host_compiler, gcc_version
from instrument.toolchain.clang import find_clang
from instrument.toolchain.conda import WillBeFetched


def _system() -> str:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise InstrumentError(f"{sys.platform} on {platform.machine()}", "use Linux on x86-64")
    return f"Linux on x86-64, Python {platform.python_version()}"


def _llvm() -> str:
    return f"llvmlite {version('llvmlite')}, for a {llvm.host_machine().processor} host"


def _clang() -> str:
    clang = find_clang(install=False)
    return f"{clang.version} at {clang.path}"


def _cuda() -> str:
    cuda = find_cuda()
    return f"{cuda.version[0]}.{cuda.version[1]} at {cuda.root}"


def _dpcpp() -> str:
    dpcpp = find_dpcpp(install=False)
    return f"{dpcpp.version} at {dpcpp.path}"


def _host_compiler() -> str:
    path = find_host_compiler()
    return f"{gcc_version(path) or 'another compiler'} at {path}"


def _binutils() -> str:
    if missing := [name for name in ("ar", "ld", "objcopy") if not shutil.which(name)]:
        raise InstrumentError(f"{', '.join(missing)} not found", "install binutils")
    return "ar, ld and objcopy"


def _gpu() -> str:
    gpu = find_gpu()
    return f"{gpu.name} ({gpu.arch}), driver for CUDA {'.'.join(map(str, gpu.driver_version))}"


def _opencl() -> str:
    device = find_device(install=False)
    return f"{device} through {device.loader}"


def _rocm() -> str:
    return f"{rocm.device_libraries(install=False)}, and {rocm.linker(install=False)}"


_CHECKS: dict[str, Callable[[], object]] = {
    "system": _system,
    "LLVM": _llvm,
    "clang": _clang,
    "CUDA": _cuda,
    "g++": _host_compiler,
    "binutils": _binutils,
    "cache": cache.check_room,
    "GPU": _gpu,
    "OpenCL": _opencl,
    "ROCm": _rocm,
    "DPC++": _dpcpp,
}
_OPTIONAL = ("GPU", "OpenCL", "ROCm", "DPC++")


def doctor(arguments: Namespace) -> int:
    """Fails only if something that builds need is missing."""
    if arguments.opencl_flags:
        print(shlex.join(find_device().host_flags()))
        return 0
    status = 0
    for name, check in _CHECKS.items():
        try:
            print(f"ok       {name:9}{check()}")
        except InstrumentError as error:
            is_needed = name not in _OPTIONAL and not isinstance(error, WillBeFetched)
            status |= is_needed
            word = "MISSING" if is_needed else "absent"
            word = "UNUSABLE" if isinstance(error, UnusableDriver) else word
            print(f"{word:9}{name:9}{error}".replace("\n", "\n" + " " * 16))
    return status
