"""Implements `instrument.compile` for OpenCL C. Kernels are launched through PyOpenCL."""

from __future__ import annotations

import ctypes
import dataclasses
import difflib
import functools
import json
import os
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from instrument import ir
from instrument.jit import members, sources
from instrument.jit.arguments import ArgumentError
from instrument.jit.lookup import UnknownName
from instrument.jit.module import Module
from instrument.jit.opencl_arguments import Bound, Parameters
from instrument.jit.opencl_runtime import Launch, Runtime
from instrument.jit.session import KernelError
from instrument.pipeline.request import Request
from instrument.platforms.opencl import sdk as opencl
from instrument.platforms.opencl.build import Kernels
from instrument.platforms.opencl.worker import BUILD_OPTIONS
from instrument.platforms.portable import packaging
from instrument.plugin.tool import Pass
from instrument.reports.report import Report
from instrument.results.merging import read_live
from instrument.run.reporting import make_report
from instrument.support.errors import InstrumentError
from instrument.support.files import make_folder
from instrument.toolchain.flags import Flags

_VENDORS = "OCL_ICD_VENDORS"


def _pyopencl() -> Any:
    try:
        import pyopencl
    except ImportError:
        raise InstrumentError(
            "OpenCL C is launched through PyOpenCL, which is not installed",
            "pip install 'gpu-instrument[opencl]'",
        ) from None
    return pyopencl


@functools.cache
def _default_place(kind: str) -> tuple[Any, Any]:
    """Returns a context and a queue, on the device that `instrument build` would choose."""
    cl, wanted = _pyopencl(), opencl.find_device(only_cpu=kind == "cpu")
    if kind == "gpu" and wanted.kind != "gpu":
        raise InstrumentError("no OpenCL GPU takes SPIR-V", 'pass device="auto"')
    # PyOpenCL brings a loader of its own, which reads this once.
    vendors = Path(wanted.loader).parent.parent / "etc" / "OpenCL" / "vendors"
    is_redirected = vendors.is_absolute() and vendors.is_dir() and _VENDORS not in os.environ
    if is_redirected:
        os.environ[_VENDORS] = str(vendors)
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        devices = []
    finally:
        if is_redirected:
            del os.environ[_VENDORS]
    if device := next((each for each in devices if each.name == wanted.name), None):
        context = cl.Context([device])  # on Intel's runtime, a queue does not keep it alive
        return context, cl.CommandQueue(context)
    raise InstrumentError(
        f"PyOpenCL does not see {wanted}",
        f"compile before any other use of PyOpenCL, or set {_VENDORS}={vendors}",
    )


def _build(spirv: bytes, queue: Any) -> Any:
    cl, failures = _pyopencl(), []
    for options in BUILD_OPTIONS:
        with warnings.catch_warnings():  # the driver's remarks are on SPIR-V, and name no line
            warnings.simplefilter("ignore", cl.CompilerWarning)
            try:
                return cl.Program(queue.context, spirv).build(options, [queue.device])
            except cl.Error as error:
                failures.append(error)
    raise failures[0]


@dataclasses.dataclass
class _Loaded:
    """A module, as it is loaded in one context."""

    program: Any
    state: Any
    kernels: dict[str, Any] = dataclasses.field(default_factory=dict)


