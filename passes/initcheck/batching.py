"""Expands markers in optimised code, with one branch for each run of them.

A branch after each load would make a thread wait for it before starting the next. So the loads of
a run go first, then one test of all their values, and then whatever uses them.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from instrument import ir
from instrument.analysis import GLOBAL_SPACE, SHARED_SPACE

from ..demand import is_pure
from .expansion import MOST_WORDS, Expander
from .markers import Detail, Marker, Piece, is_marker_name

_IMMOVABLE = ("phi", "alloca", "atomicrmw", "cmpxchg", "fence", "va_arg")


def expand_markers(module: ir.Module) -> None:
    for function in module.definitions:
        if any(map(is_marker_name, function.mentioned_symbols())):
            expander = Expander(function)
            for block in list(function.blocks):
                start = block.first
                while start and (batch := _next_batch(start)):
                    start = _delay(batch)
                    expander.expand(batch.markers, start)


@dataclass
class _Batch:
    end: ir.Instruction
    """The test goes before this."""
    markers: list[ir.Instruction] = field(default_factory=list)
    delayed: list[ir.Instruction] = field(default_factory=list)
    """What must wait for the test, in order."""


def _next_batch(start: ir.Instruction) -> _Batch | None:
    batch = _Batch(start)
    while not is_marker_name(batch.end.callee):
        if not batch.end.next:
            return None
        batch.end = batch.end.next
    unchecked: set[str] = set()
    stored: set[str] = set()  # the spaces that delayed instructions write
    words = 0
    while following := (instruction := batch.end).next:
        if not _may_move(instruction):
            break
        waits = any(operand.text in unchecked for operand in instruction.operands)
        if is_marker_name(instruction.callee):
            marker = Marker.of(instruction)
            spaces = _spaces_of_marker(marker)
            if not waits:
                words += sum(-(-_size(instruction, piece) // 4) for piece in marker.pieces)
            is_full = words > MOST_WORDS and bool(batch.markers)
            if marker.is_read and (waits or is_full or spaces & stored):
                break
            waits |= is_full
            if waits:
                stored |= spaces
            else:
                batch.markers.append(instruction)
                unchecked.update(filter(None, [instruction.reference]))
        elif instruction.opcode == "load":
            if waits or _spaces(instruction, instruction.operands[0]) & stored:
                break
        elif instruction.opcode == "store" and unchecked:
            waits = True
            stored |= _spaces(instruction, instruction.operands[1])
        if waits:
            batch.delayed.append(instruction)
            unchecked.update(filter(None, [instruction.reference]))
        batch.end = following
    return batch


def _may_move(instruction: ir.Instruction) -> bool:
    if instruction.opcode in ("load", "store"):
        return not instruction.ordering and "volatile" not in instruction.flags
    if not instruction.is_call:
        return instruction.opcode not in _IMMOVABLE
    return is_pure(instruction) or is_marker_name(instruction.callee)


def _spaces(instruction: ir.Instruction, pointer: ir.Value) -> set[str]:
    function = instruction.function
    base = ir.decompose(function, pointer).base
    if ir.PointerType(SHARED_SPACE) in (base.type, pointer.type):
        return {"shared"}
    if ir.PointerType(GLOBAL_SPACE) in (base.type, pointer.type):
        return {"global"}
    if function.is_kernel and any(
        each.reference == base.text and not each.by_value for each in function.parameters
    ):
        return {"global"}
    return {"global", "shared"}


def _spaces_of_marker(marker: Marker) -> set[str]:
    flags = {"global": Detail.GLOBAL, "shared": Detail.SHARED}
    return {space for space, flag in flags.items() if marker.detail & flag}


def _size(call: ir.Instruction, piece: Piece) -> int:
    return call.function.module.layout.store_size(piece.value.type)


def _delay(batch: _Batch) -> ir.Instruction:
    """Returns the instruction that the test goes before."""
    assert batch.end.block
    texts = [each.text for each in batch.delayed]
    for instruction in batch.delayed:
        instruction.erase()
    moved = [batch.end.block.insert(text, batch.end) for text in texts]
    return moved[0] if moved else batch.end
