"""Defines what the platforms share whose host code we do not compile. See docs/targets.md."""

from __future__ import annotations

import os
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
from instrument.toolchain import RUNTIME
from instrument.toolchain.clang import find_clang
from instrument.toolchain.commands import Scratch, Word, produce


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
        command: list[Word] = [*find_clang().command, *language, *headers, "-O2", "-fdeclspec"]
        # For HIP, clang's driver ignores -MF.
        rule: list[Word] = ["-dependency-file", Scratch.RULE, "-MT", "x", "-sys-header-deps"]
        command += [word for each in ("-disable-llvm-passes", *rule) for word in ("-Xclang", each)]
        command += [*options, "-S", "-emit-llvm", "-", "-o", "-"]
        try:
            made = produce(command, f"compiling {what}", stdin=os.fsencode(source))
        except process.ToolFailed as error:
            limit = "hooks can use only C++ and <instrument/device.h>"
            raise InstrumentError(error.cause, f"on {DEVICE_NAMES[self.name]}, {limit}") from None
        module = ir.Module(made.data.decode())
        for variable in module.variables:
            if variable.name.startswith(("__hip_cuid", "llvm.compiler.used")):
                module.erase(variable)
        return Translation(str(module), made.dependencies, made.messages)

    def before_tools(self, module: ir.Module, job: Job, *, has_tools: bool) -> None:
        super().before_tools(module, job, has_tools=has_tools)
        if has_tools:
            group_copies.define(module)
