"""Takes our part in the link of a SYCL program: instruments it, and adds the runtime."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from instrument import ir
from instrument.ir import downgrade, llvm
from instrument.ir.values import unquote
from instrument.pipeline.device import compile_device
from instrument.pipeline.job import Job
from instrument.pipeline.table import Table
from instrument.pipeline.unit import Unit
from instrument.platforms import host_runtime
from instrument.platforms.portable import packaging
from instrument.platforms.sycl.platform import AS_WRITTEN, SyclPlatform
from instrument.platforms.sycl.sdk import Dpcpp
from instrument.plugin import loading
from instrument.plugin.tool import Pass
from instrument.sites import ACCESS_KINDS
from instrument.support import cache
from instrument.toolchain import RUNTIME, native
from instrument.toolchain.flags import Flags

_SOURCE = '"sycl-module-id"='
_OWNER_BYTES = 7  # so that it is positive as an i64


class SyclLink:
    """This is one program or shared library. The code of all its targets shares one site table."""

    # It is never unloaded, since SYCL's library calls it and the report is made from it at exit.
    LINKER_FLAGS = ("-lur_loader", "-lstdc++", "-lpthread", "-z", "nodelete")

    def __init__(
        self, dpcpp: Dpcpp, plugins: Sequence[Pass], output: Path, keep: Path | None
    ) -> None:
        self._dpcpp, self._plugins, self._output, self._keep = dpcpp, plugins, output, keep
        self._recipe = SyclPlatform().recipe(plugins)
        self._unit: Unit | None = None
        self._owner = 0

    def instrument(self, bitcode: Path) -> bytes:
        """Returns one target's device code, in the form that DPC++ takes back."""
        text = llvm.read(bitcode.read_bytes())
        module = ir.Module(text)
        if not module.kernels:
            return downgrade.for_llvm_21(module).encode()
        job = self._unit.job if self._unit else self._job(module)
        table = self._unit.table if self._unit else Table(job, self._plugins)
        _note_foreign_code(module, table)
        known = len(table.sites["device"])
        job = replace(job, archs=(module.triple.partition("-")[0],))
        self._unit = compile_device(job, self._recipe, lambda _: text, table)
        _note_unknown_spaces(table, known)
        return self._unit.lower()

    def _job(self, module: ir.Module) -> Job:
        is_unoptimised = any("optnone" in each.attributes for each in module.definitions)
        debug = module.is_debuggable and is_unoptimised
        headers = (f"-isystem{self._dpcpp.include_directory}",)
        flags = Flags(compiler=headers, debug=debug, level=0 if debug else 2)
        # Reports give absolute paths if the build did.
        source = Path(_source_of(module.kernels[0]) or self._output)
        tools = [loading.describe(plugin) for plugin in self._plugins]
        digest = cache.digest(self._output.absolute(), tools, str(module))
        self._owner = int(digest[: 2 * _OWNER_BYTES], 16)
        return Job(source, SyclPlatform(self._owner), flags, (), self._keep, self._output.name)

    @property
    def messages(self) -> str:
        assert self._unit
        return packaging.outcome(self._unit, self._recipe).messages

    def runtime(self) -> bytes | None:
        """Makes an object, if any kernel needs it. It shows no symbol: each library has its own."""
        if not self._unit:
            return None
        headers = [f"-idirafter{self._dpcpp.include_directory}"]
        owner = self._owner.to_bytes(8, "little")
        objects = [
            *packaging.runtime_objects(self._recipe.plugins),
            # It follows the tools, which must be constructed first.
            host_runtime.compile(RUNTIME / "sycl" / "launcher.cpp", headers).data,
            packaging.data_object(self._unit, self._recipe, {"owner": owner}),
        ]
        options = ["--force-group-allocation", "--gc-sections", "-u__instrument_table"]
        hidden = native.keep_global(native.merge([*options, *objects]), ["none"])
        return native.objcopy(hidden, ["--strip-unneeded"])  # such as CUDA's


def _note_foreign_code(module: ir.Module, table: Table) -> None:
    for function in module.definitions:
        source = _source_of(function)
        is_dpcpps_own = "/libdevice/" in source
        if source and not is_dpcpps_own and f'"{AS_WRITTEN}"' not in function.attributes:
            table.add_gap(
                f"{source} was not compiled by instrument-cc, "
                "so the optimiser may have removed its accesses",
            )


def _note_unknown_spaces(table: Table, first: int) -> None:
    content = table.content
    for site in content["device_sites"][first:]:
        if site["kind"] in ACCESS_KINDS and site["space"] == "generic":
            frames = [content["frames"][index] for index in site["stack"]]
            place = content["kernels"][site["kernel"]]
            if frames:
                place = "{}:{}".format(*frames[site["own"]])
            reason = "cannot tell which memory an access is to; it may be taken for global"
            table.add_gap(f"{place}: {reason}")


def _source_of(function: ir.Function) -> str:
    """Returns that of a kernel or a `SYCL_EXTERNAL` function, as the compiler was given it."""
    named = (word for word in function.attributes if word.startswith(_SOURCE))
    return os.fsdecode(unquote(next(named, '""').removeprefix(_SOURCE)))
