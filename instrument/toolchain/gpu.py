"""Asks the driver which GPU there is."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass

from instrument import console
from instrument.errors import InstrumentError

_OLDEST_DRIVER = 13000  # it runs what any CUDA 13 builds, since our PTX is no newer than it
_USE_CPU = "run without a GPU, with --device cpu"
# From cuda.h.
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    driver_version: tuple[int, int]


class NoGpu(InstrumentError):
    """There is no GPU that we can use."""


class UnusableDriver(NoGpu):
    """NVIDIA's driver is installed, but is too old or does not work."""


def find_gpu() -> Gpu:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoGpu("no GPU: NVIDIA's driver (libcuda.so.1) is not installed", _USE_CPU) from None
    version = _number(driver, "cuDriverGetVersion")
    major, minor = version // 1000, version % 1000 // 10
    if version < _OLDEST_DRIVER:
        raise UnusableDriver(
            f"NVIDIA's driver is too old: it supports CUDA {major}.{minor}, and 13.0 is needed",
            f"install driver 580 or later, or {_USE_CPU}",
        )
    _call(driver, "cuInit", 0)
    device = _number(driver, "cuDeviceGet", 0)
    capability = (
        _number(driver, "cuDeviceGetAttribute", part, device)
        for part in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
    )
    name = ctypes.create_string_buffer(256)
    _call(driver, "cuDeviceGetName", name, len(name), device)
    return Gpu(name.value.decode(), "sm_{}{}".format(*capability), (major, minor))


@functools.cache
def present_gpu() -> Gpu | None:
    """The GPU, if one is usable. A driver that is in the way is named, since it hides one."""
    try:
        return find_gpu()
    except UnusableDriver as error:
        console.say(f"warning: {error}")
    except NoGpu:
        pass
    return None


def _number(driver: ctypes.CDLL, function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    _call(driver, function, ctypes.byref(answer), *arguments)
    return answer.value


def _call(driver: ctypes.CDLL, function: str, *arguments: object) -> None:
    if not hasattr(driver, function):
        raise UnusableDriver(f"NVIDIA's driver (libcuda.so.1) lacks {function}", _USE_CPU)
    if status := getattr(driver, function)(*arguments):
        name = ctypes.c_char_p()
        if hasattr(driver, "cuGetErrorName"):
            driver.cuGetErrorName(status, ctypes.byref(name))
        answer = name.value.decode() if name.value else f"error {status}"
        if status in (_STUB_LIBRARY, _NO_DEVICE):
            raise NoGpu(f"no GPU: the driver answers {answer}", _USE_CPU)
        raise UnusableDriver(
            f"NVIDIA's driver does not work: {function} answers {answer}",
            f"see what nvidia-smi says, or {_USE_CPU}",
        )
