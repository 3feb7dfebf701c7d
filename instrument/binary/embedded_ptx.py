"""Recovers the PTX that ptxas copies into a cubin with line info, and restores its source lines.

The copy has an empty line for each `.loc`, `.file`, comment and line of debug data. One table maps
machine code to lines of that copy, and another maps it to source lines, so we join the two.
The tables have no columns, and no rows for an instruction that ptxas merged or removed, which takes
the line of one like it. Of adjacent copies of one inlined line, they name only the first's callers.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from instrument.binary import line_table
from instrument.binary.elf import MAX_NAME_BYTES, Elf, Section
from instrument.support.damage import Damaged

_TEXT = ".nv_debug_ptx_txt"
MAX_CALLERS = 128
"""A deeper stack keeps this many outermost frames, and its innermost."""
_FRESH = 1000
_DEBUG_SECTION = re.compile(r"^\.section\s+\.debug_(\w+)\s*+\{([^{}]*+)\}", re.MULTILINE)
_DEBUG_TARGET = re.compile(r"^(\.target\b.{0,80}?),\s*debug\b", re.MULTILINE)
_INSTRUCTION = re.compile(r"[{\s]*+(?:@!?[%\w$]++\s++)?([a-z][\w.:]*+)(?:[\s;]|$)")
_BASE = re.compile(r"\[\s*+([%\w$]++)")
_TRITON_READ = re.compile(r"(?:@\S++ )?(?:ld|atom)\.\S++ ([^\[]{1,400})\[ %")
_TRITON_DEFAULT = re.compile(r"mov\.u\d++ (%\w++), ")
_QUOTABLE = str.maketrans('"\n\r', "___")


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    """The name of the inlined function. It is empty for the outermost frame."""


Stack = tuple[Frame, ...]
"""The source line of an instruction, after the lines of the calls that it was inlined at."""
Evidence = dict[int, Counter[Stack]]
"""The stacks of the machine code that came from each line of PTX."""


def embedded_ptx(elf: Elf) -> list[str]:
    """Returns the PTX of each module that went into a cubin with line info."""
    sections = [each for each in elf.sections if each.name.startswith(_TEXT)]
    if sum(each.size for each in sections) > len(elf.content):
        raise Damaged("its copies of PTX overlap")
    if not sections:
        return []
    sources = _sequences(elf, ".debug_line")
    code = defaultdict(list)
    for key, sequence in _sequences(elf, ".nv_debug_line_sass").items():
        if key in sources:
            code[sequence.files.get(1, _TEXT)].append((sequence, sources[key]))
    names = b"".join(map(elf.data, elf.named(".debug_str")))
    modules = []
    for section in sections:
        text = elf.data(section).replace(b"\0", b"\n").decode(errors="replace")
        evidence: Evidence = defaultdict(Counter)
        name_at = functools.cache(functools.partial(_name, names))
        for ptx, source in code.pop(section.name, ()):
            for line, stack, weight in _join(ptx, source, name_at):
                evidence[line - 1][stack] += weight
        modules.append(_restore(text, evidence))
        # nvlink joins the modules' names, but leaves each offset as it was.
        own = (found[2] for found in _DEBUG_SECTION.finditer(text) if found[1] == "str")
        names = names.split(b"\0", sum(each.count(":") for each in own))[-1]
    return modules


def _name(names: bytes, start: int) -> str:
    return names[start : start + MAX_NAME_BYTES].partition(b"\0")[0].decode(errors="replace")


def _sequences(elf: Elf, name: str) -> dict[tuple[int, int], line_table.Sequence]:
    """Returns a table's sequences by symbol and offset, without those of discarded functions."""
    found = {}
    for section in elf.named(name)[:1]:
        places = dict(_relocations(elf, section))
        for each in line_table.sequences(elf.data(section)):
            if each.rows and each.address_at in places:
                symbol, addend = places[each.address_at]
                found[symbol, addend + each.rows[0].address] = each
    return found


def _relocations(elf: Elf, section: Section) -> Iterator[tuple[int, tuple[int, int]]]:
    for prefix, layout in (".rel", elf.layouts.Elf_Rel), (".rela", elf.layouts.Elf_Rela):
        for table in elf.named(prefix + section.name)[:1]:
            for each in elf.entries(table, layout):
                yield each["r_offset"], (each["r_info_sym"], each.fields.get("r_addend", 0))


