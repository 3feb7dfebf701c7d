"""Builds a source into what the engine loads: an image, a site table and an interface."""

from __future__ import annotations

import dataclasses
import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from instrument import ir
from instrument.ir import llvm, used_lists
from instrument.jit import entries, signatures
from instrument.jit.engine import Engine
from instrument.jit.sources import Source
from instrument.jit.types import Signature, Type
from instrument.pipeline import device, linking, variables
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.table import Table
from instrument.pipeline.unit import Unit
from instrument.platforms.cuda import frontend, libdevice
from instrument.platforms.cuda.platform import DEVICE_CODE
from instrument.plugin import loading
from instrument.plugin.hooks import Hook
from instrument.plugin.tool import Pass, members
from instrument.support import cache
from instrument.support.process import together
from instrument.toolchain import RUNTIME, native
from instrument.toolchain.flags import Flags

IMAGE = "__instrument_image"
"""In a library for the CPU device, this symbol holds the address of the descriptor."""
_CONSTANT = 4


@dataclass(frozen=True)
class Settings:
    """These are the settings that a module's builds share."""

    engine: Engine
    plugins: Sequence[Pass]
    arch: str
    flags: Flags
    keep: Path | None = None


@dataclass(frozen=True)
class Declared:
    """This is a `__device__` or `__constant__` variable."""

    symbol: str
    type: Type
    is_constant: bool
    is_private: bool


@dataclass(frozen=True)
class Library:
    """A library is uninstrumented IR, whose variables a loaded unit holds."""

    text: str
    variables: tuple[str, ...]


@dataclass(frozen=True)
class Built:
    """This is a unit's image and site table, with what Python needs to call into it."""

    table: bytes
    image: bytes
    kernels: Sequence[Signature]
    """These can be launched. For a called function, it is the wrapper."""
    functions: Sequence[Signature]
    variables: Sequence[Declared]
    """The unit holds these. A constant may be a copy of an earlier unit's."""
    own_variables: Sequence[str]
    """Its source defines these."""
    imports: Sequence[str]
    """It reaches these variables of earlier units through pointers."""
    text: str
    """This is its IR before instrumentation."""
    messages: str = ""


def build(
    source: Source,
    settings: Settings,
    libraries: Sequence[Library] = (),
    *,
    wanted: entries.Wanted | None = None,
    earlier: Sequence[str] = (),
) -> Built:
    """Builds a source, or only its `wanted` function, beside a unit with `earlier` variables."""
    plugins, engine = settings.plugins, settings.engine
    identities = [loading.identify(plugin) for plugin in plugins]
    tools = [loading.describe(plugin) for plugin in plugins]
    key = cache.digest(
        *(
            engine.platform.identity(),
            engine.runtime.file.name,
            os.getcwd(),
            frontend.search_paths(),
        ),
        *(source, settings.arch, settings.flags, identities, tools, libraries, wanted, earlier),
    )

    def make() -> cache.Product:
        job = source.job(engine.platform, settings.flags, settings.arch, settings.keep)
        built = _Builder(source, job, settings, libraries, wanted, earlier).run()
        # The rest are as fixed as the toolchain, and would take most of a hit to check.
        ours = (each for each in job.dependencies if each.is_relative_to(RUNTIME))
        own = (each for each in job.dependencies if job.is_users(os.path.normpath(each)))
        return cache.Product(pickle.dumps(built), {*ours, *own})

    fresh = None in identities or bool(settings.keep)
    built: Built = pickle.loads(cache.obtain(key, make, fresh=fresh).data)
    return built


