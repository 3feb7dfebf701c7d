"""Asks the driver which GPU there is."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

from instrument.support import console
from instrument.support.errors import InstrumentError

_OLDEST_DRIVER = 13000  # it runs what any CUDA 13 builds, since our PTX is no newer than it
_USE_CPU = "run without a GPU, with --device cpu"
_NO_GPU = ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")


@dataclass(frozen=True)
class Gpu:
    """This is the first GPU that the driver lists."""

    name: str
    arch: str
    driver_version: tuple[int, int]


class NoGpu(InstrumentError):
    """There is no GPU that we can use."""


class UnusableDriver(NoGpu):
    """NVIDIA's driver is installed, but is too old or does not work."""


def find_gpu() -> Gpu:
    version = _driver_version()
    major, minor = version // 1000, version % 1000 // 10
    if 0 < version < _OLDEST_DRIVER:
        raise UnusableDriver(
            f"NVIDIA's driver is too old: it supports CUDA {major}.{minor}, and 13.0 is needed",
            f"install driver 580 or later, or {_USE_CPU}",
        )
    from cuda.bindings import driver

    try:
        _checked(driver.cuInit(0))
    except RuntimeError as error:
        if not version:
            raise NoGpu(
                "no GPU: libcuda.so.1 is not NVIDIA's driver, but a stub", _USE_CPU
            ) from None
        raise UnusableDriver(f"NVIDIA's driver does not work: {error}", _USE_CPU) from None
    device = _checked(driver.cuDeviceGet(0))
    attribute = driver.CUdevice_attribute
    capability = (
        _checked(driver.cuDeviceGetAttribute(part, device))
        for part in (
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = _checked(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    return Gpu(name, "sm_{}{}".format(*capability), (major, minor))


@functools.cache
def present_gpu() -> Gpu | None:
    """Returns the GPU, if one is usable. A driver that hides one is named in a warning."""
    try:
        return find_gpu()
    except UnusableDriver as error:
        console.say(f"warning: {error}")
    except NoGpu:
        pass
    return None


def check_device_name(device: str) -> None:
    if device not in ("auto", "gpu", "cpu"):
        raise InstrumentError(f"there is no device {device!r}", "choose from auto, gpu, cpu")


def choose_device(device: str) -> str:
    return ("gpu" if present_gpu() else "cpu") if device == "auto" else device


def _driver_version() -> int:
    """Returns 0 if the library will not say. cuda-bindings cannot load one before CUDA 12."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        raise NoGpu("no GPU: NVIDIA's driver (libcuda.so.1) is not installed", _USE_CPU) from None
    return version.value


def _checked(answer: tuple[Any, ...]) -> Any:
    if not answer[0]:
        return answer[-1]
    if answer[0].name in _NO_GPU:
        raise NoGpu(f"no GPU: the driver answers {answer[0].name}", _USE_CPU)
    raise UnusableDriver(
        f"NVIDIA's driver does not work: it answers {answer[0].name}",
        f"see what nvidia-smi says, or {_USE_CPU}",
    )
