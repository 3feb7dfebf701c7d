"""Swaps an ELF section for content of another size, and keeps its symbols true."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from instrument.binary.elf import Elf, Section, Symbol, round_up
from instrument.support.errors import InstrumentError

Extent = tuple[int, int]
"""An offset in a section, and a size."""
Move = Callable[[int], int | None]
"""A map from an offset in the old content to that in the new, or None if it cannot be known."""

_STRUCTURAL = (
    *("SHT_SYMTAB", "SHT_DYNSYM", "SHT_STRTAB", "SHT_REL", "SHT_RELA", "SHT_RELR", "SHT_GROUP"),
    *("SHT_DYNAMIC", "SHT_HASH", "SHT_GNU_HASH", "SHT_SYMTAB_SHNDX"),
)
_MAX_ALIGNMENT = 1 << 21


def replaceable(elf: Elf) -> list[Section]:
    """Returns the sections that hold code or data, and not the file's own structure."""
    return [s for s in elf.sections if s.has_content and s["sh_type"] not in _STRUCTURAL]


def stale_symbols(elf: Elf) -> Iterator[tuple[Section, str]]:
    """Yields the signs that a tool has resized a section and left its symbols alone."""
    sized = defaultdict(list)
    for symbol in elf.symbols:
        if (
            symbol.section
            and symbol.section.has_content
            and symbol.size
            and symbol.type != "STT_TLS"
        ):
            sized[symbol.section.index].append(symbol)
    for index, symbols in sized.items():
        section, last = elf.sections[index], max(symbols, key=lambda each: each.offset + each.size)
        end = last.offset + last.size
        # Elsewhere, bytes that no symbol covers are normal: padding, literals, stripped code.
        is_all_named = not section.is_allocated or last.name.startswith("__OpenCL_")
        rest = elf.data(section)[max(end, 0) :]
        if end > section.size or (is_all_named and rest.strip(b"\0")):
            problem = f"the symbol {last.name} ends at byte {end:,} of {section.name}"
            yield section, f"{problem}, which has {section.size:,}: its size is stale"


def swap(elf: Elf, name: str, content: bytes, given: Mapping[str, Extent]) -> bytes:
    section = _choose(elf, name)
    own = symbols_in(elf, section)
    for symbol, (offset, size) in given.items():
        if symbol not in {each.name for each in own}:
            raise InstrumentError(f"the section {name} has no symbol {symbol}")
        if offset + size > len(content):
            raise InstrumentError(
                f"{symbol} would end past the new {name}, at byte {offset + size}"
            )
    _check_size(elf, section, len(content))
    move = _follow_edit(elf.data(section), content)
    is_stale = any(each.index == section.index for each, _ in stale_symbols(elf))
    is_alone = len({(each.offset, each.size) for each in own if each.size}) == 1

    def extent(symbol: Symbol) -> Extent | None:
        if symbol.name in given:
            return given[symbol.name]
        if is_stale and symbol.size:
            return (0, len(content)) if is_alone and not symbol.offset else None
        return moved_extent(symbol, move)

    if unknown := list(dict.fromkeys(each.name for each in own if not extent(each))):
        raise InstrumentError(
            f"it is not clear where these symbols lie in the new {name}: {', '.join(unknown)}",
            "give each as --symbol NAME=OFFSET:SIZE",
        )
    moved = (each.name for each in own if (extent(each) or (0,))[0] != each.offset)
    if _segments_holding(elf, section) and (names := ", ".join(dict.fromkeys(moved))):
        raise InstrumentError(
            f"{name} is loaded into memory, so {names} cannot move: "
            "code and kernel descriptors hold the old addresses",
            "pad the new content so that each symbol starts where it did, or link the binary again",
        )
    return resize(elf, section, content, move, extent)


def _choose(elf: Elf, name: str) -> Section:
    found = [each for each in replaceable(elf) if each.name == name]
    if len(found) > 1:
        raise InstrumentError(f"there are {len(found)} sections named {name}")
    if not found:
        names = [each.name for each in replaceable(elf)]
        raise InstrumentError(
            f"there is no section {name} that can be replaced", f"choose from {', '.join(names)}"
        )
    return found[0]


def _segments_holding(elf: Elf, section: Section) -> list[str]:
    return [
        each["p_type"]
        for each in elf.segments
        if each["p_offset"] <= section.start < each["p_offset"] + each["p_filesz"]
    ]


