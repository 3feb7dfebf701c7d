"""Stores and gathers relocatable device code: IR that tools see once it is linked."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import mmap
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instrument import ir
from instrument.ir import llvm
from instrument.pipeline import linking
from instrument.platforms.cuda import libdevice
from instrument.support import process
from instrument.support.errors import InstrumentError
from instrument.support.names import demangle
from instrument.toolchain.flags import Flags

FORMAT = 1
SECTION = ".instrument.device"
_MAGIC = b"\x89instrument-rdc\n"
_HEADER = struct.Struct("<IQ")  # the format, and the size of what follows
_NVCC_SECTION = b"__nv_relfatbin\0"
_LINKED_FOR_NVCC = re.compile(rb"def _\w+_cu_\w+\0")  # what a device link leaves for each module
_ARCHIVE, _THIN_ARCHIVE = b"!<arch>\n", b"!<thin>\n"
_NOT_SEARCHED = ("libcudadevrt.a", "libcudart_static.a")
_STATIC = "__static__"
_EMPTY = 'target triple = "nvptx64-nvidia-cuda"\n'
_TRANSLATED_ONLY = ("-I", "-D", "-U")


@dataclass(frozen=True)
class Part:
    """A part is what one source gives to the device link."""

    identity: str
    source: str
    device: str
    tools: list[dict[str, Any]]
    flags: dict[str, Any]
    code: dict[str, str]
    """This is unoptimised IR for each architecture, or empty where a device link wrote it."""

    @property
    def is_from_first_release(self) -> bool:
        """Says so if it does not tell which tools are checkers, as later releases do."""
        return any("is_checker" not in each for each in self.tools)


@dataclass(frozen=True)
class Inputs:
    """These are the inputs of a device link."""

    parts: list[Part]
    """No earlier device link among the inputs has taken these."""
    foreign: list[Path]
    """These files hold relocatable device code that nvcc built."""


def link_symbol(identity: str) -> str:
    """Names the symbol that stands for a source's device link.

    An object needs it and the device link defines it, so its name explains a forgotten link.
    """
    return f"__instrument_device_link_of_{identity}"


def encode(parts: Iterable[Part]) -> bytes:
    packed = zlib.compress(json.dumps([dataclasses.asdict(part) for part in parts]).encode(), 1)
    return _MAGIC + _HEADER.pack(FORMAT, len(packed)) + packed


def decode(data: bytes | mmap.mmap, origin: object) -> Iterator[Part]:
    """Yields the parts in a file.

    Records mark their own start, so one search serves objects and archives of them.
    """
    start = data.find(_MAGIC, 0)
    while start >= 0:
        try:
            format, size = _HEADER.unpack_from(data, start + len(_MAGIC))
            if format > FORMAT:
                raise InstrumentError(
                    f"{origin} holds device code of format {format}, and we read only {FORMAT}",
                    "compile it again with this version of gpu-instrument",
                )
            start += len(_MAGIC) + _HEADER.size
            end = min(start + size, len(data))
            yield from (Part(**each) for each in json.loads(zlib.decompress(data[start:end])))
        except (struct.error, zlib.error, ValueError, TypeError):
            raise InstrumentError(
                f"the device code in {origin} is damaged", "compile it again"
            ) from None
        start = data.find(_MAGIC, end)


def gather(objects: Sequence[bytes], linker_flags: Sequence[str]) -> Inputs:
    parts = [part for data in objects for part in decode(data, "a new object")]
    linked_in_archives: set[str] = set()
    foreign, is_foreign_linked = [], False
    for file in _files(linker_flags):
        with _mapped(file) as data:
            found = list(decode(data, file))
            if data.find(_NVCC_SECTION, 0) >= 0:
                foreign.append(file)
            is_foreign_linked |= bool(_LINKED_FOR_NVCC.search(data))
            if data[: len(_ARCHIVE)] == _ARCHIVE:
                linked_in_archives.update(part.identity for part in found if not part.code)
                found = [part for part in found if part.code]
        parts += found
    linked = {part.identity for part in parts if not part.code}
    pending = {part.identity: part for part in parts if part.identity not in linked}
    # As with nvcc, an archive's own device link gives way to one that has more to link.
    is_done = pending.keys() <= linked_in_archives
    return Inputs([] if is_done else list(pending.values()), [] if is_foreign_linked else foreign)


@contextlib.contextmanager
def _mapped(file: Path) -> Iterator[bytes | mmap.mmap]:
    """Maps a file into memory, since static libraries can be huge."""
    try:
        with file.open("rb") as opened:
            if not file.stat().st_size:
                yield b""
                return
            with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield data
    except OSError as error:
        raise InstrumentError(f"cannot read {file}: {error.strerror}") from None


def _files(linker_flags: Sequence[str]) -> Iterator[Path]:
    """Yields the objects and static libraries that the flags name."""
    folders = [Path(flag[2:]) for flag in linker_flags if flag.startswith("-L")]
    files = []
    for previous, flag in zip(["", *linker_flags], linker_flags, strict=False):
        if flag.startswith("-l"):
            names = [flag[3:]] if flag[2:3] == ":" else [f"lib{flag[2:]}.so", f"lib{flag[2:]}.a"]
            candidates = (folder / name for folder in folders for name in names)
            files += [each for each in candidates if each.is_file()][:1]
        elif flag.startswith("-Wl,") or previous == "-Xlinker":
            named = (Path(word) for word in flag.split(",") if word.endswith((".a", ".o")))
            files += filter(Path.is_file, named)
        elif not flag.startswith("-"):
            if not Path(flag).is_file():
                raise InstrumentError(f"there is no file {flag}")
            files.append(Path(flag))
    for file in dict.fromkeys(files):
        if file.name in _NOT_SEARCHED or ".so" in file.suffixes:
            continue
        with _mapped(file) as data:
            is_thin = data[: len(_THIN_ARCHIVE)] == _THIN_ARCHIVE
        if is_thin:
            yield from map(Path, process.run_tool(["ar", "t", file], "ar").stdout.splitlines())
        else:
            yield file


def check_alike(inputs: Inputs, device: str, tools: list[dict[str, Any]]) -> None:
    """Refuses parts that were compiled with other tools, or for another device.

    Each object's host code already has its tools, so its device code must get the same.
    """

    def describe(device: str, tools: list[dict[str, Any]]) -> str:
        names = ", ".join(each["name"] for each in tools)
        return f"for the {device.upper()} with {names or 'no tool'}"

    for part in inputs.parts:
        stored = [{"is_checker": False} | each for each in part.tools]
        if any(each["is_checker"] for each in tools) and part.is_from_first_release:
            raise InstrumentError(
                f"{part.source} holds an earlier release's host code of a checker",
                "compile it again",
            )
        if (part.device, stored) != (device, tools):
            built, wanted = describe(part.device, part.tools), describe(device, tools)
            raise InstrumentError(
                f"{part.source} was compiled {built}, but is being linked "
                + (wanted if wanted != built else "with other options of those tools"),
                "compile and link all relocatable device code alike",
            )
    if inputs.foreign and device != "gpu":
        raise InstrumentError(
            f"{inputs.foreign[0]} holds relocatable GPU code, which the CPU device cannot link",
            "compile it with instrument-cc",
        )


def store_flags(flags: Flags) -> dict[str, Any]:
    kept = tuple(flag for flag in flags.compiler if not flag.startswith(_TRANSLATED_ONLY))
    return dataclasses.asdict(dataclasses.replace(flags, compiler=kept, linker=()))


def _load_flags(stored: dict[str, Any]) -> Flags:
    known = stored.keys() & {field.name for field in dataclasses.fields(Flags)}
    values: dict[str, Any] = {name: stored[name] for name in known}
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    return Flags(**values)


def common_flags(parts: Sequence[Part]) -> Flags:
    """Returns the link's flags.

    The code is optimised as one module, so the least optimised source decides.
    """
    each = [_load_flags(part.flags) for part in parts]
    least = min(each, key=lambda flags: (flags.device_level, not flags.debug, flags.fast_math))
    headers = {flag: None for flags in each for flag in flags.compiler if flag[:8] == "-isystem"}
    return dataclasses.replace(least, compiler=(*least.compiler, *headers))


def common_archs(parts: Sequence[Part]) -> tuple[str, ...]:
    archs = tuple(arch for arch in parts[0].code if all(arch in part.code for part in parts))
    if not archs:
        built = "; ".join(dict.fromkeys(f"{p.source} for {', '.join(p.code)}" for p in parts))
        raise InstrumentError(
            f"the device code has no architecture in common: {built}", "compile it all alike"
        )
    return archs


def merge(parts: Sequence[Part], arch: str) -> str:
    """Returns one module of all the parts' code."""
    modules = [ir.Module(part.code[arch]) for part in parts] or [ir.Module(_EMPTY)]
    for module in modules:
        _join_static_variables(module)
    _check_unique(parts, modules)
    for module in modules:
        linking.check_signatures(module, modules)
    main, *others = modules
    try:
        return llvm.link(str(main), [libdevice.as_library(m) for m in others], only_needed=False)
    except llvm.LLVMError as error:
        raise InstrumentError(f"linking device code failed: {error.cause}") from None


def _join_static_variables(module: ir.Module) -> None:
    """Gives each static variable one name.

    clang renames a static variable that the host uses, but not always its earlier uses.
    """
    for variable in module.variables:
        stale = module.variable(variable.name.partition(_STATIC)[0])
        if stale and stale is not variable and stale.is_declaration:
            module.erase(stale)
            module.replace_symbols({stale.name: variable.value.text})


def _check_unique(parts: Sequence[Part], modules: Sequence[ir.Module]) -> None:
    owners: dict[str, Part] = {}
    for part, module in zip(parts, modules, strict=False):
        symbols: list[ir.Function | ir.Variable] = [*module.functions, *module.variables]
        for symbol in symbols:
            is_unique = symbol.linkage == "external" and not symbol.is_declaration
            if is_unique and (first := owners.setdefault(symbol.name, part)) is not part:
                raise InstrumentError(
                    f"{demangle(symbol.name)} is defined for the device in both {first.source} "
                    f"and {part.source}",
                    "define it once, or make it static or inline",
                )
