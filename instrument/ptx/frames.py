"""Takes a function's stack frame apart, into the variables of its source.

Compilers that build on LLVM put all of them in one array, whose address is in `%SP` and `%SPL`.
They add a constant to that only to give the address of a variable, so each such constant is where
one starts. Tools then see an access that leaves one variable for the next.
"""

from __future__ import annotations

import bisect
import math
from dataclasses import replace

from instrument.ptx.body import Body, Statement, names_in
from instrument.ptx.instructions import addresses, types, vector_length
from instrument.ptx.syntax import Arithmetic, Memory, Name, Number, Operand, Operation

_DEPOT = "__local_depot"
_POINTERS = frozenset(["%SP", "%SPL"])


def split_frame(body: Body) -> None:
    """Changes nothing if the frame's address is used in any other way."""
    depots = [name for name in body.variables if name.startswith(_DEPOT)]
    if len(depots) != 1:
        return
    frame, names = body.variables[depots[0]], _POINTERS | {*depots}
    statements = (each for block in body.blocks for each in block.statements)
    users = [s for s in statements if not names.isdisjoint(names_in(s.operation.operands))]
    setting_up = {each for each in users if {*names_in(each.operation.operands)} <= names}
    setting_up = {each for each in setting_up if each.operation.opcode in ("mov", "cvta")}
    uses = {each: _use(each.operation) for each in users if each not in setting_up}
    known = {each: use for each, use in uses.items() if use and 0 <= use[1] < frame.size}
    if len(known) < len(uses) or frame.dimensions != (frame.size,):
        return
    starts = sorted({0, *(at for s, (_, at) in known.items() if s.operation.opcode == "add")})
    # An access that needs more alignment than the variable before it has is to another variable.
    for at, size in sorted((at, _size(each.operation)) for each, (_, at) in known.items()):
        if starts[bisect.bisect(starts, at) - 1] % size and not at % size:
            bisect.insort(starts, at)
    for start, end in zip(starts, [*starts[1:], frame.size], strict=True):
        alignment = math.gcd(start, frame.alignment)
        piece = replace(frame, dimensions=(end - start,), alignment=alignment)
        body.variables[f"{_DEPOT}#{start}"] = piece
    for statement, (index, offset) in known.items():
        start = starts[bisect.bisect(starts, offset) - 1]
        _redirect(statement, index, Name(f"{_DEPOT}#{start}"), offset - start)


def _size(operation: Operation) -> int:
    """Returns how many bytes an access moves, which is the alignment that it needs, or else 1."""
    named = types(operation) if addresses(operation) else ()
    return max(1, named[-1].bits // 8 * vector_length(operation)) if named else 1


def _use(operation: Operation) -> tuple[int, int] | None:
    """Returns which operand is an address in the frame, and how far into the frame that is."""
    if sum(each in _POINTERS for each in names_in(operation.operands)) != 1:
        return None
    for index, operand in enumerate(operation.operands):
        match operand, operation.mnemonic, operation.operands[1:]:
            case Name(), "add.u64" | "add.u32", [Name(base), Number(int(at))] if base in _POINTERS:
                return 1, at
            case Memory([Arithmetic("+", Name(base), Number(int(at)))]), _, _ if base in _POINTERS:
                return index, at
            case Memory([Name(base)]), _, _ if base in _POINTERS:
                return index, 0
    return None


def _redirect(statement: Statement, index: int, variable: Name, offset: int) -> None:
    old = statement.operation
    operands: list[Operand] = list(old.operands)
    if old.opcode == "add":
        statement.operation = replace(old, opcode="mov", operands=(operands[0], variable))
    else:
        operands[index] = Memory((Arithmetic("+", variable, Number(offset)),))
        statement.operation = replace(old, operands=tuple(operands))
