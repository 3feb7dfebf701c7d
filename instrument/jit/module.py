"""Defines `instrument.compile`, and the module that it gives."""

from __future__ import annotations

import os
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from instrument.frameworks import settings as run_settings
from instrument.jit import building, entries, lookup, members, sources
from instrument.jit.engine import engine_for
from instrument.jit.session import LoadedUnit, Session, SessionHandle
from instrument.jit.types import Signature
from instrument.platforms.cuda.build import choose_archs
from instrument.platforms.cuda.gpu import check_device_name, choose_device, find_gpu, present_gpu
from instrument.plugin import loading
from instrument.plugin.tool import Pass
from instrument.reports.report import Report
from instrument.support import cache, process
from instrument.support.errors import InstrumentError
from instrument.support.files import make_folder, read_bytes
from instrument.support.names import demangle, plain_name
from instrument.toolchain.flags import Flags, sort_flags

Tools = loading.ToolSpec | Iterable[loading.ToolSpec]


def compile(
    source: str | bytes | os.PathLike[str],
    tools: Tools | None = None,
    device: str | None = None,
    *,
    flags: str | Sequence[str] = (),
    link: Sequence[Module] = (),
    language: str | None = None,
    name: str | None = None,
    results: str | os.PathLike[str] | None = None,
    keep: str | os.PathLike[str] | None = None,
) -> Module:
    """Instruments CUDA C++, OpenCL C, PTX or LLVM IR, and loads it on a device.

    `tools` are as for `--tool`, or plugins themselves. `link` gives earlier modules whose device
    functions and variables the source may declare and use. `name` is what findings call a source
    that is given as text. `results` is a folder for raw results, and `keep` one for every stage.
    """
    taken = sources.take(source, language, name)
    folder, stages = (Path(each) if each else None for each in (results, keep))
    if taken.language == "opencl":
        from instrument.jit.opencl import OpenClModule

        if link:
            raise InstrumentError("OpenCL C cannot be linked with other modules", "use #include")
        return OpenClModule(taken, *choose(tools, device), _flags(flags), folder, stages)
    try:
        return CudaModule(taken, settle(tools, device, _flags(flags), stages), link, folder)
    except process.ToolFailed as failure:  # the compiler's words say more than our own frames
        raise InstrumentError(taken.shorten(failure.cause)) from None


def choose(tools: Tools | None, device: str | None) -> tuple[list[Pass], str]:
    tools, device = (
        run_settings.tools() if tools is None else tools,
        device or run_settings.device(),
    )
    check_device_name(device)
    plugins = loading.load_all(
        [tools] if isinstance(tools, str) or not isinstance(tools, Iterable) else tools
    )
    return plugins, device


def settle(
    tools: Tools | None, device: str | None, flags: Flags, keep: Path | None = None
) -> building.Settings:
    plugins, device = choose(tools, device)
    device = choose_device(device)
    if device == "gpu" and not present_gpu():
        find_gpu()  # it says why
    make_folder(keep)
    return building.Settings(engine_for(device), plugins, choose_archs((), device)[0], flags, keep)


def _flags(given: str | Sequence[str]) -> Flags:
    stray, flags = sort_flags(shlex.split(given) if isinstance(given, str) else given)
    if stray or flags.relocatable:
        word = str(stray[0]) if stray else "-rdc"
        raise InstrumentError(
            f"{word} is not a flag for one module", "join modules with link=[...]"
        )
    return flags


