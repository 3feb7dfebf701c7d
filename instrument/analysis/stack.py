"""Tells which stack slots are plain variables, which could live in registers."""

from __future__ import annotations

from dataclasses import dataclass

from instrument import ir
from instrument.analysis import address_spaces
from instrument.analysis.uses import PointerAccess, alloca_size, uses_of

PIN = "__instrument_pin"
"""A call of this function keeps a slot in memory while SROA runs."""
_NO_ACCESS = ("llvm.lifetime.", "llvm.invariant.", "llvm.assume", PIN)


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
