"""Everything that is the same for all the sources of one build."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from pathlib import Path

from instrument import ir
from instrument.pipeline import linking
from instrument.pipeline.backend import Backend
from instrument.pipeline.job import Job
from instrument.platforms.cuda.platform import CudaBackend
from instrument.plugin import codegen
from instrument.plugin.state import Records, record_type
from instrument.plugin.tool import Pass, Placement, members, sides_of
from instrument.sites import Side
from instrument.support import cache
from instrument.support.errors import InstrumentError
from instrument.toolchain import RUNTIME


@dataclass
class Recipe:
    plugins: list[Pass]
    device: str
    hooks_ir: dict[str, str] = field(default_factory=dict)
    """The hooks file's device IR, for each architecture."""
    hooks_host_ir: str = ""
    hook_names: list[str] = field(default_factory=list)
    results: Path | None = None
    """Where the program puts its results, unless INSTRUMENT_RESULTS says otherwise."""
    python_lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while a plugin runs, so that plugins need not be thread-safe."""
    backend: Backend = field(default_factory=CudaBackend)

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

    def tool_libraries(self, job: Job, arch: str) -> list[cache.Product]:
        sources = {
            f"the tool {plugin.name}": codegen.source(plugin, "device", index)
            for index, plugin in enumerate(self.plugins)  # as the site table lists them
        }
        return [self._library(text, job, arch, what) for what, text in sources.items() if text]

    def runtime_library(self, job: Job, arch: str) -> cache.Product:
        text = f'#include "{RUNTIME / "device" / self.backend.runtime}"\n'
        return self._library(text, job, arch, "the device runtime")

    def _library(self, source: str, job: Job, arch: str, what: str) -> cache.Product:
        """Optimised on its own first, which is much cheaper than once for each site."""
        backend = self.backend
        options = ["-std=c++17", f"-DINSTRUMENT_CPU={int(self.device == 'cpu')}"]
        options += backend.hook_options(job, arch)

        def make() -> cache.Product:
            translation = backend.hook_ir(job, source, arch, options, what)
            module = backend.transform(ir.Module(translation.text), arch, backend.optimisation(2))
            text = linking.as_library(module, exported=())
            return cache.Product(text.encode(), translation.dependencies, translation.messages)

        return cache.obtain(cache.digest(job.toolchain.identity, source, arch, options), make)