def _join(
    ptx: line_table.Sequence, source: line_table.Sequence, name_at: Callable[[int], str]
) -> Iterator[tuple[int, Stack, int]]:
    stacks: list[Stack] = []
    for row in source.rows:
        if row.caller > len(stacks):
            raise Damaged("its line table has an inlined call with no caller")
        callers = stacks[row.caller - 1][:MAX_CALLERS] if row.caller else ()
        name = name_at(row.function) if callers else ""
        stacks.append((*callers, Frame(source.files.get(row.file, ""), max(row.line, 0), name)))
    addresses = [row.address for row in source.rows]
    for row in ptx.rows:
        index = max(bisect.bisect_right(addresses, row.address) - 1, 0)
        # ptxas adds no row while the innermost line stays, so an older row's callers may be stale.
        yield row.line, stacks[index], _FRESH if addresses[index] == row.address else 1


def _instructions(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Yields the number and opcode of each line that starts an instruction."""
    is_at_start = False
    for number, line in enumerate(lines):
        if is_at_start and (found := _INSTRUCTION.match(line)):
            yield number, found[1]
        if code := line.partition("//")[0].rstrip():
            is_at_start = code.endswith((";", "{", "}", ":", "*/"))


def _stacks(lines: list[str], evidence: Evidence) -> dict[int, Stack]:
    """Returns the stack of each instruction, by the number of its line."""
    known: dict[int, Stack] = {}
    # No `.loc` stood between the lines of a paragraph, so they share one stack.
    for _, group in itertools.groupby(range(len(lines)), key=lambda number: not lines[number]):
        paragraph, votes = list(group), Counter[Stack]()
        for number in paragraph:
            votes.update(evidence.get(number, ()))
        if votes:
            known |= dict.fromkeys(paragraph, votes.most_common(1)[0][0])
    stacks: dict[int, Stack] = {}
    alike: dict[tuple[str, str], Stack] = {}
    early: dict[int, tuple[str, str]] = {}
    last: Stack = ()
    opcodes = dict(_instructions(lines))
    for number, line in enumerate(lines):
        base = _BASE.search(line)
        access = (opcodes.get(number, ""), base[1]) if base else None
        if access and number in evidence:
            own, weight = evidence[number].most_common(1)[0]
            if weight >= _FRESH or own[-1] != known[number][-1]:
                known[number] = own
        if number in known:
            last = known[number]
        if access and number in known:
            alike[access] = last
        elif access and access not in alike:
            early[number] = access
        if number in opcodes and last:
            stacks[number] = alike.get(access, last) if access else last
    return stacks | {n: alike[each] for n, each in early.items() if n in stacks and each in alike}


def _lines_counted_on(lines: list[str], number: int) -> int:
    """Returns how far the line of one of Triton's reads is past its true one.

    Its asm statement first sets the read's results, and newer LLVM counts each as a source line.
    """
    read = _TRITON_READ.match(lines[number])
    results = re.findall(r"%\w+", read[1]) if read else []
    count = 0
    for _ in results:
        has_loc = number > 1 and not lines[number - 1]
        number -= 1 + has_loc
        default = _TRITON_DEFAULT.match(lines[max(number, 0)])
        if not default or default[1] not in results:
            return 0
        count += has_loc
    return count


def _restore(text: str, evidence: Evidence) -> str:
    text = _DEBUG_TARGET.sub(r"\1", _DEBUG_SECTION.sub(lambda m: "\n" * m[0].count("\n"), text))
    lines = text.split("\n")
    files: dict[str, int] = {}
    functions: dict[str, int] = {}
    last: Stack = ()
    stacks = _stacks(lines, evidence)
    for number, (*callers, own) in stacks.items():
        line = max(own.line - _lines_counted_on(lines, number), 0)
        stacks[number] = (*callers, own._replace(line=line))
    for number, stack in stacks.items():
        if stack != last:
            lines[number] = "".join(_locs(stack, files, functions)) + lines[number]
        last = stack
    for file, number in files.items():
        lines.append(f'.file {number} "{file.translate(_QUOTABLE)}"')
    if functions:
        lines.append(".section .debug_str\n{")
        for name, number in functions.items():
            lines += f"$L__info_string{number}:", ".b8 " + ",".join(map(str, [*name.encode(), 0]))
        lines.append("}")
    return "\n".join(lines) + "\n"


def _locs(stack: Stack, files: dict[str, int], functions: dict[str, int]) -> Iterator[str]:
    """Yields a `.loc` for each frame, and numbers the files and functions that they name."""
    caller = ""
    for frame in stack:
        place = f"{files.setdefault(frame.file, len(files) + 1)} {frame.line} 0"
        if caller:
            name = functions.setdefault(frame.function, len(functions))
            yield f".loc {place}, function_name $L__info_string{name}, inlined_at {caller}\n"
        else:
            yield f".loc {place}\n"
        caller = place
