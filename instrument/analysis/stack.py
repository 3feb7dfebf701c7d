"""How a function uses one of its stack slots."""

from __future__ import annotations

from dataclasses import dataclass, field

from instrument import ir
from instrument.analysis import address_spaces

PIN = "__instrument_pin"
_NO_ACCESS = ("llvm.lifetime.", "llvm.invariant.", "llvm.assume", PIN)
_BULK = ("llvm.memcpy.", "llvm.memmove.", "llvm.memset.")


@dataclass(frozen=True)
class SlotAccess:
    instruction: ir.Instruction
    offset: int
    """The constant part of the offset."""
    size: int | None
    is_indexed: bool


@dataclass
class SlotUses:
    size: int | None
    accesses: list[SlotAccess] = field(default_factory=list)
    escapes: bool = False

    @property
    def is_plain_variable(self) -> bool:
        """Only accessed at fixed places inside it, so it could live in registers."""
        return not self.escapes and all(map(self.is_fixed, self.accesses))

    def is_fixed(self, access: SlotAccess) -> bool:
        return (
            not access.is_indexed
            and access.size is not None
            and 0 <= access.offset <= (self.size or 0) - access.size
        )


def slot_uses(alloca: ir.Instruction) -> SlotUses:
    function, layout = alloca.function, alloca.function.module.layout
    assert alloca.element_type
    count = alloca.operands[0].as_int if alloca.operands else 1
    uses = SlotUses(None if count is None else count * layout.size(alloca.element_type))
    numbering = address_spaces.of(function.module)
    pending = [(alloca.value, 0, False)]
    while pending:
        pointer, offset, is_indexed = pending.pop()
        for user in function.users(pointer):
            size: int | None
            callee = user.callee or ""
            if user.opcode == "getelementptr":
                step = ir.step_of(user)
                pending.append((user.value, offset + step.constant, is_indexed or bool(step.terms)))
                continue
            if user.opcode == "addrspacecast" and numbering.stack != numbering.generic:
                pending.append((user.value, offset, is_indexed))
                continue
            if user.opcode == "load" or (user.opcode == "store" and user.operands[0] != pointer):
                assert user.element_type
                size = layout.store_size(user.element_type)
            elif callee.startswith(_BULK):
                size = user.arguments[2].as_int
            else:
                uses.escapes |= not callee.startswith(_NO_ACCESS)
                continue
            uses.accesses.append(SlotAccess(user, offset, size, is_indexed))
    return uses
