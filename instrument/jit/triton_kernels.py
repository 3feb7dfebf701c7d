"""Runs a program's Triton kernels under tools.

Triton compiles and caches each kernel as it always does. Only the launch is ours, so its cache
never holds an instrumented kernel.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from pathlib import Path
from typing import Any, Self

from instrument.frameworks.triton_cpu import CpuDriver
from instrument.jit import building, module
from instrument.jit.session import Session, SessionHandle
from instrument.jit.triton_launcher import Launcher
from instrument.platforms.cuda.gpu import choose_device
from instrument.reports.report import Report
from instrument.support.errors import InstrumentError
from instrument.toolchain.flags import Flags

_INDUCTOR = "torch._inductor.runtime.triton_heuristics"


class TritonKernels:
    """A context in which every `@triton.jit` kernel, of any thread, runs instrumented.

    The arguments are as for `instrument.compile`.
    """

    def __init__(
        self,
        tools: module.Tools | None = None,
        device: str | None = None,
        *,
        results: str | os.PathLike[str] | None = None,
    ) -> None:
        self._plugins, self._wanted_device = module.choose(tools, device)
        self._folder = Path(results) if results else None
        self._launchers: dict[str, Launcher | None] = {}
        self._lock = threading.RLock()
        self._session_handle: SessionHandle | None = None
        self._replaced: list[tuple[type, str, property]] = []
        self._has_ended = False

    # CUDA is not started until Triton would start it, since a program may yet choose its GPU.
    @functools.cached_property
    def _settings(self) -> building.Settings:
        return module.settle(self._plugins, self._wanted_device, Flags())

    @functools.cached_property
    def _is_on_cpu(self) -> bool:
        return choose_device(self._wanted_device) == "cpu"

    @functools.cached_property
    def _session(self) -> Session:
        session = Session(self._settings.engine, self._plugins, self._folder)
        self._session_handle = SessionHandle(session)
        return session

    def __enter__(self) -> Self:
        if self._replaced or self._has_ended:
            raise InstrumentError("a TritonKernels can be entered only once", "make another")
        try:
            from triton.compiler import CompiledKernel
            from triton.runtime import driver
        except ImportError as error:
            raise InstrumentError(
                f"Triton cannot be imported: {error}", "pip install 'gpu-instrument[triton]'"
            ) from None
        cpu_driver = CpuDriver()
        self._replace(
            type(driver), "active", lambda _, own: cpu_driver if self._is_on_cpu else own()
        )
        self._replace(
            CompiledKernel, "run", lambda kernel, own: functools.partial(self._run, kernel, own)
        )
        return self

    def _replace(self, owner: type, name: str, get: Any) -> None:
        old = vars(owner).get(name)
        if not isinstance(old, property) or not (own := old.fget):
            self._restore()
            raise InstrumentError("this version of Triton is not supported", "use 3.6 to 3.9")
        self._replaced.append((owner, name, old))
        setattr(owner, name, property(lambda it: get(it, functools.partial(own, it))))

    def _restore(self) -> None:
        while self._replaced:
            setattr(*self._replaced.pop())

    def __exit__(self, *exception: Any) -> None:
        self._restore()
        self._has_ended = True
        self._note_gaps()
        if self._session_handle:
            self._session_handle.end()

    def _note_gaps(self) -> None:
        if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
            self._session.mark_incomplete("with TRITON_INTERPRET, no tool sees Triton's kernels")
        if _INDUCTOR in sys.modules:
            self._session.mark_incomplete("torch.compile may launch kernels that no tool sees")

    def _run(self, kernel: Any, own: Any, x: int, y: int, z: int, stream: int, *rest: Any) -> None:
        _, _, metadata, on_enter, on_exit, *values = rest
        launcher = None if self._has_ended else self._launcher_for(kernel, own)
        if not launcher:
            own()(x, y, z, stream, *rest)
            return
        if on_enter:
            on_enter(metadata)
        launcher.launch((x, y, z), stream, values)
        if on_exit:
            on_exit(metadata)

    def _launcher_for(self, kernel: Any, own: Any) -> Launcher | None:
        with self._lock:
            if kernel.hash not in self._launchers:
                kernel._init_handles()  # it refuses too large a kernel, as autotuning expects
                try:
                    self._launchers[kernel.hash] = Launcher(kernel, self._settings, self._session)
                except InstrumentError as error:
                    reason = (
                        f"the Triton kernel {kernel.name} cannot be instrumented: {error.cause}"
                    )
                    self._session.mark_incomplete(reason)
                    if self._is_on_cpu:
                        raise InstrumentError(reason, error.mend) from None
                    self._launchers[kernel.hash] = None
            return self._launchers[kernel.hash]

    def results(self) -> Report:
        """Waits for the device, and returns the report of the launches so far."""
        if not self._has_ended:
            self._note_gaps()
        return self._session.results()
