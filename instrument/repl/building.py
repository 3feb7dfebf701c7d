"""Builds what a session loads: its driver, its tools, and a shared library for each step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

from instrument.pipeline.device import compile_device
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.table import Table
from instrument.platforms import host_runtime
from instrument.platforms.cuda import components, host, registration, units
from instrument.platforms.cuda.platform import cuda_platform
from instrument.plugin.tool import Pass
from instrument.repl import device_side
from instrument.repl.host_side import ENTRY
from instrument.repl.storage import EXPORT_PREFIX
from instrument.support import cache, process
from instrument.support.files import write_atomically
from instrument.toolchain import RUNTIME, native
from instrument.toolchain.commands import Word

_WRAPPED_BY_DRIVER = (
    *("exit", "abort", "__assert_fail", "__instrument_register_kernel"),
    *("cudaFuncSetAttribute", "cudaStreamBeginCapture", "cudaStreamEndCapture"),
)
# All else is hidden, so that no step calls an earlier definition of its own functions.
_EXPORTS = (ENTRY, f"{EXPORT_PREFIX}*")


def build_driver(device: str, output: Path) -> None:
    """The driver holds the runtime and exports it, so steps carry no copy and link quickly."""
    platform = cuda_platform(device)
    runtime, own = components.runtime(platform), host_runtime.library("repl").read_bytes()
    inputs: list[Word] = ["-rdynamic", runtime]
    inputs += ["-Wl,--whole-archive", own, "-Wl,--no-whole-archive"]
    key = cache.digest("driver", platform.identity(), runtime, own)
    write_atomically(output, cache.obtain(key, lambda: native.link(inputs)).data, executable=True)


def build_tools(job: Job, recipe: Recipe) -> bytes:
    """Makes a library with the tools' host code, and with any kernels that they add to a module."""
    job = dataclasses.replace(
        job, source=RUNTIME / "repl" / "empty.cu", messages=[], dependencies=[]
    )

    def host_code(plugin: Pass) -> bytes:
        made = components.tool(plugin)
        return made.data if made else b""

    objects = process.together(
        lambda: units.compile_source(job, recipe).data,
        *(functools.partial(host_code, each) for each in recipe.plugins),
    )
    return native.link(["-shared", *filter(None, objects)]).data


def build_step(
    job: Job, recipe: Recipe, host_ir: str, device_ir: str, addresses: Mapping[str, int]
) -> bytes:
    """Makes a step's library. `device_ir` is empty for a step with no device code."""
    platform, table = cuda_platform(recipe.device), Table(job, recipe.plugins)

    def device_object() -> bytes:
        unit = compile_device(job, recipe, lambda _: device_ir, table)
        (code,) = unit.code
        code = dataclasses.replace(code, text=device_side.place_variables(code.text, addresses))
        return platform.package(dataclasses.replace(unit, code=[code]))[0]

    sides = [lambda: host.compile_host(host_ir, job, recipe, table)]
    inputs: list[Word] = ["-shared"]
    inputs += process.together(*sides, *([device_object] if device_ir else []))
    inputs += [registration.unit_object(table.encode()), *platform.libraries(job.flags.linker)]
    inputs += [f"-Wl,--wrap={name}" for name in _WRAPPED_BY_DRIVER]
    return native.link(inputs, exports=_EXPORTS).data
