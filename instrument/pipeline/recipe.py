"""A recipe holds what is the same for all the sources of one build."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, field
from pathlib import Path

from instrument import ir
from instrument.pipeline.job import Job, Translation
from instrument.plugin import codegen
from instrument.plugin.state import Records, record_type
from instrument.plugin.tool import Pass, Placement, members, sides_of
from instrument.sites import Side
from instrument.support import cache
from instrument.support.errors import InstrumentError
from instrument.toolchain import RUNTIME


@dataclass
class Recipe:
    """A recipe says what is inserted: the plugins, as they work on one device, and hooks."""

    plugins: list[Pass]
    device: str
    hooks_ir: dict[str, str] = field(default_factory=dict)
    """This is the hooks file's device IR, for each architecture."""
    hooks_host_ir: str = ""
    hook_names: list[str] = field(default_factory=list)
    results: Path | None = None
    """The program puts its results here, unless INSTRUMENT_RESULTS says otherwise."""
    numbers_senders: bool = True
    """Each message says which tool sent it. The first release's runtime takes only sender 0."""
    python_lock: threading.Lock = field(default_factory=threading.Lock)
    """This is held while a plugin runs, so that plugins need not be thread-safe."""

    def __post_init__(self) -> None:
        self.plugins = [plugin.for_device(self.device) for plugin in self.plugins]
        types = [record_type(p.name, each) for p in self.plugins for each in members(p, Records)]
        if len(set(types)) < len(types):
            raise InstrumentError("two Records have names that hash alike", "rename one of them")

    def plugins_for(self, side: Side, placement: Placement | None = None) -> list[Pass]:
        return [
            plugin
            for plugin in self.plugins
            if side in sides_of(plugin) and placement in (None, plugin.placement)
        ]

    @property
    def results_path(self) -> bytes:
        return os.fsencode(self.results.absolute()) if self.results else b""

    def hook_libraries(self, job: Job, arch: str) -> list[Translation]:
        """Returns the tools' device code and then the device runtime, if any tool needs it."""
        if not self.plugins_for("device"):
            return []
        platform = job.platform
        sources = {
            f"the tool {plugin.name}": codegen.source(
                plugin, "device", index if self.numbers_senders else 0
            )
            for index, plugin in enumerate(self.plugins)  # as the site table lists them
        }
        sources["the device runtime"] = (
            f'#include "{RUNTIME / "device" / platform.device_runtime}"\n'
        )
        return [_library(text, job, arch, what) for what, text in sources.items() if text]


def _library(source: str, job: Job, arch: str, what: str) -> Translation:
    """Hook code is optimised on its own first, which is much cheaper than once for each site."""
    platform = job.platform
    options = ["-std=c++17", f"-DINSTRUMENT_CPU={int(platform.is_emulated)}"]
    options += platform.hook_options(job, arch)

    def make() -> cache.Product:
        translation = platform.hook_ir(job, source, arch, options, what)
        module = platform.transform(ir.Module(translation.text), arch, platform.optimisation(2))
        for function in module.definitions:
            if function.name.startswith("_Z"):  # it must not meet the program's, or another tool's
                function.linkage = "weak_odr" if function.is_kernel else "internal"
        text = platform.as_library(module)
        return cache.Product(text.encode(), translation.dependencies, translation.messages)

    product = cache.obtain(cache.digest(platform.identity(), source, arch, options), make)
    return Translation(product.data.decode(), product.dependencies, product.messages)
