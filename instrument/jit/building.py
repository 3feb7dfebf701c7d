"""From a source to a unit that the engine can load: an image, a site table and an interface."""

from __future__ import annotations

import dataclasses
import json
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from instrument import ir
from instrument.ir import llvm, used_lists
from instrument.jit import entries, signatures
from instrument.jit.engine import TOOLCHAIN, Engine
from instrument.jit.sources import Source
from instrument.jit.types import Signature, Type
from instrument.pipeline import hooks_file, linking
from instrument.pipeline.device import DeviceBuild
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.table import Table
from instrument.pipeline.target import DeviceCode
from instrument.platforms import target_for
from instrument.platforms.cuda import frontend as cuda
from instrument.platforms.cuda import lowering as nvidia
from instrument.platforms.cuda import registration
from instrument.platforms.cuda.platform import CudaBackend
from instrument.platforms.cuda.units import together
from instrument.plugin import loading
from instrument.plugin.hooks import Hook
from instrument.plugin.tool import Pass, members
from instrument.support import cache
from instrument.support.errors import InstrumentError
from instrument.support.names import demangle
from instrument.toolchain import RUNTIME, native
from instrument.toolchain.flags import Flags

IMAGE = "__instrument_image"
"""In a library for the CPU device, it holds the address of the descriptor."""
_CONSTANT = 4


@dataclass(frozen=True)
class Settings:
    engine: Engine
    plugins: Sequence[Pass]
    arch: str
    flags: Flags
    keep: Path | None = None


@dataclass(frozen=True)
class Declared:
    """A `__device__` or `__constant__` variable."""

    symbol: str
    type: Type
    is_constant: bool
    is_private: bool


@dataclass(frozen=True)
class Library:
    """Uninstrumented IR, whose variables a loaded unit holds."""

    text: str
    variables: tuple[str, ...]


@dataclass(frozen=True)
class Built:
    table: bytes
    image: bytes
    kernels: Sequence[Signature]
    """Those that can be launched, which for a called function is its wrapper."""
    functions: Sequence[Signature]
    variables: Sequence[Declared]
    """Those that it holds. A constant may be a copy of an earlier unit's."""
    own_variables: Sequence[str]
    """Those that its source defines."""
    imports: Sequence[str]
    """The variables of earlier units that it reaches through pointers."""
    text: str
    """Its IR before instrumentation."""
    messages: str = ""


def build(
    source: Source,
    settings: Settings,
    libraries: Sequence[Library] = (),
    *,
    wanted: entries.Wanted | None = None,
    earlier: Sequence[str] = (),
) -> Built:
    """With `wanted`, only that function, beside a unit that holds the `earlier` variables."""
    plugins, engine = settings.plugins, settings.engine
    identities = [loading.identify(plugin) for plugin in plugins]
    tools = [loading.describe(plugin) for plugin in plugins]
    key = cache.digest(
        *(TOOLCHAIN.identity, engine.runtime.file.name, os.getcwd(), cuda.search_paths()),
        *(source, settings.arch, settings.flags, identities, tools, libraries, wanted, earlier),
    )

    def make() -> cache.Product:
        job = source.job(TOOLCHAIN, settings.flags, settings.arch, settings.keep)
        table = Table(job, engine.device, tools)
        builder = _Builder(source, job, settings, table)
        built = builder.run(libraries, wanted, earlier)
        # The rest are as fixed as the toolchain, and would take most of a hit to check.
        ours = (each for each in builder.dependencies if each.is_relative_to(RUNTIME))
        own = (each for each in builder.dependencies if job.is_users(os.path.normpath(each)))
        return cache.Product(pickle.dumps(built), {*ours, *own})

    fresh = None in identities or bool(settings.keep)
    built: Built = pickle.loads(cache.obtain(key, make, fresh=fresh).data)
    return built


class _Backend(CudaBackend):
    """Our own changes come after the tools', so that they are not taken for the user's code."""

    finish: Callable[[ir.Module], None]

    def after_tools(self, module: ir.Module, job: Job) -> None:
        super().after_tools(module, job)
        self.finish(module)


