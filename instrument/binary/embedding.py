"""Puts a changed fatbin back into an object, an executable or a shared library."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence

from elftools.elf.constants import P_FLAGS

from instrument.binary import fatbin, sections
from instrument.binary.elf import Elf, Record, Section, round_up
from instrument.binary.fatbin import Fatbin, Image
from instrument.support.damage import Damaged
from instrument.support.errors import InstrumentError

_WRAPPERS = ".nvFatBinSegment"  # what a program hands to CUDA: a magic number, then a pointer
_WRAPPER_MAGIC = struct.pack("<I", 0x466243B1)
_POINTER = struct.Struct("<Q")
_RELOCATION = struct.Struct("<QIIq")  # there can be millions, too many for pyelftools
_PAGE = 1 << 12


def embed(elf: Elf, section: Section, old: Fatbin, images: Sequence[Image]) -> bytes:
    new = fatbin.join(images, 0 if elf.is_relocatable else old.size)
    data, end = elf.data(section), old.start + old.size
    content = data[: old.start] + new + data[end:]

    def move(offset: int) -> int:
        # An instruction's relocation aims a few bytes before the fatbin that it means.
        return offset + len(new) - old.size if offset >= end - 8 else offset

    if elf.is_relocatable or len(new) == old.size:
        return sections.resize(
            elf, section, content, move, lambda s: sections.moved_extent(s, move)
        )
    return _move_to_new_segment(elf, section, old, content, move)


def _move_to_new_segment(
    elf: Elf, section: Section, old: Fatbin, content: bytes, move: Callable[[int], int]
) -> bytes:
    """Moves the section to the end of the file and of memory, since linked code cannot shift."""
    if elf.machine != "EM_X86_64" or elf.bits != 64:
        raise InstrumentError("a fatbin can grow only in a binary for x86-64", "link it again")
    output, base = bytearray(elf.content), section["sh_addr"]
    pointers = [
        (at, to - base) for at, to in _wrapper_pointers(elf) if 0 <= to - base < section.size
    ]
    if old.start not in (offset for _, offset in pointers):
        raise InstrumentError(
            "the new code is larger, and the program does not register this fatbin with the CUDA "
            "runtime, so its references to it cannot be found",
            "replace the code in the object, and link again",
        )
    loads = [each for each in elf.segments if each["p_type"] == "PT_LOAD"]
    if not loads:
        raise Damaged("it has no loadable segment")
    start, address = section.start, base
    is_already_last = start + section.size == len(output) and (
        (loads[-1]["p_offset"], loads[-1]["p_memsz"]) == (start, section.size)
    )
    if is_already_last:
        slot = loads[-1]
    else:
        slot = _free_segment_header(elf, loads[-1], output)
        start = round_up(len(output), _PAGE)
        address = round_up(max(each["p_vaddr"] + each["p_memsz"] for each in loads), _PAGE)
    if address + len(content) >= 1 << 63:
        raise Damaged("a segment lies outside memory")
    slot.write(output, p_type="PT_LOAD", p_flags=P_FLAGS.PF_R, p_offset=start, p_align=_PAGE)
    slot.write(
        output, p_vaddr=address, p_paddr=address, p_filesz=len(content), p_memsz=len(content)
    )
    section.write(output, sh_offset=start, sh_addr=address, sh_size=len(content))
    for position, offset in pointers:
        _POINTER.pack_into(output, position, address + move(offset))
    for symbol in sections.symbols_in(elf, section):
        offset, size = sections.moved_extent(symbol, move) or (0, 0)
        symbol.write(output, st_value=address + offset, st_size=size)
    return bytes(output[:start].ljust(start, b"\0") + content)


def _wrapper_pointers(elf: Elf) -> Iterator[tuple[int, int]]:
    """Yields the file offset of each wrapper's pointer, and the address that it holds."""
    addresses = set()
    for section in elf.named(_WRAPPERS):
        data = elf.data(section)
        for offset in range(8, len(data) - 7, 8):
            if data.startswith(_WRAPPER_MAGIC, offset - 8):
                addresses.add(section["sh_addr"] + offset)
                yield section.start + offset, _POINTER.unpack_from(data, offset)[0]
    for table in elf.sections:
        if table["sh_type"] == "SHT_RELA" and table.is_allocated:
            data = elf.data(table)[: table.size - table.size % _RELOCATION.size]
            for index, (place, _, symbol, addend) in enumerate(_RELOCATION.iter_unpack(data)):
                if place in addresses and not symbol:
                    yield table.start + index * _RELOCATION.size + 16, addend


def _free_segment_header(elf: Elf, last_load: Record, output: bytearray) -> Record:
    """Takes a note's header, which loading does not need, and puts it after the last load's."""
    notes = [each for each in elf.segments if each["p_type"] == "PT_NOTE"]
    if not notes:
        raise InstrumentError(
            "the new code is larger, and the file has no note segment to trade for room",
            "replace the code in the object, and link again",
        )
    repeated = {each["p_offset"] for each in elf.segments if each["p_type"] == "PT_GNU_PROPERTY"}
    note = max(notes, key=lambda each: each["p_offset"] in repeated)
    if note.position > last_load.position:
        return note
    size = note.layout.sizeof()
    output[note.position : last_load.position] = output[
        note.position + size : last_load.position + size
    ]
    return last_load
