"""Small local arrays of indices, which are registers once the loops over them are unrolled."""

from __future__ import annotations

from dataclasses import dataclass

from instrument import ir
from instrument.analysis import uses_of

_MOST_ELEMENTS = 32


@dataclass(frozen=True)
class IndexArray:
    """A stack slot that is written only an element at a time, or cleared as a whole."""

    slot: ir.Instruction
    element_size: int
    count: int
    stores: list[ir.Instruction]
    clears: list[ir.Instruction]

    def position(self, builder: ir.Builder, pointer: ir.Value) -> ir.Value:
        """Builds the number of the element that is pointed at, or `count` if it is outside."""
        offset = ir.decompose(builder.function, pointer).build_offset(builder)
        number = builder.binary("udiv", offset, self.element_size)
        is_inside = builder.compare("ult", number, self.count)
        return builder.select(is_inside, number, ir.Value.integer(ir.I64, self.count))


def index_array(slot: ir.Instruction, element: ir.Type) -> IndexArray | None:
    function, layout = slot.function, slot.function.module.layout
    if slot.opcode != "alloca" or slot.operands or not slot.element_type:
        return None
    size, each = layout.size(slot.element_type), layout.size(element)
    if size // each > _MOST_ELEMENTS:
        return None
    found = IndexArray(slot, each, size // each, [], [])
    uses = uses_of(function, slot.value, through=("getelementptr",))
    for user in (*(access.instruction for access in uses.accesses), *uses.others):
        callee = user.callee or ""
        if user.opcode == "store" and user.element_type == element:
            found.stores.append(user)
        elif callee.startswith("llvm.memset.") and _clears(user, slot, size):
            found.clears.append(user)
        elif user.opcode != "load" and not callee.startswith("llvm.lifetime."):
            return None
    return found if found.stores else None


def _clears(call: ir.Instruction, slot: ir.Instruction, size: int) -> bool:
    pointer, byte, length = call.arguments[:3]
    return (pointer, byte.as_int, length.as_int) == (slot.value, 0, size)
