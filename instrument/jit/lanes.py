"""Splits the integer vectors that Triton's optimiser makes of index arithmetic.

A GPU computes them lane by lane anyway, and tools' analyses follow only scalars.
"""

from __future__ import annotations

import re

from instrument import ir

_MAX_DEPTH = 100
_ARITHMETIC = (
    *("add", "sub", "mul", "sdiv", "udiv", "srem", "urem"),
    *("shl", "lshr", "ashr", "and", "or", "xor"),
)
_CASTS = ("sext", "zext", "trunc")
_SPLAT = re.compile(r"splat \(i\d+ (-?\w+)\)")


def split_integer_vectors(function: ir.Function) -> None:
    lanes = _Lanes(function)
    for each in function.instructions:
        if each.opcode != "extractelement" or not isinstance(each.type, ir.IntType):
            continue
        vector, index = each.operands
        if index.as_int is not None and (scalar := lanes.of(vector, index.as_int)):
            each.replace_with(scalar)
            lanes.replaced[each.value] = scalar


class _Lanes:
    def __init__(self, function: ir.Function) -> None:
        self.replaced: dict[ir.Value, ir.Value] = {}
        self._function = function
        self._known: dict[tuple[ir.Value, int], ir.Value | None] = {}

    def of(self, vector: ir.Value, lane: int, depth: int = 0) -> ir.Value | None:
        """Returns a lane as a scalar; None unless it is of constants, scalars and arithmetic."""
        if not isinstance(vector.type, ir.VectorType):
            return vector  # a select's one condition
        if depth > _MAX_DEPTH or lane not in range(vector.type.count):
            return None
        if (vector, lane) not in self._known:
            source = self._function.definition(vector)
            self._known[vector, lane] = (
                self._computed(source, lane, depth + 1) if source else _constant(vector, lane)
            )
        found = self._known[vector, lane]
        while found in self.replaced:
            found = self.replaced[found]
        return found

    def _computed(self, source: ir.Instruction, lane: int, depth: int) -> ir.Value | None:
        opcode, operands = source.opcode, source.operands
        if opcode == "insertelement" and operands[2].as_int is not None:
            return operands[1] if operands[2].as_int == lane else self.of(operands[0], lane, depth)
        if opcode == "shufflevector":
            chosen, type = _constant(operands[2], lane), operands[0].type
            if not chosen or chosen.as_int is None or not isinstance(type, ir.VectorType):
                return None
            which, within = divmod(chosen.as_int, type.count)
            return self.of(operands[which], within, depth)
        if opcode not in (*_ARITHMETIC, *_CASTS, "icmp", "select"):
            return None
        inputs = [found for each in operands if (found := self.of(each, lane, depth))]
        if len(inputs) < len(operands) or not isinstance(source.type, ir.VectorType):
            return None
        builder = ir.Builder.before(source)
        if opcode == "select":
            return builder.select(*inputs)
        if opcode == "icmp":
            return builder.compare(source.flags[-1], inputs[0], inputs[1])
        if opcode in _CASTS:
            return builder.cast(opcode, inputs[0], source.type.element)
        return builder.binary(" ".join([opcode, *source.flags]), inputs[0], inputs[1])


def _constant(vector: ir.Value, lane: int) -> ir.Value | None:
    assert isinstance(vector.type, ir.VectorType)
    type = vector.type.element
    if vector.text == "zeroinitializer" and isinstance(type, ir.IntType):
        return ir.Value.integer(type, 0)
    if splat := _SPLAT.fullmatch(vector.text):
        return ir.Value(type, splat[1])
    return ir.elements(vector)[lane] if vector.text[0] == "<" else None
