"""Runs short loops with constant bounds, to learn which bytes of a stack slot an access touches."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from instrument import ir

_MOST_STEPS = 1024
_MOST_UNROLLED_INSTRUCTIONS = 6000
_SAME_VALUE = ("sext", "zext", "freeze", "trunc")
_SIGNED: dict[str, Callable[[int, int], int]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "eq": operator.eq,
    "ne": operator.ne, "slt": operator.lt, "sle": operator.le, "sgt": operator.gt,
    "sge": operator.ge,
}  # fmt: skip
_OF_NATURALS: dict[str, Callable[[int, int], int]] = {
    "shl": operator.lshift, "lshr": operator.rshift, "ashr": operator.rshift, "and": operator.and_,
    "or": operator.or_, "xor": operator.xor, "udiv": operator.floordiv, "sdiv": operator.floordiv,
    "urem": operator.mod, "srem": operator.mod, "ult": operator.lt, "ule": operator.le,
    "ugt": operator.gt, "uge": operator.ge,
}  # fmt: skip

_Round = dict[str, int]
"""The values of some loops' counters. A pointer's value is its offset in its slot."""


class _Unknown(Exception):
    """A value is not a small constant in every round."""


@dataclass(frozen=True)
class Sweep:
    """The offsets that an access takes, at most, in one run of a nest of loops."""

    loops: Sequence[ir.Loop]
    """Innermost first."""
    offsets: Sequence[int]


class Loops:
    """An interpreter for one function's counted loops."""

    def __init__(self, function: ir.Function) -> None:
        self._function = function

    @cached_property
    def _flow(self) -> ir.ControlFlow:
        return ir.ControlFlow(self._function)

    def sweep(self, access: ir.Instruction, pointer: ir.Value) -> Sweep | None:
        nest = []
        for loop in self._flow.loops_around(access.block):
            nest.append(loop)
            try:
                offsets = []
                for round in self._rounds(nest, {}):
                    offsets.append(self._evaluate(pointer, round))
                    if len(offsets) > _MOST_STEPS:
                        return None
                return Sweep(nest, offsets) if offsets else None
            except _Unknown:
                continue
        return None

    def completion(self, access: ir.Instruction, sweep: Sweep) -> ir.Block | None:
        """Returns the block by whose start the access has surely been made at every offset."""
        assert access.block
        block, after = access.block, None
        for loop in sweep.loops:
            leaving = [(b, to) for b in loop.blocks for to in b.successors if to not in loop.blocks]
            if len(leaving) != 1 or not self._flow.dominates(block, self._latch(loop)):
                return None
            block, after = leaving[0]
        return after if after and len(self._flow.predecessors(after)) == 1 else None

    def is_short(self, sweep: Sweep) -> bool:
        size = sum(len(block.instructions) for block in sweep.loops[0].blocks)
        return size * len(sweep.offsets) <= _MOST_UNROLLED_INSTRUCTIONS

    def unroll(self, loop: ir.Loop) -> None:
        """Asks for a loop to be unrolled in full, unless the program has a wish of its own."""
        jump, metadata = self._latch(loop).terminator, self._function.module.metadata
        known = (
            metadata[jump.metadata["llvm.loop"]].items[1:] if "llvm.loop" in jump.metadata else ()
        )
        if not any("llvm.loop.unroll" in metadata.text(each) for each in known):
            wish, node = metadata.add('!{!"llvm.loop.unroll.full"}'), metadata.add("distinct !{}")
            metadata[node] = f"distinct !{{{', '.join([node, *known, wish])}}}"
            jump.metadata = {**jump.metadata, "llvm.loop": node}

    def _latch(self, loop: ir.Loop) -> ir.Block:
        latches = [each for each in self._flow.predecessors(loop.header) if each in loop.blocks]
        if len(latches) != 1:
            raise _Unknown
        return latches[0]

    def _rounds(self, nest: Sequence[ir.Loop], outer: _Round) -> Iterator[_Round]:
        if not nest:
            yield outer
            return
        loop, test = nest[-1], nest[-1].header.terminator
        stays = [each in loop.blocks for each in test.successors]
        if test.opcode != "br" or sorted(stays) != [False, True]:
            raise _Unknown
        self._latch(loop)
        round = outer
        for step in range(_MOST_STEPS + 1):
            earlier, round = round, dict(outer)
            for phi in loop.header.phis:
                sources = {v for v, block in phi.incoming if (block in loop.blocks) == bool(step)}
                try:
                    if len(sources) == 1:
                        round[phi.value.text] = self._evaluate(sources.pop(), earlier)
                except _Unknown:
                    continue
            if not stays[not self._evaluate(test.operands[0], round)]:
                return
            yield from self._rounds(nest[:-1], round)
        raise _Unknown

    def _evaluate(self, value: ir.Value, round: _Round, depth: int = 0) -> int:
        if (known := round.get(value.text, value.as_int)) is not None:
            return known
        source = self._function.definition(value)
        if not source or depth > 12:
            raise _Unknown
        if source.opcode == "alloca":
            return 0
        if source.opcode == "getelementptr":
            step = ir.step_of(source)
            terms = ((step.base, 1), *step.terms)
            return step.constant + sum(self._evaluate(v, round, depth + 1) * n for v, n in terms)
        name = source.flags[-1] if source.opcode == "icmp" else source.opcode
        if name not in (*_SAME_VALUE, *_SIGNED, *_OF_NATURALS):
            raise _Unknown
        operands = [self._evaluate(each, round, depth + 1) for each in source.operands]
        is_flag = source.operands[0].type == ir.I1
        if is_flag or (min(operands) < 0 and name not in (*_SIGNED, "sext")):
            raise _Unknown
        if name in _SAME_VALUE:
            result = operands[0]
        elif (name[1:] in ("div", "rem") and not operands[1]) or (
            "sh" in name and operands[1] > 30
        ):
            raise _Unknown
        else:
            result = int((_SIGNED | _OF_NATURALS)[name](*operands))
        # Nothing that is followed may wrap.
        bits = source.type.bits if isinstance(source.type, ir.IntType) else 0
        if source.opcode != "icmp" and (bits < 8 or abs(result) >> bits - 1):
            raise _Unknown
        return result
