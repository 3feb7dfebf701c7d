"""Reads operands of inline PTX that sites do not give, where they are plain inputs or numbers."""

from __future__ import annotations

import re
from collections.abc import Sequence

from instrument import Site, ir

from .program import i32


def operands_of(site: Site, siblings: Sequence[Site]) -> list[str]:
    """The operands as written. `siblings` are the sites of the same function."""
    assert site.instruction.assembly
    same = (site.instruction, site.operation, site.kind)
    position = [s for s in siblings if (s.instruction, s.operation, s.kind) == same].index(site)
    pattern = rf"(?<![\w.]){re.escape(site.operation)}(?![\w.:])([^;]*)"
    found = re.findall(pattern, site.instruction.assembly.template)
    return [each.strip() for each in found[position].split(",")] if position < len(found) else []


def value_of(call: ir.Instruction, operand: str) -> ir.Value | None:
    """None for a register that the statement itself declares or computes."""
    assert call.assembly
    if re.fullmatch(r"-?(0|[1-9]\d*|0[xX][\da-fA-F]+)U?", operand):
        return i32(int(operand.removesuffix("U"), 0))
    if not re.fullmatch(r"\$\d+", operand):
        return None
    inputs = [each for each in call.assembly.constraints if each[0] not in "=~"]
    index = int(operand[1:]) - sum(each[0] == "=" for each in call.assembly.constraints)
    if index < 0:  # an output, which has a value only if it is tied to an input
        return call.arguments[inputs.index(operand[1:])] if operand[1:] in inputs else None
    return call.arguments[index]
