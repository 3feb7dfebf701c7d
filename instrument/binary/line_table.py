"""Reads a cubin's DWARF line tables, with NVIDIA's extension for inlined calls."""

from __future__ import annotations

import posixpath
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument.support.damage import Damaged

_HEADER = struct.Struct("<IHI")  # the unit's size, its version, and the size of its header
_PARAMETERS = struct.Struct("<BxbBB")  # an instruction's size, and the special opcodes' layout
_EXTENDED, _COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE = range(5)
_CONST_ADD_PC, _FIXED_ADVANCE_PC = 8, 9
_END_SEQUENCE, _SET_ADDRESS, _NVIDIA_INLINED_CALL = 1, 2, 0x90


class Row(NamedTuple):
    address: int
    file: int
    line: int
    caller: int = 0
    """For inlined code, the number of the row that calls it, from 1 in its sequence."""
    function: int = 0
    """For inlined code, the offset of its function's name in its own module's `.debug_str`."""


@dataclass
class Sequence:
    """The rows of one section of code."""

    files: dict[int, str]
    address_at: int = 0
    """The offset in the table of its first address, whose relocation says which code it is."""
    rows: list[Row] = field(default_factory=list)


class _Reader:
    def __init__(self, data: bytes, position: int) -> None:
        self.data, self.position = data, position

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > len(self.data):
            raise IndexError
        return self.data[self.position - size : self.position]

    def text(self) -> str:
        size = self.data.index(b"\0", self.position) - self.position
        return self.take(size + 1)[:-1].decode(errors="replace")

    def number(self, is_signed: bool = False) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.data[self.position]
            self.position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (0x80 << shift) if is_signed and byte & 0x40 else value
        raise ValueError


def sequences(table: bytes) -> list[Sequence]:
    """Returns what a section such as `.debug_line` holds. nvlink joins a unit for each module."""
    found: list[Sequence] = []
    reader = _Reader(table, 0)
    try:
        while reader.position < len(table):
            found += _unit(reader)
    except (IndexError, ValueError, ZeroDivisionError):
        raise Damaged("its line table is malformed or cut short") from None
    return found


def _files(reader: _Reader) -> dict[int, str]:
    folders, files = ["", *iter(reader.text, "")], []
    for name in iter(reader.text, ""):
        folder, _time, _size = reader.number(), reader.number(), reader.number()
        files.append(posixpath.join(folders[folder], name))
    return dict(enumerate(files, 1))


def _unit(reader: _Reader) -> Iterator[Sequence]:
    start = reader.position
    size, version, header_size = _HEADER.unpack(reader.take(_HEADER.size))
    if version not in (2, 3):
        raise Damaged(f"its line table has the unknown version {version}")
    step, line_base, line_range, first_special = _PARAMETERS.unpack(reader.take(_PARAMETERS.size))
    operand_counts = reader.take(max(first_special - 1, 0))
    sequence = Sequence(_files(reader))
    reader.position = max(start + _HEADER.size + header_size, reader.position)
    address, file, line, caller, function = Row(0, 1, 1)
    while reader.position < start + 4 + size:
        (opcode,) = reader.take(1)
        if opcode >= first_special:
            steps, lines = divmod(opcode - first_special, line_range)
            address, line = address + step * steps, line + line_base + lines
        if opcode >= first_special or opcode == _COPY:
            sequence.rows.append(Row(address, file, line, caller, function))
        elif opcode == _ADVANCE_PC:
            address += step * reader.number()
        elif opcode == _ADVANCE_LINE:
            line += reader.number(is_signed=True)
        elif opcode == _SET_FILE:
            file = reader.number()
        elif opcode == _CONST_ADD_PC:
            address += step * ((255 - first_special) // line_range)
        elif opcode == _FIXED_ADVANCE_PC:
            address += int.from_bytes(reader.take(2), "little")
        elif opcode != _EXTENDED:
            for _ in range(operand_counts[opcode - 1]):
                reader.number()
        elif (extended := reader.take(reader.number()))[0] == _NVIDIA_INLINED_CALL:
            operands = _Reader(extended, 1)
            caller, function = operands.number(), operands.number()
        elif extended[0] == _SET_ADDRESS:
            address = int.from_bytes(extended[1:9], "little")
            sequence.address_at = sequence.address_at or reader.position - len(extended) + 1
        elif extended[0] == _END_SEQUENCE:
            yield sequence
            sequence = Sequence(sequence.files)
            address, file, line, caller, function = Row(0, 1, 1)
