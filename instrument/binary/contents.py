"""Opens any supported file, and finds the device code in it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from instrument.binary import bundle, fatbin, interface
from instrument.binary import elf as elves
from instrument.binary.elf import Elf, Section
from instrument.binary.fatbin import Fatbin, Image
from instrument.binary.interface import Interface
from instrument.support.damage import Damaged
from instrument.support.errors import InstrumentError
from instrument.support.files import read_bytes

RELOCATABLE_FATBINS = "__nv_relfatbin"
_ARCHIVE, _THIN_ARCHIVE = b"!<arch>\n", b"!<thin>\n"
MAGICS = elves.MAGIC, fatbin.MAGIC, _ARCHIVE, *bundle.MAGICS
_MEMBER_HEADER = re.compile(rb"(.{16}).{32}([0-9]{1,10}) *`\n", re.DOTALL)
_MEMBER_HEADER_BYTES = 60


@dataclass(frozen=True)
class Embedded:
    """A fatbin, with the ELF section that holds it if there is one."""

    fatbin: Fatbin
    section: Section | None


@dataclass(frozen=True)
class Part:
    """A whole file, or one member of an archive or of an offload bundle."""

    member: str
    content: bytes
    elf: Elf | None
    fatbins: list[Embedded] = field(default_factory=list)


def open_parts(path: Path) -> list[Part]:
    """Returns the parts of a file. Call it, and use what it gives, inside `reading(path)`."""
    content = read_bytes(path)
    if content.startswith(_THIN_ARCHIVE):
        raise InstrumentError(f"{path} is a thin archive, with no code", "name one of its objects")
    if not content.startswith(MAGICS):
        raise InstrumentError(
            f"{path} is not an ELF file, a static library, a fatbin or an offload bundle"
        )
    return parts_in(content)


def parts_in(content: bytes) -> list[Part]:
    """Returns the parts of a file's content, which starts with one of `MAGICS`."""
    if content.startswith(_ARCHIVE):
        return [*_parts_of(_members(content))]
    if content.startswith(bundle.MAGICS):
        return [*_parts_of(bundle.entries(content))]
    return [*_with_bundled(_part("", content))]


def _parts_of(members: Iterable[tuple[str, bytes]]) -> Iterator[Part]:
    for name, content in members:
        if content.startswith(elves.MAGIC):
            yield from _with_bundled(_part(name or "?", content))


def _with_bundled(part: Part) -> Iterator[Part]:
    """Yields a part, and then the code objects of its HIP sources."""
    yield part
    elf = part.elf
    for data in map(elf.data, elf.named(".hip_fatbin")) if elf else ():
        for name, content in bundle.entries(data):
            if content.startswith(elves.MAGIC):
                yield _part(f"{part.member}: {name}".removeprefix(": ") or "?", content)


def _part(member: str, content: bytes) -> Part:
    if content.startswith(fatbin.MAGIC):
        return Part(member, content, None, [Embedded(each, None) for each in fatbin.split(content)])
    elf = Elf(content)
    holders = elf.named(".nv_fatbin", RELOCATABLE_FATBINS)
    found = [Embedded(each, s) for s in holders for each in fatbin.split(elf.data(s))]
    return Part(member, content, elf, found)


def _members(archive: bytes) -> Iterator[tuple[str, bytes]]:
    position, long_names = len(_ARCHIVE), b""
    while position < len(archive):
        start = position + _MEMBER_HEADER_BYTES
        header = _MEMBER_HEADER.fullmatch(archive, position, start)
        if not header or start + int(header[2]) > len(archive):
            raise Damaged(f"its member at offset {position} is malformed or cut short")
        name, content = header[1].rstrip(), archive[start : start + int(header[2])]
        position = start + elves.round_up(len(content), 2)
        if name == b"//":
            long_names = content
        elif name[:1] == b"/" and name[1:].isdigit():
            name = long_names[int(name[1:]) :][:4096].partition(b"\n")[0]
        yield name.removesuffix(b"/").decode(errors="replace"), content


def interface_of(image: Image) -> Interface:
    if not image.is_readable:
        return Interface(image.arch)
    code = image.code()
    return interface.of_ptx(code) if image.kind == "ptx" else interface.of_cubin(Elf(code))
