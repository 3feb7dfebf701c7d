"""Keeps lifted computations in the blocks where their compiler put them.

LLVM sinks a value to the block that uses it. All of its operands then stay live in its place,
which takes registers that the original did not need.
"""

from __future__ import annotations

from collections.abc import Sequence

from instrument import ir
from instrument.ptx.nodes import CONSTRAINTS, BasicBlock

_MARK = "instrument.anchored"
_FREE = ("load", "member", "cast", "fixed")


def mark(blocks: Sequence[BasicBlock], empty_metadata: str) -> None:
    """Marks each computation that only later blocks use."""
    for block in blocks:
        used = {each for node in block.nodes for each in node.arguments}
        for node in block.nodes:
            is_computed = node.arguments and not node.has_effect and node.opcode not in _FREE
            if is_computed and node not in used and node.type in CONSTRAINTS and node.form:
                node.form += f", !{_MARK} {empty_metadata}"


def add(module: ir.Module) -> None:
    """Gives each marked value a use in its own block. Tools would take that for the program's."""
    for function in module.definitions:
        for instruction in function.instructions if _MARK in str(function) else ():
            if _MARK in instruction.text and (constraint := CONSTRAINTS.get(str(instruction.type))):
                ir.Builder.after(instruction).emit(
                    f'call void asm sideeffect "", "{constraint}"({instruction.value}) '
                    "nounwind willreturn memory(inaccessiblemem: readwrite)"
                )
