"""Our part in the link of a SYCL program: instrumenting its device code, and adding the runtime."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from instrument import ir
from instrument.ir import downgrade, llvm
from instrument.ir.values import unquote
from instrument.pipeline.job import Job
from instrument.platforms.cuda.build import unused_tools
from instrument.platforms.portable import build as portable
from instrument.platforms.sycl import debugging as sycl_debugging
from instrument.platforms.sycl.platform import AS_WRITTEN, SyclBackend
from instrument.platforms.sycl.sdk import Dpcpp
from instrument.plugin import loading
from instrument.plugin.tool import Pass
from instrument.sites import ACCESS_KINDS
from instrument.support import cache, process
from instrument.toolchain import RUNTIME, Toolchain, native
from instrument.toolchain.flags import Flags

_DEVICE = "sycl"
_SOURCE = '"sycl-module-id"='
_OWNER_BYTES = 7  # so that it is positive as an i64


class SyclLink:
    """One program or shared library. The code of all its targets shares one site table."""

    # It is never unloaded, since SYCL's library calls it and the report is made from it at exit.
    LINKER_FLAGS = ("-lur_loader", "-lstdc++", "-lpthread", "-z", "nodelete")

    def __init__(
        self, dpcpp: Dpcpp, plugins: Sequence[Pass], output: Path, keep: Path | None
    ) -> None:
        self._dpcpp, self._plugins, self._output, self._keep = dpcpp, plugins, output, keep
        self._build: portable.PortableBuild | None = None
        self._owner = 0

    @staticmethod
    def check_tools(plugins: Sequence[Pass]) -> None:
        portable.check_tools(plugins, _DEVICE)

    def instrument(self, bitcode: Path) -> str:
        """One target's device code, in the form that DPC++ takes back."""
        text = llvm.read(bitcode.read_bytes())
        module = ir.Module(text)
        if not module.kernels:
            return downgrade.for_llvm_21(module)
        build = self._build = self._build or self._begin(module)
        self._note_foreign_code(module, build)
        known = len(build.table.sites["device"])
        result = ir.Module(build.instrument(text, module.triple.partition("-")[0]))
        self._note_unknown_spaces(build, known)
        sycl_debugging.finish(result, build.job)
        return downgrade.for_llvm_21(result)

    def _begin(self, module: ir.Module) -> portable.PortableBuild:
        is_unoptimised = any("optnone" in each.attributes for each in module.definitions)
        debug = module.is_debuggable and is_unoptimised
        headers = (f"-isystem{self._dpcpp.include_directory}",)
        flags = Flags(compiler=headers, debug=debug, level=0 if debug else 2)
        # Reports give absolute paths if the build did.
        source = Path(_source_of(module.kernels[0]) or self._output)
        job = Job(source, Toolchain(), flags, (), self._keep, self._output.name)
        tools = [loading.describe(plugin) for plugin in self._plugins]
        digest = cache.digest(self._output.absolute(), tools, str(module))
        self._owner = int(digest[: 2 * _OWNER_BYTES], 16)
        return portable.PortableBuild(job, self._plugins, _DEVICE, SyclBackend(self._owner))

    def _note_foreign_code(self, module: ir.Module, build: portable.PortableBuild) -> None:
        for function in module.definitions:
            source = _source_of(function)
            is_dpcpps_own = "/libdevice/" in source
            if source and not is_dpcpps_own and f'"{AS_WRITTEN}"' not in function.attributes:
                build.table.add_gap(
                    f"{source} was not compiled by instrument-cc, "
                    "so the optimiser may have removed its accesses",
                )

    def _note_unknown_spaces(self, build: portable.PortableBuild, first: int) -> None:
        (table,) = build.tables
        for site in table["device_sites"][first:]:
            if site["kind"] in ACCESS_KINDS and site["space"] == "generic":
                frames = [table["frames"][index] for index in site["stack"]]
                place = table["kernels"][site["kernel"]]
                if frames:
                    place = "{}:{}".format(*frames[site["own"]])
                reason = "cannot tell which memory an access is to; it may be taken for global"
                build.table.add_gap(f"{place}: {reason}")

    @property
    def messages(self) -> str:
        assert self._build
        unused = unused_tools(self._plugins, self._build.tables)
        return "".join(dict.fromkeys([*self._build.job.messages, *unused]))

    def runtime(self) -> bytes | None:
        """An object that shows no symbol, so that each library has its own. None with no kernel."""
        if not (build := self._build):
            return None
        toolchain = build.job.toolchain
        launcher = native.compile_host(
            toolchain,
            RUNTIME / "sycl" / "launcher.cpp",
            [f"-idirafter{self._dpcpp.include_directory}"],
        )
        objects = [
            *portable.runtime_objects(toolchain, build.recipe.plugins),
            launcher.data,  # after the tools, which must be constructed first
            build.data_object({"owner": self._owner.to_bytes(8, "little")}),
        ]
        with tempfile.TemporaryDirectory() as name:
            files = [Path(name, f"{index}.o") for index in range(len(objects))]
            for file, data in zip(files, objects, strict=True):
                file.write_bytes(data)
            merged, what = Path(name, "merged.o"), "packaging the runtime"
            options = ["-r", "--force-group-allocation", "--gc-sections", "-u__instrument_table"]
            process.run_tool(["ld", *options, *files, "-o", merged], what)
            # objcopy cannot make a unique symbol local, unless it is weak first.
            symbols = process.run_tool(["nm", "-g", "-P", merged], what).stdout.splitlines()
            unique = [f"-W{row[0]}" for row in map(str.split, symbols) if row[1] == "u"]
            process.run_tool(["objcopy", *unique, merged], what)
            process.run_tool(["objcopy", "--keep-global-symbol=none", merged], what)
            process.run_tool(["objcopy", "--strip-unneeded", merged], what)  # such as CUDA's
            return merged.read_bytes()


def _source_of(function: ir.Function) -> str:
    """Of a kernel or a `SYCL_EXTERNAL` function, as it was named to the compiler."""
    named = (word for word in function.attributes if word.startswith(_SOURCE))
    return os.fsdecode(unquote(next(named, '""').removeprefix(_SOURCE)))
