"""Builds for targets other than CUDA, whose host code we do not compile. See docs/targets.md."""

from __future__ import annotations

import functools
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from instrument.pipeline.backend import Backend
from instrument.pipeline.device import DeviceBuild
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.table import Table
from instrument.plugin import codegen, loading
from instrument.plugin.tool import DEVICE_NAMES, Pass, sides_of
from instrument.support import cache, process
from instrument.support.errors import InstrumentError
from instrument.toolchain import RUNTIME, Toolchain, native

# The parts of CUDA's host runtime that keep findings and results. They are compiled just as for
# CUDA, and so only once; but some also have functions that call CUDA, for the linker to drop.
_SHARED_SOURCES = ("json", "job", "ring", "callers", "unseen")
_PARTLY_SHARED_SOURCES = ("journal", "modules", "events", "findings", "coverage")


def check_tools(plugins: Sequence[Pass], device: str) -> None:
    for plugin in plugins:
        if "host" in sides_of(plugin.for_device(device)):
            raise InstrumentError(
                f"the tool {plugin.name} does not work on {DEVICE_NAMES[device]}: "
                "it instruments host code, which is done only for CUDA",
                "leave it out",
            )


class PortableBuild:
    """One module of device code, with its site table."""

    def __init__(
        self,
        job: Job,
        plugins: Sequence[Pass],
        device: str,
        backend: Backend,
        results: Path | None = None,
    ) -> None:
        self.job = job
        self.recipe = Recipe(list(plugins), device, results=results, backend=backend)
        check_tools(plugins, device)
        # Reports load the tools that were asked for, and not those that stood in for them.
        self.table = Table(job, device, [loading.describe(plugin) for plugin in plugins])
        self.dependencies: list[Path] = []

    def instrument(self, text: str, arch: str) -> str:
        """A front end's IR, instrumented, linked and optimised."""
        stage = DeviceBuild(self.job, self.recipe, arch, self.table)
        try:
            stage.compile_hooks()
        except process.ToolFailed as error:
            name = DEVICE_NAMES[self.recipe.device]
            raise InstrumentError(
                error.cause, f"on {name}, hooks can use only C++ and <instrument/device.h>"
            ) from None
        self.dependencies += stage.dependencies
        return stage.run(text).text

    def encode_table(self) -> bytes:
        encoded = self.table.encode()
        self.job.keep("sites.json", encoded)
        return encoded

    def data_object(self, more: Mapping[str, bytes]) -> bytes:
        """Defines, for `table`, `results` and each of `more`, `__instrument_NAME` and its `_size`.

        A zero byte follows each. They are hidden, so every library has its own.
        """
        results = os.fsencode(self.recipe.results.absolute()) if self.recipe.results else b""
        files = {"table": self.encode_table(), "results": results, **more}
        lines = []
        for name, data in files.items():
            symbol = f"__instrument_{name}"
            lines += [f".globl {symbol}, {symbol}_size", f".hidden {symbol}, {symbol}_size"]
            lines += [".section .rodata", ".balign 8", f"{symbol}_size: .quad {len(data)}"]
            lines += ['.section .instrument,"a",@progbits'] * (name == "table")
            lines += [f"{symbol}:", *[f'.incbin "{name}"'] * bool(data), ".byte 0"]
        return native.assemble(self.job.toolchain, "\n".join(lines), files)

    @property
    def tables(self) -> list[dict[str, Any]]:
        return [json.loads(self.table.encode())]


def runtime_objects(
    toolchain: Toolchain, plugins: Sequence[Pass], more: Sequence[Path] = ()
) -> list[bytes]:
    """<instrument/launcher.h>, the tools' host code, and `more` C++ files.

    `plugins` are a `Recipe`'s. Link with `--gc-sections`, and no CUDA is needed.
    """
    compile, host = functools.partial(native.compile_host, toolchain), RUNTIME / "host"
    tasks: list[Callable[[], cache.Product]] = [
        functools.partial(compile, text, what=f"the tool {plugin.name}")
        for plugin in plugins
        if (text := codegen.source(plugin, "host"))
    ]
    whole = [RUNTIME / "portable" / "launcher.cpp", *more]
    whole += (host / f"{name}.cpp" for name in _SHARED_SOURCES)
    tasks += (functools.partial(compile, source) for source in whole)
    tasks += (
        functools.partial(compile, host / f"{name}.cpp", ["-ffunction-sections"])
        for name in _PARTLY_SHARED_SOURCES
    )
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda task: task().data, tasks))


def link_library(
    toolchain: Toolchain,
    objects: Sequence[bytes],
    exported: Sequence[str],
    flags: Sequence[str] = (),
) -> bytes:
    """A shared library that shows only the `exported` names, which may be shell-style patterns."""
    with tempfile.TemporaryDirectory() as name:
        files = [Path(name, f"{index}.o") for index in range(len(objects))]
        for file, data in zip(files, objects, strict=True):
            file.write_bytes(data)
        Path(name, "exports").write_text(f"{{ global: {'; '.join(exported)}; local: *; }};")
        # Never unloaded, since the report is made from it at exit.
        options = "-Wl,--gc-sections,--version-script=exports,-z,defs,-z,nodelete"
        command: list[str | Path] = [toolchain.host_compiler, "-shared", *files, options, *flags]
        try:
            process.run_tool([*command, "-pthread", "-ldl", "-oout"], "linking", cwd=Path(name))
        except process.ToolFailed as error:
            raise InstrumentError(
                error.cause, "a tool whose host code calls CUDA works only on CUDA programs"
            ) from None
        return Path(name, "out").read_bytes()
