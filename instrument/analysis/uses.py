"""Follows a pointer forward, to the accesses and other uses of its object."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from instrument import ir
from instrument.analysis import address_spaces
from instrument.analysis.pointers import DERIVING

PIN = "__instrument_pin"
"""A call of this function keeps a slot in memory while SROA runs."""
_NO_ACCESS = ("llvm.lifetime.", "llvm.invariant.", "llvm.assume", PIN)


@dataclass(frozen=True)
class PointerAccess:
    """A load, a store, or one side of a `memcpy`, `memmove` or `memset`."""

    instruction: ir.Instruction
    operand: int
    """The position of its pointer among the instruction's operands."""
    is_write: bool
    size: int | None
    offset: int
    """The constant part of its distance from the object's start."""
    is_indexed: bool
    """Whether the distance also depends on a variable index, a phi or a select."""

    @property
    def pointer(self) -> ir.Value:
        return self.instruction.operands[self.operand]

    def is_within(self, size: int) -> bool:
        """Returns whether it is at a constant place inside an object of this size."""
        is_constant = not self.is_indexed and self.size is not None
        return is_constant and 0 <= self.offset <= size - (self.size or 0)


@dataclass
class PointerUses:
    """All that a function does with the pointers into one object, nearest first."""

    derived: list[ir.Instruction] = field(default_factory=list)
    """The instructions that make further pointers into it."""
    accesses: list[PointerAccess] = field(default_factory=list)
    others: list[ir.Instruction] = field(default_factory=list)
    """All other users, such as calls, atomics, lifetime markers and stores of the address."""


def uses_of(
    function: ir.Function, start: ir.Value, through: Container[str] = DERIVING
) -> PointerUses:
    """Finds the uses of a local pointer, and of those that the opcodes `through` derive from it."""
    uses, pending, seen = PointerUses(), [(start, 0, False)], {start}
    for pointer, offset, is_indexed in pending:
        for user in function.users(pointer):
            if user.opcode not in through:
                accesses = [
                    PointerAccess(user, operand, is_write, access_size(user), offset, is_indexed)
                    for operand, is_write in _accessed_operands(user)
                    if user.operands[operand] == pointer
                ]
                uses.accesses += accesses
                if not accesses or (user.opcode == "store" and user.operands[0] == pointer):
                    uses.others.append(user)
            elif user.value not in seen:
                seen.add(user.value)
                uses.derived.append(user)
                step = ir.step_of(user) if user.opcode == "getelementptr" else ir.Address(pointer)
                varies = is_indexed or bool(step.terms) or user.opcode in ("phi", "select")
                pending.append((user.value, offset + step.constant, varies))
    return uses


@dataclass(frozen=True)
class SlotUses:
    """The accesses to a stack slot, and whether its address goes anywhere else."""

    size: int | None
    accesses: list[PointerAccess]
    escapes: bool

    @property
    def is_plain_variable(self) -> bool:
        """Whether it is only accessed at fixed places inside it."""
        return not self.escapes and all(map(self.is_fixed, self.accesses))

    def is_fixed(self, access: PointerAccess) -> bool:
        return access.is_within(self.size or 0)


def slot_uses(alloca: ir.Instruction) -> SlotUses:
    numbering = address_spaces.of(alloca.function.module)
    # HIP and SYCL use each variable through a generic pointer.
    casts = () if numbering.stack == numbering.generic else ("addrspacecast",)
    uses = uses_of(alloca.function, alloca.value, through=("getelementptr", *casts))
    escapes = not all((each.callee or "").startswith(_NO_ACCESS) for each in uses.others)
    return SlotUses(alloca_size(alloca), uses.accesses, escapes)


def _accessed_operands(user: ir.Instruction) -> Iterator[tuple[int, bool]]:
    """Yields the position of each operand that may be an address, and whether it is written."""
    if user.opcode == "load":
        yield 0, False
    elif user.opcode == "store":
        yield 1, True
    elif is_bulk(user):
        yield from ((1, False), (0, True))


def is_bulk(instruction: ir.Instruction) -> bool:
    """Returns whether the instruction is a `memcpy`, `memmove` or `memset`."""
    return (instruction.callee or "").startswith(("llvm.memcpy.", "llvm.memmove.", "llvm.memset."))


def access_size(access: ir.Instruction) -> int | None:
    """Returns the bytes that a load, store or bulk operation touches, if that is constant."""
    if access.is_call:
        return access.arguments[2].as_int
    assert access.element_type
    return access.function.module.layout.store_size(access.element_type)


def alloca_size(alloca: ir.Instruction) -> int | None:
    """Returns the bytes of a stack slot, if that is constant."""
    assert alloca.element_type
    count = alloca.operands[0].as_int if alloca.operands else 1
    each = alloca.function.module.layout.size(alloca.element_type)
    return None if count is None else count * each