class OpenClModule(Module):
    """A module of OpenCL C. It is loaded into each context at its first launch there."""

    def __init__(
        self,
        source: sources.Source,
        plugins: Sequence[Pass],
        device: str,
        flags: Flags,
        results: Path | None = None,
        keep: Path | None = None,
    ) -> None:
        """Builds the source. `device`, which is `auto`, `gpu` or `cpu`, chooses `queue`."""
        self.queue = _default_place(device)[1]
        """The queue where kernels run, unless a launch or one of its arrays names another."""
        flags = source.with_include_path(flags)
        make_folder(keep)
        built = Kernels(Request([source.file], flags, plugins, keep=keep), [source.file])
        sys.stderr.write(built.outcome().messages)
        self._plugins, self._spirv = plugins, built.spirv
        self._takes_state = bool(built.recipe.plugins_for("device"))
        self._kernels = {kernel.name: kernel for kernel in built.module.kernels}
        self._loaded: dict[tuple[Any, Any], _Loaded] = {}
        self._lock = threading.RLock()
        if not (folder := results or os.environ.get("INSTRUMENT_RESULTS")):
            self._scratch = tempfile.TemporaryDirectory(prefix="instrument-")
            folder = self._scratch.name
        make_folder(Path(folder))
        table = source.with_short_name(json.loads(packaging.encoded_table(built.unit)))
        self._runtime = Runtime(built.recipe.plugins, table, Path(folder))
        self._end = weakref.finalize(self, self._runtime.close)

    @property
    def device(self) -> str:
        return "opencl"

    def __getitem__(self, name: str) -> OpenClKernel:
        self._check_open()
        if name not in self._kernels:
            close = difflib.get_close_matches(str(name), self._kernels, 1)
            mend = f"did you mean {close[0]}?" if close else f"choose from {', '.join(self)}"
            raise UnknownName(f"the module has no kernel {name!r}", mend)
        return OpenClKernel(self, self._kernels[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def synchronize(self) -> None:
        """Checks only that it is open, since each launch has waited for its kernel already."""
        self._check_open()

    def results(self) -> Report:
        with self._lock:
            if self._end.alive:
                self._runtime.flush()
            recording = read_live(self._runtime.file)
        return make_report(recording, self._plugins)

    def close(self) -> None:
        with self._lock:
            self._end()
            self._loaded = {}

    def __repr__(self) -> str:
        tools = ", ".join(each.name for each in self._plugins) or "no tools"
        return f"<Module on {self.queue.device.name} with {tools}: {', '.join(self)}>"

    def _check_open(self) -> None:
        if not self._end.alive:
            raise InstrumentError("the module is closed")

    def _load(self, queue: Any) -> _Loaded:
        cl, key = _pyopencl(), (queue.context, queue.device)
        if key not in self._loaded:
            program = _build(self._spirv, queue)
            state = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, self._runtime.state_size)
            self._loaded[key] = _Loaded(program, state)
        return self._loaded[key]

    def _launch(self, name: str, queue: Any, shape: Sequence[int], bound: Bound) -> None:
        cl, runtime = _pyopencl(), self._runtime
        sizes = (ctypes.c_uint64 * len(bound.sizes))(*bound.sizes)
        grid, block = tuple(shape[:3]), tuple(shape[3:])
        launch = Launch(name.encode(), grid, block, sizes, len(sizes))
        items = [groups * size for groups, size in zip(grid, block, strict=True)]
        axes = max([1, *(axis + 1 for axis in range(3) if items[axis] != 1)])
        with self._lock:
            self._check_open()
            loaded = self._load(queue)
            if name not in loaded.kernels:
                loaded.kernels[name] = cl.Kernel(loaded.program, name)
            kernel = loaded.kernels[name]
            values = [*bound.values, loaded.state] if self._takes_state else bound.values
            for index, value in enumerate(values):
                kernel.set_arg(index, value)
            cl.enqueue_copy(queue, loaded.state, prefix := runtime.fresh_prefix(launch))
            done = cl.enqueue_nd_range_kernel(
                queue, kernel, items[:axes], block[:axes], wait_for=bound.events
            )
            try:
                done.wait()
                cl.enqueue_copy(queue, prefix, loaded.state)
                state = np.empty(runtime.used(prefix), np.uint8)
                cl.enqueue_copy(queue, state, loaded.state)
            except BaseException:
                runtime.mark_incomplete(f"the results of a launch of {name} were lost")
                raise
            runtime.collect(launch, state)


class OpenClKernel(members.Kernel):
    def __init__(self, module: OpenClModule, kernel: ir.Function) -> None:
        self._module, self._name, self._parameters = module, kernel.name, Parameters(kernel)
        self._title = self._parameters.title

    def launch(
        self,
        grid: members.Extent,
        block: members.Extent,
        *values: Any,
        shared: int = 0,
        stream: Any = None,
        cooperative: bool = False,
    ) -> None:
        """Runs `grid` groups of `block` work-items, and waits for them. `stream` is a queue."""
        if shared or cooperative:
            raise ArgumentError(
                "shared= and cooperative= are for CUDA", "give each local argument its bytes"
            )
        cl = _pyopencl()
        shape = members._extent(grid, "grid") + members._extent(block, "block")
        queues = (each.queue for each in values if Parameters.is_device_array(each))
        queue = stream or next(filter(None, queues), self._module.queue)
        if not isinstance(queue, cl.CommandQueue):
            raise ArgumentError(f"stream must be a pyopencl.CommandQueue, not {queue!r}")
        try:
            bound = self._parameters.bind(values, queue)
            self._module._launch(self._name, queue, shape, bound)
            for host, buffer in bound.outputs:
                cl.enqueue_copy(queue, host, buffer)
        except cl.Error as error:
            raise KernelError(
                f"launching {self._title} with the grid {tuple(shape[:3])} and the "
                f"block {tuple(shape[3:])} failed: {error}"
            ) from None
