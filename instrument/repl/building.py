"""Builds what a session loads: its driver, its tools, and a shared library for each step."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from instrument.pipeline.device import DeviceBuild
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.table import Table
from instrument.platforms import target_for
from instrument.platforms.cuda import components, host, registration, units
from instrument.platforms.cuda import frontend as cuda
from instrument.plugin import loading
from instrument.repl import device_side
from instrument.repl.host_side import ENTRY
from instrument.repl.storage import EXPORT_PREFIX
from instrument.support import cache, process
from instrument.support.files import write_atomically
from instrument.toolchain import RUNTIME, Toolchain, native

_WRAPPED_BY_DRIVER = (
    *("exit", "abort", "__assert_fail", "__instrument_register_kernel"),
    *("cudaFuncSetAttribute", "cudaStreamBeginCapture", "cudaStreamEndCapture"),
)
# All else is hidden, so that no step calls an earlier definition of its own functions.
_EXPORTS = f"{{ global: {ENTRY}; {EXPORT_PREFIX}*; local: *; }};"


def build_driver(toolchain: Toolchain, device: str, output: Path) -> None:
    """It holds the runtime and exports it, so steps carry no copy and link quickly."""
    own = native.runtime_library(toolchain, "repl").read_bytes()
    inputs = {"driver.a": own, "runtime.o": components.runtime(toolchain, device)}
    words = ["-rdynamic", "runtime.o", "-Wl,--whole-archive", "driver.a", "-Wl,--no-whole-archive"]
    key = cache.digest("driver", toolchain.identity, *inputs.values())
    made = cache.obtain(key, lambda: cache.Product(_link(toolchain, inputs, words)))
    write_atomically(output, made.data, executable=True)


def build_tools(job: Job, recipe: Recipe) -> bytes:
    """A library with the tools' host code, and with any kernels that they add to a module."""
    job = dataclasses.replace(job, source=RUNTIME / "repl" / "empty.cu", messages=[])
    unit, *tools = units.together(
        lambda: units.compile_source(job, recipe),
        *(functools.partial(components.tool, job.toolchain, each) for each in recipe.plugins),
    )
    assert unit
    objects = [unit.data.partition(b"\n")[2], *(each.data for each in tools if each)]
    inputs = {f"{index}.o": data for index, data in enumerate(objects)}
    return _link(job.toolchain, inputs, ["-shared", *inputs])


def build_step(
    job: Job, recipe: Recipe, host_ir: str, device_ir: str, addresses: Mapping[str, int]
) -> bytes:
    """`device_ir` is empty for a step with no device code."""
    table = Table(job, recipe.device, [loading.describe(each) for each in recipe.plugins])

    def host_object() -> bytes:
        return cuda.host_object(job, host.instrument_host(host_ir, job, recipe, table, None))

    def device_object() -> bytes:
        stage = DeviceBuild(job, recipe, job.archs[0], table)
        stage.compile_hooks()
        code = stage.run(device_ir)
        code = dataclasses.replace(code, text=device_side.place_variables(code.text, addresses))
        return target_for(recipe.device).package([code], registration.DEVICE_CODE, job).object

    objects = units.together(host_object, *[device_object] * bool(device_ir))
    encoded = table.encode()
    assembly = registration.unit_assembly(len(encoded), b"", is_hooks_file=False)
    objects.append(native.assemble(job.toolchain, assembly, {"table": encoded}))
    inputs = {f"{index}.o": data for index, data in enumerate(objects)}
    words = ["-shared", *inputs, "-Wl,--version-script=exports", *_libraries(job, recipe.device)]
    words += [f"-Wl,--wrap={name}" for name in _WRAPPED_BY_DRIVER]
    return _link(job.toolchain, {**inputs, "exports": _EXPORTS.encode()}, words)


def _libraries(job: Job, device: str) -> list[str]:
    in_driver = ("-lcudart", "-lcudart_static", *["-lcuda"] * (device == "cpu"))
    folders = job.toolchain.cuda.library_directories
    given = [each for each in job.flags.linker if each not in in_driver]
    return given + [f"-L{folder}{end}" for folder in folders for end in ("", "/stubs")]


def _link(toolchain: Toolchain, inputs: Mapping[str, bytes], words: Sequence[str]) -> bytes:
    """Each word that names an input, or ends in `=` and its name, is given that input's path."""
    with tempfile.TemporaryDirectory() as name:
        for file, data in inputs.items():
            Path(name, file).write_bytes(data)
        parts = (word.rpartition("=") for word in words)
        command = [a + b + (str(Path(name, c)) if c in inputs else c) for a, b, c in parts]
        command += ["-pthread", "-ldl", "-lrt", "-o", str(Path(name, "out"))]
        process.run_tool([toolchain.host_compiler, *command], "linking")
        return Path(name, "out").read_bytes()
