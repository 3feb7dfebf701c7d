"""Finds the local variables that stay in memory, and all the accesses to each."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field

from instrument import ir

_LARGEST_SLOT = 4096
_BULK = ("llvm.memcpy", "llvm.memmove", "llvm.memset")
_OFFSETS = ("getelementptr", "addrspacecast")
_CHOICES = ("phi", "select")


@dataclass(eq=False)
class Slot:
    """Variables that some pointer chooses among, as `std::max` does, laid end to end."""

    extents: dict[ir.Value, range] = field(default_factory=dict)
    size: int = 0
    granule: int = 4
    accesses: list[ir.Instruction] = field(default_factory=list)


class Slots:
    """Those of one function. `calls` holds the instructions that a variable escapes through."""

    def __init__(self, function: ir.Function, calls: Container[ir.Instruction]) -> None:
        self._function, self._calls = function, calls
        self._by_base: dict[ir.Value, Slot | None] = {}

    def at(self, pointer: ir.Value) -> Slot | None:
        """None unless it may lead to a variable, all of whose accesses are in view."""
        base = ir.decompose(self._function, pointer).base
        if base not in self._by_base:
            pointers = self._connected(base)
            self._by_base.update(dict.fromkeys([base, *pointers], self._study(pointers)))
        return self._by_base[base]

    def _connected(self, start: ir.Value) -> list[ir.Value]:
        """The variables that it may come from or be chosen with, and all that is made of those."""
        found = dict.fromkeys(self._variables_behind(start))
        pending = list(found)
        for pointer in pending:
            for user in self._function.users(pointer):
                if user.opcode in (*_OFFSETS, *_CHOICES) and user.value not in found:
                    others = self._variables_behind(user.value) if user.opcode in _CHOICES else []
                    fresh = [each for each in (user.value, *others) if each not in found]
                    found.update(dict.fromkeys(fresh))
                    pending += fresh
        return list(found)

    def _variables_behind(self, start: ir.Value) -> list[ir.Value]:
        variables, pending, seen = [], [start], {start}
        for pointer in pending:
            source = self._function.definition(pointer)
            if source and source.opcode == "alloca":
                variables.append(pointer)
            elif source and source.opcode in (*_OFFSETS, *_CHOICES):
                inputs = (each for each in source.operands if isinstance(each.type, ir.PointerType))
                pending += (fresh := [each for each in dict.fromkeys(inputs) if each not in seen])
                seen.update(fresh)
        return variables

    def _study(self, pointers: list[ir.Value]) -> Slot | None:
        slot = Slot()
        for pointer in pointers:
            source = self._function.definition(pointer)
            if source and source.opcode == "alloca":
                if source.operands or not source.element_type:
                    return None
                size = self._function.module.layout.size(source.element_type)
                slot.extents[pointer] = range(slot.size, slot.size + size)
                slot.size += size + -size % 4
            for user in self._function.users(pointer):
                if user.opcode in ("load", "store") or is_bulk(user):
                    width = size_of(user)
                    if not width or (user.opcode == "store" and user.operands[0] == pointer):
                        return None
                    slot.granule = min(slot.granule, width & -width)
                    slot.accesses.append(user)
                elif user.opcode == "insertvalue" or (
                    user in self._calls and user.callee != "vprintf"
                ):
                    return None
        return slot if 0 < slot.size <= _LARGEST_SLOT else None


def is_bulk(instruction: ir.Instruction) -> bool:
    return (instruction.callee or "").startswith(_BULK)


def size_of(access: ir.Instruction) -> int | None:
    if access.is_call:
        return access.arguments[2].as_int
    assert access.element_type
    return access.function.module.layout.store_size(access.element_type)
