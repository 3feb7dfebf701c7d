"""Follows a pointer back to its roots, which LLVM calls its underlying objects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from instrument import ir

DERIVING = ("getelementptr", "addrspacecast", "bitcast", "freeze", "phi", "select")
"""The opcodes whose result points into the same object as an operand."""


def is_null(pointer: ir.Value) -> bool:
    """Returns whether the value is a constant that points to no object."""
    return pointer.text in ("null", "undef", "poison", "zeroinitializer")


def sources(
    instruction: ir.Instruction, *, through_integers: bool = False, through_mapa: bool = False
) -> Sequence[ir.Value]:
    """Returns the pointers that an instruction's result is directly derived from.

    `through_integers` also follows `ptrtoint` and `inttoptr`. `through_mapa` takes a pointer into
    another block's shared memory for one into the same variable of this block.
    """
    opcode = instruction.opcode
    if opcode in ("phi", "select"):
        return instruction.operands[1:] if opcode == "select" else instruction.operands
    if (
        opcode in DERIVING
        or (through_integers and opcode in ("ptrtoint", "inttoptr"))
        or (through_mapa and (instruction.callee or "").startswith("llvm.nvvm.mapa"))
    ):
        return instruction.operands[:1]
    return ()


def roots(
    function: ir.Function,
    pointer: ir.Value,
    *,
    through_integers: bool = False,
    through_mapa: bool = False,
    stop_at: Callable[[ir.Value], bool] = lambda _: False,
) -> Iterator[ir.Value]:
    """Yields, once each, the values with no `sources` that a pointer may be derived from.

    A value for which `stop_at` holds is a root too.
    """
    pending, seen = [pointer], {pointer}
    while pending:
        value = pending.pop()
        source = None if stop_at(value) else function.definition(value)
        earlier = source and sources(
            source, through_integers=through_integers, through_mapa=through_mapa
        )
        if not earlier:
            yield value
            continue
        pending += (each for each in dict.fromkeys(earlier) if each not in seen)
        seen.update(earlier)
