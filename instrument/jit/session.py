"""Loads compiled units into this process's runtime, and launches their kernels."""

from __future__ import annotations

import _ctypes
import ctypes
import json
import multiprocessing.util
import os
import shutil
import struct
import tempfile
import uuid
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from instrument.jit import arrays, building
from instrument.jit.arguments import ArgumentError, Packed
from instrument.jit.engine import Engine, open_library
from instrument.jit.types import Signature
from instrument.platforms.cuda.gpu import present_gpu
from instrument.plugin.tool import Pass
from instrument.reports.report import Report
from instrument.results.merging import read_live
from instrument.run.reporting import make_report
from instrument.support import cache
from instrument.support.errors import InstrumentError
from instrument.support.files import make_folder

# `LaunchRequest` and `ArrayArgument`, of runtime/jit/launch.cpp.
_REQUEST = struct.Struct("6I2Q4I")
_PASSED = struct.Struct("3QI3Bx")
_DEFAULT_STREAMS = (0, 1)  # the second is the legacy stream's explicit handle


class KernelError(InstrumentError):
    """A launch was refused, or a kernel failed."""


@dataclass(eq=False)
class LoadedUnit:
    """One compiled unit that a session has loaded, with its kernels and variables."""

    session: Session
    handle: int
    built: building.Built
    copies: dict[str, list[tuple[LoadedUnit, str]]] = field(default_factory=dict)
    """The later units that have a copy of each of its constants."""

    def kernel(self, signature: Signature) -> int:
        return int(self.session.engine.kernel(self.handle, self.built.kernels.index(signature)))

    def read(self, symbol: str, size: int) -> bytes:
        return self._copy(symbol, bytes(size), False)

    def write(self, symbol: str, data: bytes) -> None:
        self._copy(symbol, data, True)
        for unit, name in self.copies.get(symbol, ()):
            unit.write(name, data)

    def _copy(self, symbol: str, data: bytes, is_write: bool) -> bytes:
        engine, buffer = self.session.engine, ctypes.create_string_buffer(data, len(data))
        with engine.lock:
            self.session.synchronize()
            if status := engine.copy(self.handle, symbol.encode(), buffer, len(data), is_write):
                raise KernelError(f"copying {symbol} failed: {engine.describe_error(status)}")
        return buffer.raw


Holders = Mapping[str, tuple[LoadedUnit, str]]
"""A map from a variable's symbol to the unit that holds it, and its symbol there."""


