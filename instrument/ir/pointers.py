"""Address arithmetic."""

from __future__ import annotations

from dataclasses import dataclass

from instrument.ir.builder import Builder
from instrument.ir.function import Function
from instrument.ir.instruction import Instruction
from instrument.ir.types import I64, Type, VectorType
from instrument.ir.values import Value


@dataclass(frozen=True)
class Address:
    """An address as `base + constant + sum(index * stride)`, in bytes; indices are signed."""

    base: Value
    constant: int = 0
    terms: tuple[tuple[Value, int], ...] = ()

    def build_offset(self, builder: Builder) -> Value:
        """Builds its distance from `base`, as an i64."""
        offset = Value.integer(I64, self.constant)
        for index, stride in self.terms:
            step = builder.binary("mul", builder.cast("sext", index, I64), stride)
            offset = builder.binary("add", offset, step)
        return offset


def step_of(gep: Instruction) -> Address:
    """Returns what one `getelementptr` adds to its pointer."""
    layout = gep.function.module.layout
    base, *indices = gep.operands
    assert gep.element_type
    type: Type = gep.element_type
    constant, terms = 0, []
    for depth, index in enumerate(indices):
        known = index.as_int
        if depth and known is not None:
            type, offset = layout.member(type, known)
            constant += offset
            continue
        if depth:
            type = layout.member(type, 0)[0]
        if known is None:
            terms.append((index, layout.size(type)))
        elif known:
            constant += known * layout.size(type)
    return Address(base, constant, tuple(terms))


def decompose(function: Function, pointer: Value) -> Address:
    """Follows a pointer back through offsets and address-space casts."""
    constant = 0
    terms: tuple[tuple[Value, int], ...] = ()
    while (source := function.definition(pointer)) and not isinstance(pointer.type, VectorType):
        if source.opcode == "getelementptr":
            step = step_of(source)
            constant, terms = constant + step.constant, step.terms + terms
        elif source.opcode != "addrspacecast":
            break
        pointer = source.operands[0]
    return Address(pointer, constant, terms)
