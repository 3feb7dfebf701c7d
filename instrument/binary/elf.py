"""Reads ELF files of any class and byte order with pyelftools, and edits them field by field."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from instrument.support.damage import Damaged

MAGIC = b"\x7fELF"
MAX_NAME_BYTES = 1 << 16
_HOSTS = ("EM_X86_64", "EM_AARCH64", "EM_PPC64", "EM_386")
_EXTENDED_INDEX = 0xFFFF
# A relocatable cubin has types of its own for global, local, shared and reserved shared memory.
_WITHOUT_CONTENT = ("SHT_NOBITS", 0x70000007, 0x70000009, 0x7000000A, 0x70000015)


@dataclass(frozen=True)
class Record:
    """A header or a table's entry, and where it lies in the file."""

    layout: Any
    position: int
    fields: Any

    def __getitem__(self, field: str) -> Any:
        return self.fields[field]

    def write(self, content: bytearray, **changes: int | str) -> None:
        """Writes only the named fields, because pyelftools drops the bits that it does not know."""
        position = self.position
        for field in self.layout.subcons:
            if field.name in changes:
                try:
                    content[position : position + field.sizeof()] = field.build(changes[field.name])
                except ConstructError:
                    raise Damaged(f"its {field.name} would be out of range") from None
            position += field.sizeof()


@dataclass(frozen=True)
class Section(Record):
    index: int
    name: str

    @property
    def start(self) -> int:
        return int(self["sh_offset"])

    @property
    def size(self) -> int:
        return int(self["sh_size"])

    @property
    def has_content(self) -> bool:
        """Whether it has bytes in the file. Intel's OpenCL runtime gives such sections no type."""
        return self.index > 0 and self["sh_type"] not in _WITHOUT_CONTENT

    @property
    def is_allocated(self) -> bool:
        return bool(self["sh_flags"] & SH_FLAGS.SHF_ALLOC)


@dataclass(frozen=True)
class Symbol(Record):
    name: str
    section: Section | None
    offset: int
    """The symbol's distance from the start of its section."""

    @property
    def size(self) -> int:
        return int(self["st_size"])

    @property
    def type(self) -> str:
        return str(self["st_info"]["type"])


class Elf:
    """An ELF file in memory. Its readers check bounds, and raise `Damaged`."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        try:
            file = ELFFile(io.BytesIO(content))
        except (ELFError, ConstructError, ValueError, OverflowError):
            raise Damaged("its ELF headers are malformed or cut short") from None
        self.layouts, self.bits = file.structs, int(file.elfclass)
        self.header = Record(self.layouts.Elf_Ehdr, 0, file.header)
        self.segments = self._table(self.layouts.Elf_Phdr, "ph", self.header["e_phnum"])
        self.sections = self._sections()

    @property
    def machine(self) -> str | int:
        machine: str | int = self.header["e_machine"]
        return machine

    @property
    def is_relocatable(self) -> bool:
        return bool(self.header["e_type"] == "ET_REL")

    @property
    def is_for_host(self) -> bool:
        return self.machine in _HOSTS and self.header["e_type"] in ("ET_REL", "ET_EXEC", "ET_DYN")

    def named(self, *names: str) -> list[Section]:
        return [each for each in self.sections if each.name in names and each.has_content]

    def data(self, section: Section) -> bytes:
        return (
            self.content[section.start : section.start + section.size]
            if section.has_content
            else b""
        )

    def entries(self, section: Section, layout: Any) -> list[Record]:
        count = section.size // layout.sizeof()
        return self._records(layout, section.start, count, f"the section {section.name}")

    def linked(self, section: Section) -> Section:
        if section["sh_link"] >= len(self.sections):
            raise Damaged(f"the section {section.name} is linked to one that does not exist")
        return self.sections[int(section["sh_link"])]

    @cached_property
    def symbol_tables(self) -> dict[int, list[Symbol]]:
        """The symbols of each table, by the index of the table's section."""
        tables = [each for each in self.sections if each["sh_type"] in ("SHT_SYMTAB", "SHT_DYNSYM")]
        if len(tables) > 2:
            raise Damaged(f"it has {len(tables)} symbol tables")
        return {table.index: list(self._symbols(table)) for table in tables}

    @property
    def symbols(self) -> list[Symbol]:
        return [symbol for table in self.symbol_tables.values() for symbol in table]

    def _symbols(self, table: Section) -> Iterator[Symbol]:
        names = self.data(self.linked(table))
        for entry in self.entries(table, self.layouts.Elf_Sym):
            index = entry["st_shndx"]
            is_known = isinstance(index, int) and 0 < index < min(len(self.sections), 0xFF00)
            section = self.sections[index] if is_known else None
            base = section["sh_addr"] if section and not self.is_relocatable else 0
            name = _name(names, entry["st_name"])
            yield Symbol(
                entry.layout, entry.position, entry.fields, name, section, entry["st_value"] - base
            )

    def _sections(self) -> list[Section]:
        layout, header = self.layouts.Elf_Shdr, self.header
        if not header["e_shoff"]:
            return []
        (first,) = self._table(layout, "sh", 1)  # it holds the numbers that outgrow 16 bits
        headers = self._table(layout, "sh", header["e_shnum"] or first["sh_size"])
        index = (
            first["sh_link"] if header["e_shstrndx"] == _EXTENDED_INDEX else header["e_shstrndx"]
        )
        if index >= len(headers):
            raise Damaged("it has no table of section names")
        names = self.data(Section(layout, 0, headers[index].fields, index, ""))
        sections = [
            Section(layout, each.position, each.fields, number, _name(names, each["sh_name"]))
            for number, each in enumerate(headers)
        ]
        for each in sections:
            if each.has_content and each.start + each.size > len(self.content):
                raise Damaged(
                    f"the section {each.name or each.index} runs past the end of the file"
                )
        return sections

    def _table(self, layout: Any, prefix: str, count: int) -> list[Record]:
        what = "the table of " + {"ph": "segments", "sh": "sections"}[prefix]
        if count and self.header[f"e_{prefix}entsize"] != layout.sizeof():
            raise Damaged(f"{what} has entries of the wrong size")
        return self._records(layout, self.header[f"e_{prefix}off"], count, what)

    def _records(self, layout: Any, start: int, count: int, what: str) -> list[Record]:
        size = layout.sizeof()
        if count and start + count * size > len(self.content):
            raise Damaged(f"{what} runs past the end of the file")
        positions = range(start, start + count * size, size)
        return [Record(layout, at, layout.parse(self.content[at : at + size])) for at in positions]


def _name(strings: bytes, start: int) -> str:
    end = strings.find(b"\0", start, start + MAX_NAME_BYTES)
    if end < 0 and start:
        raise Damaged("a name lies outside its table, or is longer than 64 KiB")
    return strings[start : max(end, 0)].decode(errors="replace")


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
