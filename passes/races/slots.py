"""Finds the local variables that stay in memory, and all the accesses to each."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from instrument import ir
from instrument.analysis import PointerUses, alloca_size, closure, roots, uses_of

_LARGEST_SLOT = 4096


@dataclass(eq=False)
class Slot:
    """Variables that some pointer chooses among, as `std::max` does, laid end to end."""

    extents: dict[ir.Value, range] = field(default_factory=dict)
    size: int = 0
    granule: int = 4
    accesses: list[ir.Instruction] = field(default_factory=list)


class Slots:
    """The local variables of one function. They escape through the instructions in `calls`."""

    def __init__(self, function: ir.Function, calls: Container[ir.Instruction]) -> None:
        self._function, self._calls = function, calls
        self._uses: dict[ir.Instruction, PointerUses] = {}
        self._by_base: dict[ir.Value, Slot | None] = {}

    def at(self, pointer: ir.Value) -> Slot | None:
        """Returns None unless it may lead to a variable, all of whose accesses are in view."""
        base = ir.decompose(self._function, pointer).base
        if base not in self._by_base:
            allocas = closure(self._allocas_behind(base), self._chosen_with)
            made = (each for alloca in allocas for each in (alloca, *self._uses[alloca].derived))
            pointers = [base, *(each.value for each in made)]
            self._by_base.update(dict.fromkeys(pointers, self._lay_out(list(allocas))))
        return self._by_base[base]

    def _allocas_behind(self, pointer: ir.Value) -> list[ir.Instruction]:
        found = map(self._function.definition, roots(self._function, pointer))
        return [each for each in found if each and each.opcode == "alloca"]

    def _chosen_with(self, alloca: ir.Instruction) -> Iterator[ir.Instruction]:
        uses = self._uses[alloca] = uses_of(self._function, alloca.value)
        for choice in (each for each in uses.derived if each.opcode in ("phi", "select")):
            yield from self._allocas_behind(choice.value)

    def _lay_out(self, allocas: list[ir.Instruction]) -> Slot | None:
        slot = Slot()
        for alloca in allocas:
            uses, size = self._uses[alloca], alloca_size(alloca) or 0
            if alloca.operands or any(map(self._is_escape, uses.others)):
                return None
            slot.extents[alloca.value] = range(slot.size, slot.size + size)
            slot.size += size + -size % 4
            for access in uses.accesses:
                if not access.size:
                    return None
                slot.granule = min(slot.granule, access.size & -access.size)
                slot.accesses.append(access.instruction)
        return slot if 0 < slot.size <= _LARGEST_SLOT else None

    def _is_escape(self, user: ir.Instruction) -> bool:
        is_call = user in self._calls and user.callee != "vprintf"
        return is_call or user.opcode in ("store", "insertvalue")
