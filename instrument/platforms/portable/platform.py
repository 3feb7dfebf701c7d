"""Defines what the platforms share whose host code we do not compile. See docs/targets.md."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from instrument import ir
from instrument.dialects import group_copies
from instrument.pipeline.job import Job, Translation
from instrument.pipeline.platform import Platform
from instrument.pipeline.recipe import Recipe
from instrument.plugin.tool import DEVICE_NAMES, Pass, sides_of
from instrument.support import process
from instrument.support.errors import InstrumentError
from instrument.toolchain import RUNTIME, native
from instrument.toolchain.clang import find_clang


class PortablePlatform(Platform):
    """A portable platform compiles hooks as HIP, for `__device__` and generic pointers."""

    def recipe(self, plugins: Sequence[Pass], results: Path | None = None) -> Recipe:
        """Refuses the tools that do not work here."""
        recipe = Recipe(list(plugins), self.name, results=results)
        for plugin in recipe.plugins:
            if "host" in sides_of(plugin):
                raise InstrumentError(
                    f"the tool {plugin.name} does not work on {DEVICE_NAMES[self.name]}: "
                    "it instruments host code, which is done only for CUDA",
                    "leave it out",
                )
        return recipe

    def hook_ir(
        self, job: Job, source: str, arch: str, options: Sequence[str], what: str
    ) -> Translation:
        language = ["-xhip", "--offload-device-only", "-nogpulib", "-nogpuinc"]
        headers = ["-ffreestanding", "-nostdlibinc", f"-isystem{RUNTIME / 'include'}"]
        with tempfile.TemporaryDirectory() as name:
            rule = Path(name, "out.d")  # for HIP, clang's driver ignores -MF
            internal = ["-disable-llvm-passes", "-dependency-file", str(rule), "-MT", "x"]
            command = [*find_clang().command, *language, *headers, "-O2", "-fdeclspec", *options]
            command += [w for each in (*internal, "-sys-header-deps") for w in ("-Xclang", each)]
            command += ["-S", "-emit-llvm", "-", "-o", "-"]
            try:
                finished = process.run_tool(command, f"compiling {what}", stdin=os.fsencode(source))
            except process.ToolFailed as error:
                limit = "hooks can use only C++ and <instrument/device.h>"
                raise InstrumentError(
                    error.cause, f"on {DEVICE_NAMES[self.name]}, {limit}"
                ) from None
            dependencies = native.read_dependencies(rule)
        module = ir.Module(finished.stdout)
        for variable in module.variables:
            if variable.name.startswith(("__hip_cuid", "llvm.compiler.used")):
                module.erase(variable)
        return Translation(str(module), dependencies, finished.stderr)

    def before_tools(self, module: ir.Module, job: Job, *, has_tools: bool) -> None:
        super().before_tools(module, job, has_tools=has_tools)
        if has_tools:
            group_copies.define(module)
