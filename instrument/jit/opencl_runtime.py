"""Loads <instrument/launcher.h> and the tools' host code into this process, for one module."""

from __future__ import annotations

import ctypes
import os
import uuid
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instrument.jit.engine import open_library
from instrument.platforms.portable import packaging
from instrument.plugin.tool import Pass
from instrument.support import cache
from instrument.support.errors import InstrumentError


class Launch(ctypes.Structure):
    """This describes a launch, as <instrument/launcher.h> lays it out."""

    _fields_ = (
        ("kernel", c_char_p),
        ("groups", c_uint * 3),
        ("group_size", c_uint * 3),
        ("argument_bytes", POINTER(c_uint64)),
        ("argument_count", c_uint),
    )


class Runtime:
    """The runtime sets up one module's state buffer, and writes its results."""

    def __init__(self, plugins: Sequence[Pass], table: bytes, folder: Path) -> None:
        objects = packaging.runtime_objects(plugins)
        library = cache.obtain(
            cache.digest("launcher", cache.own_digest(), *objects),
            lambda: cache.Product(packaging.link_library(objects, ["instrument_*"])),
        )
        # A file of its own, since the loader would give two modules the same variables.
        file = cache.directory("products") / f"{uuid.uuid4().hex}.so"
        file.write_bytes(library.data)
        try:
            self._library = open_library(file)
        finally:
            file.unlink()
        opening = self._function("open_guest", c_void_p, c_char_p, c_size_t, c_char_p)
        self._module = opening(table, len(table), os.fsencode(folder.absolute()))
        if not self._module:
            raise InstrumentError(f"cannot write results in {folder}")
        self._pid = os.getpid()
        self.file = Path(os.fsdecode(self._call("guest_file", c_char_p)))
        self.state_size: int = self._call("state_size", c_size_t)

    def fresh_prefix(self, launch: Launch) -> NDArray[np.uint8]:
        prefix = np.empty(self._call("state_prefix", c_size_t), np.uint8)
        self._call("reset_state", None, ctypes.addressof(launch), prefix.ctypes.data)
        return prefix

    def used(self, prefix: NDArray[np.uint8]) -> int:
        return int(self._call("state_used", c_size_t, prefix.ctypes.data))

    def collect(self, launch: Launch, state: NDArray[np.uint8]) -> None:
        self._call("collect", None, ctypes.addressof(launch), state.ctypes.data)

    def mark_incomplete(self, reason: str) -> None:
        self._function("mark_incomplete", None, c_char_p)(reason.encode())

    def flush(self) -> None:
        self._function("flush", None)()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._call("close_guest", None)

    def _call(self, name: str, result: Any, *addresses: int) -> Any:
        parameters = [c_void_p] * (1 + len(addresses))
        return self._function(name, result, *parameters)(self._module, *addresses)

    def _function(self, name: str, result: Any, *parameters: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *parameters)((f"instrument_{name}", self._library))
