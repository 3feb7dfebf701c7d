"""Prints a module for a compiler that is built on LLVM 21, as DPC++ is."""

from __future__ import annotations

import re

from instrument.ir.module import Module

_LIFETIME = "llvm.lifetime."
# Each only allows optimisations. A string is matched too, so that it is left as it is.
_NEW_ATTRIBUTES = re.compile(r'("[^"]*")| nocreateundeforpoison\b|, target_mem\d: \w+')
_NEW_FIELDS = re.compile(r'("[^"]*")|, (?:dataSize|atomGroup|atomRank|keyInstructions): \w+')
# The translator to SPIR-V takes the first item of a named list without looking.
_EMPTY_LIST = re.compile(r"![a-z][\w.]* = !\{\}")


def drop_lifetimes(module: Module) -> None:
    """Erases the lifetime markers, which lost an operand in LLVM 22 and only save stack."""
    markers = {each.name: each for each in module.functions if each.name.startswith(_LIFETIME)}
    for call in module.calls_to(markers):
        call.erase()
    for marker in markers.values():
        module.erase(marker)


def for_llvm_21(module: Module) -> str:
    drop_lifetimes(module)
    lines = str(module).split("\n")
    for index, line in enumerate(lines):
        if line.startswith("attributes #"):
            lines[index] = _NEW_ATTRIBUTES.sub(r"\1", line)
        elif _EMPTY_LIST.fullmatch(line):
            lines[index] = ""
        elif line.startswith("!"):
            lines[index] = _NEW_FIELDS.sub(r"\1", line)
    return "\n".join(lines)