class _Builder:
    def __init__(self, source: Source, job: Job, settings: Settings, table: Table) -> None:
        self._source, self._job, self._settings, self._table = source, job, settings, table
        self._backend = _Backend()
        self._recipe = Recipe(list(settings.plugins), settings.engine.device, backend=self._backend)
        self.dependencies: list[Path] = []

    def run(
        self, libraries: Sequence[Library], wanted: entries.Wanted | None, earlier: Sequence[str]
    ) -> Built:
        job, arch, table = self._job, self._settings.arch, self._table
        stage = DeviceBuild(job, self._recipe, arch, table)
        llvm.warm_up(nvidia.LLVM_OPTIONS)
        modules: list[ir.Module] = []
        together(lambda: modules.extend(self._translate(wanted)), stage.compile_hooks)
        module, described = modules
        functions = self._signatures(module, described)
        own = {each.name for each in hooks_file.shared_variables(module)}
        module = self._link(module, libraries)
        text = str(module)
        kernels = [each for each in functions if each.is_kernel]
        if wanted:
            kernels = [entries.make_only_kernel(module, described, wanted)]
        foreign = {name for each in libraries for name in each.variables} - own | {*earlier}
        variables, imports = self._share_variables(module, described, foreign)
        self._note_host_hooks()

        def finish(module: ir.Module) -> None:
            entries.define_return(module, table)
            _import(module, imports, table)

        self._backend.finish = finish
        image = self._package(stage.run(str(module)))
        self.dependencies += stage.dependencies
        encoded = self._source.with_short_name(json.loads(table.encode()))
        job.keep("sites.json", encoded)
        messages = "".join(dict.fromkeys(job.messages))
        return Built(
            encoded, image, kernels, functions, variables, sorted(own), imports, text, messages
        )

    def _translate(self, wanted: entries.Wanted | None) -> list[ir.Module]:
        """The code, and a module that has its C++ types."""
        job, arch = self._job, self._settings.arch
        if not self._source.is_cuda:
            module = self._source.read_ir()
            return [module, ir.Module(str(module))]
        if wanted and not wanted.is_symbol:
            job = dataclasses.replace(job, source=entries.source_naming(wanted, job.source))
        for_tools = bool(self._recipe.plugins_for("device"))
        code, described = together(
            lambda: cuda.device_ir(job, arch, for_tools=for_tools),
            lambda: cuda.described_device_ir(job, arch),
        )
        job.messages.append("" if wanted else code.messages)
        self.dependencies += code.dependencies
        return [ir.Module(code.text), ir.Module(described.text)]

    def _signatures(self, module: ir.Module, described: ir.Module) -> list[Signature]:
        def is_own(function: ir.Function) -> bool:
            if function.is_kernel or not self._source.is_cuda:
                return True
            return bool(function.location and self._job.is_users(function.location.file))

        return [
            signatures.signature_of(described.function(each.name) or each)
            for each in module.definitions
            if is_own(each)
        ]

    def _link(self, module: ir.Module, libraries: Sequence[Library]) -> ir.Module:
        parts = [ir.Module(each.text) for each in libraries]
        for each in (module, *parts):
            used_lists.erase(each)
        if not parts:
            return module
        linking.check_signatures(module, parts)
        texts = [linking.as_library(each) for each in parts]
        return ir.Module(llvm.link(str(module), texts, only_needed=True))

    def _share_variables(
        self, module: ir.Module, described: ir.Module, foreign: set[str]
    ) -> tuple[list[Declared], list[str]]:
        """A constant is copied, since no pointer can lead to another module's constant memory."""
        held, imports = [], []
        for variable in hooks_file.shared_variables(module):
            if variable.name == entries.RESULT:
                continue
            is_constant = variable.address_space == _CONSTANT
            if variable.name in foreign and not is_constant:
                imports.append(variable.name)
            else:
                typed = described.variable(variable.name)
                type = signatures.type_of(typed or variable, described if typed else module)
                is_private = variable.linkage in ("internal", "private")
                held.append(Declared(variable.name, type, is_constant, is_private))
            entries.export(module, variable)
        module.keep(filter(None, (module.variable(each.symbol) for each in held)))
        return held, imports

    def _note_host_hooks(self) -> None:
        for plugin in self._recipe.plugins:
            for hook in members(plugin, Hook):
                if hook.selector.side == "host" and hook.is_runtime_event:
                    self._table.incomplete.append(
                        f"the hook {hook.name} of {plugin.name} is for CUDA calls in C++ host "
                        "code, and launches from Python do not run it"
                    )

    def _package(self, code: DeviceCode) -> bytes:
        engine, job = self._settings.engine, self._job
        if engine.device == "gpu":
            return nvidia.make_fatbin([nvidia.lower(code, job)], job)
        descriptor = registration.DEVICE_CODE
        native_code = target_for("cpu").package([code], descriptor, job).object
        pointer = f".data\n.balign 8\n.globl {IMAGE}\n{IMAGE}: .quad {descriptor}"
        return engine.runtime.link([native_code, native.assemble(TOOLCHAIN, pointer, {})], IMAGE)


def _import(module: ir.Module, names: Sequence[str], table: Table) -> None:
    if not names:
        return
    hooks_file.import_variables(module, list(names))
    module.keep(filter(None, [module.variable(hooks_file.IMPORTS)]))
    table.added_variables[hooks_file.IMPORTS] = 8 * len(names)
    for variable in filter(None, map(module.variable, names)):
        module.add_variable(f"{variable.value.text} = internal addrspace(1) global i8 0")
    for variable in module.variables:
        for name in variable.mentioned_symbols() & {*names} - {variable.name}:
            raise InstrumentError(
                f"the initial value of {demangle(variable.name)} has the address of "
                f"{demangle(name)}, which was compiled earlier",
                "assign it in a kernel",
            )


def as_library(
    built: Built, holders: Mapping[str, object], mark: str
) -> tuple[Library, dict[str, str]]:
    """Also gives each variable's symbol by its name there: a `static` one must not meet another."""
    module = ir.Module(built.text)
    private = {each.symbol for each in built.variables if each.is_private}
    names = {f"{name}__static__{mark}" if name in private else name: name for name in holders}
    for new, old in names.items():
        if new != old and (variable := module.variable(old)):
            renamed = ir.Value(variable.value.type, f'@"{new}"')
            module.add_variable(renamed.text + str(variable).removeprefix(variable.value.text))
            module.replace_symbols({old: renamed.text})
            module.erase(variable)
    for kernel in module.kernels:
        kernel.linkage = "internal"
    return Library(str(module), tuple(names)), names