def _check_size(elf: Elf, section: Section, size: int) -> None:
    if size == section.size:
        return
    sizes = f"from {section.size:,} to {size:,} bytes"
    segments = _segments_holding(elf, section)
    if segments and (size > section.size or set(segments) != {"PT_LOAD"}):
        raise InstrumentError(
            f"{section.name} is loaded into memory, so it cannot go {sizes}: "
            "the addresses and sizes that refer to it and to what follows would be wrong",
            "link the binary again",
        )
    for each in elf.sections:
        if (
            each["sh_type"] in ("SHT_REL", "SHT_RELA")
            and each["sh_info"] == section.index
            and each.size
        ):
            raise InstrumentError(
                f"{section.name} cannot go {sizes}: {each.name} patches places in its old content"
            )


def _follow_edit(old: bytes, new: bytes) -> Move:
    """Returns a move that keeps offsets before the first change, and shifts those after all."""
    growth, shorter = len(new) - len(old), min(len(old), len(new))
    same_start = _same_start(old, new)
    same_end = _same_start(old[::-1], new[::-1])
    # Where bytes repeat, an insertion or deletion could have been made anywhere among them.
    first = min(same_start, shorter - same_end)
    last = max(len(old) - same_end, same_start + len(old) - shorter)

    def move(offset: int) -> int | None:
        if offset == 0 or offset < first or not growth:
            return offset
        return offset + growth if offset == len(old) or offset > last else None

    return move


def _same_start(one: bytes, other: bytes) -> int:
    sizes = range(1, len(one) + 1)
    return bisect.bisect_left(sizes, True, key=lambda size: not other.startswith(one[:size]))


def symbols_in(elf: Elf, section: Section) -> list[Symbol]:
    return [each for each in elf.symbols if each.section is section]


def moved_extent(symbol: Symbol, move: Move) -> Extent | None:
    if symbol.type == "STT_SECTION":
        return symbol.offset, symbol.size
    start, end = move(symbol.offset), move(symbol.offset + symbol.size)
    return None if start is None or end is None else (start, end - start)


def resize(
    elf: Elf,
    section: Section,
    content: bytes,
    move: Move,
    extent: Callable[[Symbol], Extent | None],
) -> bytes:
    """Returns the file with the section's new content. What follows it moves to make room."""
    output = bytearray(elf.content)
    for symbol in symbols_in(elf, section):
        offset, size = extent(symbol) or (symbol.offset, symbol.size)
        symbol.write(output, st_value=symbol["st_value"] - symbol.offset + offset, st_size=size)
    if len(content) != section.size:
        _move_references(elf, section, move, output)
    section.write(output, sh_size=len(content))
    end, growth = section.start + section.size, len(content) - section.size
    shift = 0 if _segments_holding(elf, section) else _shift_rest(elf, section, growth, output)
    output[section.start : end] = content.ljust(section.size + shift, b"\0")
    return bytes(output)


def _move_references(elf: Elf, section: Section, move: Move, output: bytearray) -> None:
    """Corrects the relocations that reach into the section by an offset from its start."""
    for table in elf.sections:
        symbols = elf.symbol_tables.get(table["sh_link"], ())
        if table["sh_type"] not in ("SHT_REL", "SHT_RELA") or not symbols:
            continue
        has_addends = table["sh_type"] == "SHT_RELA"
        for entry in elf.entries(
            table, elf.layouts.Elf_Rela if has_addends else elf.layouts.Elf_Rel
        ):
            symbol = symbols[entry["r_info_sym"]] if entry["r_info_sym"] < len(symbols) else None
            if not symbol or symbol.section is not section or symbol.type != "STT_SECTION":
                continue
            target = move(entry["r_addend"]) if has_addends else None
            if target is None:
                raise InstrumentError(
                    f"{section.name} cannot change its size: {table.name} refers to a place in it "
                    "whose new offset is not clear"
                )
            entry.write(output, r_addend=target)


def _shift_rest(elf: Elf, section: Section, growth: int, output: bytearray) -> int:
    """Moves the offsets of all that follows, by as little as keeps its alignment."""
    end, header = section.start + section.size, elf.header
    later = [
        each
        for each in elf.sections[1:]
        if (each.start, bool(each.size), each.index)
        > (section.start, bool(section.size), section.index)
        and each.start >= end
    ]
    segments = [each for each in elf.segments if each["p_offset"] >= end]
    tables = {key: header[key] for key in ("e_shoff", "e_phoff") if header[key] >= end}
    alignments: Sequence[int] = [
        *(math.gcd(each["sh_addralign"] or 1, each.start) for each in later),
        *(each["p_align"] for each in segments),
        *(math.gcd(elf.bits // 8, offset) for offset in tables.values()),
    ]
    shift = round_up(growth, min(max([1, *alignments]), _MAX_ALIGNMENT))
    for each in later:
        each.write(output, sh_offset=each.start + shift)
    for segment in segments:
        segment.write(output, p_offset=segment["p_offset"] + shift)
    header.write(output, **{key: offset + shift for key, offset in tables.items()})
    return shift