class Module(ABC):
    """A loaded source, which gives its kernels, device functions and variables by name."""

    @property
    @abstractmethod
    def device(self) -> str:
        """The device: `gpu` or `cpu` for CUDA, or `opencl`."""

    @abstractmethod
    def __getitem__(self, name: str) -> members.Member: ...

    @abstractmethod
    def __iter__(self) -> Iterator[str]: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for the device, and raises an error if a kernel has failed."""

    @abstractmethod
    def results(self) -> Report:
        """Waits for the device, and returns the report of this module's launches so far."""

    @abstractmethod
    def close(self) -> None:
        """Gives its memory back. Its results can still be read."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


class CudaModule(Module):
    """A module of CUDA, PTX or IR. A function that is no kernel is built when first named."""

    def __init__(
        self,
        source: sources.Source,
        settings: building.Settings,
        link: Sequence[Module],
        results: Path | None,
    ) -> None:
        self._source, self._settings, self._linked = source, settings, list(link)
        self._libraries: list[building.Library] = []
        self._holders: dict[str, tuple[LoadedUnit, str]] = {}
        for other in reversed(self._linked):
            self._take_library(other)
        built = building.build(source, settings, self._libraries)
        sys.stderr.write(source.shorten(built.messages))
        self._session = Session(settings.engine, settings.plugins, results)
        self._session_handle = SessionHandle(self._session)
        for name in built.own_variables:
            self._holders.pop(name, None)
        self._main = self._load(built)
        self._found: dict[str, tuple[LoadedUnit, Signature]] = {}
        self._members: dict[str, members.Member] = {}

    def _take_library(self, other: Module) -> None:
        if not isinstance(other, CudaModule) or other.device != self.device:
            raise InstrumentError(
                f"link takes modules for the {self.device.upper()}, not {other!r}"
            )
        other._session_handle.check()
        mark = cache.digest(other._source, len(self._libraries))[:12]
        library, symbols = building.as_library(other._main.built, other._holders, mark)
        self._libraries.insert(0, library)
        self._holders.update({new: other._holders[old] for new, old in symbols.items()})

    def _load(self, built: building.Built) -> LoadedUnit:
        unit = self._session.load(built, self._holders)
        for each in built.variables:
            self._holders.setdefault(each.symbol, (unit, each.symbol))
        return unit

    @property
    def device(self) -> str:
        return self._settings.engine.device

    def __getitem__(self, name: str) -> members.Member:
        if name not in self._members:
            with self._settings.engine.lock:
                self._session_handle.check()
                self._members[name] = self._make_member(str(name))
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        functions = (lookup.short_name(each.title) for each in self._main.built.functions)
        return iter(dict.fromkeys([*functions, *self._variables()]))

    def _variables(self) -> dict[str, building.Declared]:
        built = self._main.built
        return {demangle(e.symbol): e for e in built.variables if e.symbol in built.own_variables}

    def _make_member(self, name: str) -> members.Member:
        if variable := self._variables().get(name):
            return members.Variable(
                self._session_handle, name, self._main, variable.symbol, variable.type
            )
        unit, signature = self._main, lookup.find(name, self._main.built.functions)
        if not signature or not signature.is_kernel:
            wanted = entries.Wanted(signature.symbol if signature else name, bool(signature))
            built = self._build_only(wanted)
            signature = built.kernels[0]
            if signature in unit.built.kernels:  # by another name, such as a typedef's
                return members.Kernel(self._session_handle, unit, signature)
            if signature.symbol not in self._found:
                self._found[signature.symbol] = self._load(built), signature
            unit, signature = self._found[signature.symbol]
        kind = members.Kernel if signature.is_kernel else members.Function
        return kind(self._session_handle, unit, signature)

    def _build_only(self, wanted: entries.Wanted) -> building.Built:
        missing = lookup.unknown(wanted.name, self._main.built.functions, [*self._variables()])
        text = read_bytes(self._source.file)
        if cache.digest(text) != self._source.digest:
            raise InstrumentError(f"{self._source.file} has changed", "compile it again")
        word = plain_name(wanted.name).rpartition("::")[2]
        is_mentioned = word.encode(errors="replace") in text or b"include" in text
        may_exist = (
            self._source.is_cuda and entries.CPP_NAME.fullmatch(wanted.name) and is_mentioned
        )
        if not wanted.is_symbol and not may_exist:
            raise missing
        earlier = sorted(self._holders)
        try:
            return building.build(
                self._source, self._settings, self._libraries, wanted=wanted, earlier=earlier
            )
        except process.ToolFailed as failure:
            if wanted.is_symbol or f"undeclared identifier '{word}'" in failure.output:
                raise (failure if wanted.is_symbol else missing) from None
            if "<overloaded function type>" in failure.output:
                raise lookup.UnknownName(
                    f"{wanted.name} stands for several functions",
                    f"name one instance, as in {plain_name(wanted.name)}<float>",
                ) from None
            said = self._source.shorten(failure.output)
            raise lookup.UnknownName(f"{missing.cause}\n{said}", missing.mend) from None

    def synchronize(self) -> None:
        self._session_handle.check()
        self._session.synchronize()

    def results(self) -> Report:
        return self._session.results()

    def close(self) -> None:
        self._session_handle.end()
        self._members, self._linked = {}, []

    def __repr__(self) -> str:
        tools = ", ".join(each.name for each in self._settings.plugins) or "no tools"
        return f"<Module on the {self.device.upper()} with {tools}: {', '.join(self)}>"
