"""Talks to an OpenCL driver. It runs as a child process, because a driver's compiler may abort.

Usage: LOADER, to list the devices as JSON; or LOADER INDEX OUTPUT, to compile SPIR-V from stdin.
"""

from __future__ import annotations

import ctypes
import json
import sys
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

_PLATFORM_VERSION, _PLATFORM_NAME = 0x0901, 0x0902
_TYPE, _NAME, _DRIVER_VERSION, _IL_VERSION = 0x1000, 0x102B, 0x102D, 0x105B
_BINARY_SIZES, _BINARIES, _BUILD_LOG = 0x1165, 0x1166, 0x1183
_CPU, _GPU, _ALL_TYPES = 2, 4, 0xFFFFFFFF
BUILD_OPTIONS = ("", "-cl-std=CL3.0")
"""These are tried in turn: Intel's runtime has OpenCL C 2.0's builtins only if it is asked."""


def _ask(function: Any, *question: object) -> bytes:
    size = c_size_t()
    if function(*question, c_size_t(0), None, byref(size)):
        return b""
    answer = ctypes.create_string_buffer(size.value)
    function(*question, size, answer, None)
    return answer.raw


def _text(function: Any, *question: object) -> str:
    return _ask(function, *question).partition(b"\0")[0].decode(errors="surrogateescape")


def _handles(function: Any, *question: object) -> list[c_void_p]:
    count = c_uint32()
    if function(*question, 0, None, byref(count)):
        return []
    found = (c_void_p * count.value)()
    function(*question, count, found, None)
    return [c_void_p(each) for each in found]


def _devices(api: Any) -> list[tuple[c_void_p, c_void_p]]:
    return [
        (platform, device)
        for platform in _handles(api.clGetPlatformIDs)
        for device in _handles(api.clGetDeviceIDs, platform, c_uint64(_ALL_TYPES))
    ]


def _describe(api: Any, platform: c_void_p, device: c_void_p) -> dict[str, object]:
    type = int.from_bytes(_ask(api.clGetDeviceInfo, device, _TYPE), sys.byteorder)
    return {
        "platform": _text(api.clGetPlatformInfo, platform, _PLATFORM_NAME),
        "platform_version": _text(api.clGetPlatformInfo, platform, _PLATFORM_VERSION),
        "name": _text(api.clGetDeviceInfo, device, _NAME),
        "driver_version": _text(api.clGetDeviceInfo, device, _DRIVER_VERSION),
        "kind": "gpu" if type & _GPU else "cpu" if type & _CPU else "other",
        "takes_spirv": "SPIR-V" in _text(api.clGetDeviceInfo, device, _IL_VERSION),
    }


def _compile(api: Any, device: c_void_p, code: bytes) -> bytes:
    status = c_int32()

    def make(function: Any, *arguments: object) -> c_void_p:
        function.restype = c_void_p
        made = c_void_p(function(*arguments, byref(status)))
        if status.value:
            sys.exit(f"{function.__name__} gave OpenCL error {status.value}")
        return made

    context = make(api.clCreateContext, None, 1, byref(device), None, None)
    program = make(api.clCreateProgramWithIL, context, c_char_p(code), c_size_t(len(code)))
    for options in BUILD_OPTIONS:
        if not (
            error := api.clBuildProgram(program, 1, byref(device), options.encode(), None, None)
        ):
            break
    else:
        log = _text(api.clGetProgramBuildInfo, program, device, _BUILD_LOG)
        sys.exit(f"clBuildProgram gave OpenCL error {error}\n{log}")
    size = int.from_bytes(_ask(api.clGetProgramInfo, program, _BINARY_SIZES), sys.byteorder)
    binary = ctypes.create_string_buffer(size)
    places = (c_void_p * 1)(ctypes.addressof(binary))
    if not size or api.clGetProgramInfo(program, _BINARIES, c_size_t(8), places, None):
        sys.exit("the driver gave no binary")
    return binary.raw


def main(loader: str, index: str = "", output: str = "") -> None:
    try:
        api = ctypes.CDLL(loader)
        devices = _devices(api)
    except (OSError, AttributeError) as error:
        sys.exit(str(error))
    if index:
        Path(output).write_bytes(_compile(api, devices[int(index)][1], sys.stdin.buffer.read()))
    else:  # on a line of its own, since a driver may print too
        print("\n" + json.dumps([_describe(api, *each) for each in devices]))


if __name__ == "__main__":
    main(*sys.argv[1:])