class Session:
    """Units that are loaded together, with their own tools and results file.

    It stays loaded until it is released, and so is each session that uses its variables.
    """

    def __init__(self, engine: Engine, plugins: Sequence[Pass], results: Path | None) -> None:
        self.engine, self._plugins = engine, plugins
        self._check_process()
        observers = [number for each in plugins for number in engine.observers_of(each)]
        folder = results or Path(os.environ.get("INSTRUMENT_RESULTS") or self._scratch_folder())
        make_folder(folder)
        listed = (ctypes.c_size_t * len(observers))(*observers)
        with engine.lock:
            self._handle = engine.open(os.fsencode(folder.absolute()), listed, len(observers))
            if not self._handle:
                raise InstrumentError(f"cannot write results in {folder}")
            self._journal = Path(os.fsdecode(engine.file(self._handle)))
        self._users = 1
        self._images: list[object] = []
        self._libraries: list[tuple[ctypes.CDLL, Path]] = []
        self._providers: list[LoadedUnit] = []

    def _scratch_folder(self) -> str:
        def remove(folder: str, pid: int) -> None:
            if os.getpid() == pid:
                shutil.rmtree(folder, ignore_errors=True)

        folder = tempfile.mkdtemp(prefix="instrument-")
        weakref.finalize(self, remove, folder, os.getpid())
        return folder

    def load(self, built: building.Built, holders: Holders) -> LoadedUnit:
        engine = self.engine
        interface = {
            "kernels": [
                {"symbol": each.symbol, "parameters": [(p.offset, p.name) for p in each.parameters]}
                for each in built.kernels
            ],
            "variables": [
                {"symbol": each.symbol, "size": each.type.size, "is_constant": each.is_constant}
                for each in built.variables
            ],
        }
        with engine.lock:
            self._check_open()
            code = built.table, json.dumps(interface).encode(), self._place(built.image)
            loaded = ctypes.c_void_p()
            if status := engine.load(
                self._handle, *code, engine.device == "gpu", ctypes.byref(loaded)
            ):
                raise KernelError(f"cannot load the compiled code: {engine.describe_error(status)}")
            unit = LoadedUnit(self, loaded.value or 0, built)
            for holder, symbol in (holders[name] for name in built.imports):
                engine.add_import(unit.handle, self._use(holder).handle, symbol.encode())
            for copied in (each for each in built.variables if each.symbol in holders):
                holder, symbol = holders[copied.symbol]
                unit.write(copied.symbol, holder.read(symbol, copied.type.size))
                self._use(holder).copies.setdefault(symbol, []).append((unit, copied.symbol))
        return unit

    def _use(self, unit: LoadedUnit) -> LoadedUnit:
        if unit not in self._providers:
            self._providers.append(unit)
            unit.session._users += unit.session is not self
        return unit

    def _place(self, image: bytes) -> int:
        if self.engine.device == "gpu":
            self._images.append(buffer := ctypes.create_string_buffer(image, len(image)))
            return ctypes.addressof(buffer)
        # A file of its own, since the loader would give two modules the same variables.
        file = cache.directory("products") / f"{uuid.uuid4().hex}.so"
        file.write_bytes(image)
        self._libraries.append((library := open_library(file), file))
        return ctypes.c_void_p.in_dll(library, building.IMAGE).value or 0

    def launch(
        self,
        kernel: int,
        title: str,
        shape: Sequence[int],
        packed: Packed,
        *,
        shared: int = 0,
        cooperative: bool = False,
        wait: bool = False,
    ) -> None:
        """Launches a kernel. `shape` is the grid and then the block, each in three dimensions."""
        engine, stream, parts = self.engine, packed.stream, []
        is_cpu, streams = engine.device == "cpu", set()
        for view, position, is_written in packed.arrays:
            if view.stream is not None:
                streams.add(view.stream)
            if is_cpu and view.place == "gpu" and present_gpu():
                raise ArgumentError(f"{title} runs on the CPU device, and got an array on the GPU")
            is_copied = view.place == "host" or (view.place == "cpu" and not is_cpu)
            parts.append(
                _PASSED.pack(
                    view.address, view.size, view.layout, position, is_copied, is_written, view.lead
                )
            )
        with engine.lock:
            self._check_open()
            for other in () if is_cpu else map(arrays.resolve_stream, streams):
                stream = other if stream is None else stream
                if other != stream and not {other, stream} <= {*_DEFAULT_STREAMS}:
                    engine.wait_for_stream(other)
            stream = 0 if is_cpu else stream or 0
            counts = cooperative, wait, len(parts), len(packed.data)
            request = b"".join(
                [_REQUEST.pack(*shape, shared, stream, *counts), *parts, packed.data]
            )
            if (status := engine.launch(kernel, request)) < 0:
                raise self._failure(title, -status)
        if status:
            grid, block = tuple(shape[:3]), tuple(shape[3:])
            raise KernelError(
                f"cannot launch {title} with the grid {grid}, the block {block} and {shared} bytes "
                f"of dynamic shared memory: {engine.describe_error(status)}"
            )

    def synchronize(self) -> None:
        with self.engine.lock:
            self._check_open()
            if status := self.engine.synchronize(self._handle):
                raise self._failure("a kernel", status)

    def _failure(self, what: str, status: int) -> KernelError:
        cause = f"{what} failed: {self.engine.describe_error(status)}"
        if self.engine.device == "gpu":
            return KernelError(
                f"{cause}; CUDA lets this process run no more kernels",
                'start it again, and compile with tools=["memcheck"] to find the line',
            )
        detail = self.engine.failure(self._handle).decode(errors="replace")
        return KernelError(f"{cause}\n{detail}".strip())

    def mark_incomplete(self, reason: str) -> None:
        with self.engine.lock:
            if self._handle and os.getpid() == self.engine.pid:
                self.engine.mark_incomplete(self._handle, reason.encode(errors="replace"))

    def results(self) -> Report:
        with self.engine.lock:
            self._check_process()
            if self._handle:
                self.engine.flush(self._handle)
            return make_report(read_live(self._journal), self._plugins)

    def release(self) -> None:
        if os.getpid() != self.engine.pid:
            return
        with self.engine.lock:
            self._users -= 1
            if self._users:
                return
            self.engine.close(self._handle)
            self._handle = None
            for library, file in self._libraries:
                _ctypes.dlclose(library._handle)
                file.unlink(missing_ok=True)
            for unit in self._providers:
                for copies in unit.copies.values():
                    copies[:] = [each for each in copies if each[0].session is not self]
                if unit.session is not self:
                    unit.session.release()
            self._images, self._libraries, self._providers = [], [], []

    def _check_open(self) -> None:
        self._check_process()
        if not self._handle:
            raise InstrumentError("the module is closed")

    def _check_process(self) -> None:
        if os.getpid() != self.engine.pid:
            raise InstrumentError(
                "kernels cannot run in a process that was forked after one was compiled",
                'use the start method "spawn"',
            )


class SessionHandle:
    """A handle that keeps a session loaded until it is ended, or nothing refers to it."""

    def __init__(self, session: Session) -> None:
        self.end = weakref.finalize(self, session.release)
        if multiprocessing.parent_process():  # a forked worker ends without running `atexit`
            multiprocessing.util.Finalize(self, self.end, exitpriority=0)

    def check(self) -> None:
        if not self.end.alive:
            raise InstrumentError("the module is closed")