class _Builder:
    """A builder is the front end and the packaging around one `compile_device`."""

    def __init__(
        self,
        source: Source,
        job: Job,
        settings: Settings,
        libraries: Sequence[Library],
        wanted: entries.Wanted | None,
        earlier: Sequence[str],
    ) -> None:
        self._source, self._job, self._settings = source, job, settings
        self._libraries, self._wanted, self._earlier = libraries, wanted, earlier
        self._recipe = Recipe(list(settings.plugins), settings.engine.device)
        self._table = Table(job, settings.plugins)

    def run(self) -> Built:
        # Our own edits come after the tools', so that they are not taken for the user's code.
        stages = device.stages_with(self._finish, after=device.after_tools)
        job, table = self._job, self._table
        unit = device.compile_device(job, self._recipe, self._front_end, table, stages=stages)
        image = self._package(unit)
        encoded = self._source.with_short_name(table.content)
        job.keep("sites.json", encoded)
        return dataclasses.replace(self._built, table=encoded, image=image, messages=job.warnings)

    def _front_end(self, _: str) -> str:
        module, described = self._translate(self._wanted)
        functions = self._signatures(module, described)
        own = {each.name for each in variables.shared(module)}
        module = self._link(module, self._libraries)
        text = str(module)
        kernels = [each for each in functions if each.is_kernel]
        if self._wanted:
            kernels = [entries.make_only_kernel(module, described, self._wanted)]
        foreign = {name for each in self._libraries for name in each.variables} - own
        held, imports = self._share_variables(module, described, foreign | {*self._earlier})
        self._note_host_hooks()
        self._built = Built(b"", b"", kernels, functions, held, sorted(own), imports, text)
        return str(module)

    def _finish(self, state: device.Compilation) -> None:
        entries.define_return(state.module, self._table)
        variables.give_up(state.module, self._built.imports, self._table)

    def _translate(self, wanted: entries.Wanted | None) -> list[ir.Module]:
        """Returns the code, and a module that has its C++ types."""
        job, arch = self._job, self._settings.arch
        if not self._source.is_cuda:
            module = self._source.read_ir()
            return [module, ir.Module(str(module))]
        if wanted and not wanted.is_symbol:
            job = dataclasses.replace(job, source=entries.source_naming(wanted, job.source))
        for_tools = bool(self._recipe.plugins_for("device"))
        code, described = together(
            lambda: frontend.device_ir(job, arch, for_tools=for_tools),
            lambda: frontend.described_device_ir(job, arch),
        )
        job.messages.append("" if wanted else code.messages)
        job.dependencies.extend(code.dependencies)
        return [ir.Module(code.text), ir.Module(described.text)]

    def _signatures(self, module: ir.Module, described: ir.Module) -> list[Signature]:
        def is_own(function: ir.Function) -> bool:
            if function.is_kernel or not self._source.is_cuda:
                return True
            return bool(function.location and self._job.is_users(function.location.file))

        found = [
            signatures.signature_of(described.function(each.name) or each)
            for each in module.definitions
            if is_own(each)
        ]
        return [*map(signatures.untyped, found)] if self._source.language == "ptx" else found

    def _link(self, module: ir.Module, libraries: Sequence[Library]) -> ir.Module:
        parts = [ir.Module(each.text) for each in libraries]
        for each in (module, *parts):
            used_lists.erase(each)
        if not parts:
            return module
        linking.check_signatures(module, parts)
        texts = [libdevice.as_library(each) for each in parts]
        return ir.Module(llvm.link(str(module), texts, only_needed=True))

    def _share_variables(
        self, module: ir.Module, described: ir.Module, foreign: set[str]
    ) -> tuple[list[Declared], list[str]]:
        """Sorts variables into those that are held and those that are imported.

        A constant is copied, since no pointer can lead to another module's constant memory.
        """
        held, imports = [], []
        for variable in variables.shared(module):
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

    def _package(self, unit: Unit) -> bytes:
        image = unit.lower()
        if not self._job.platform.is_emulated:
            return image
        return self._settings.engine.runtime.link([image, image_pointer()], [IMAGE])


def image_pointer() -> bytes:
    """Returns an object that defines `IMAGE`."""
    return native.assemble(f".data\n.balign 8\n.globl {IMAGE}\n{IMAGE}: .quad {DEVICE_CODE}")


def as_library(
    built: Built, holders: Mapping[str, object], mark: str
) -> tuple[Library, dict[str, str]]:
    """Makes a library, whose `static` variables are renamed so that none meets another. Also
    returns each variable's symbol by its name there.
    """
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
