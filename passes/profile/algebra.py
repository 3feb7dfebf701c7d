"""Addresses as polynomials, which show what differs between the lanes of a warp.

Arithmetic of 32 bits or more is taken not to wrap. Where it does, equal addresses are still equal.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from instrument import ir
from instrument.analysis import SHARED_SPACE, is_block_uniform, thread_register

_MOST_TERMS = 24
_HIGHEST_DEGREE = 4
_ANY_ALIGNMENT = 1 << 30
_PURE_INTRINSICS = ("llvm.smin", "llvm.smax", "llvm.umin", "llvm.umax", "llvm.abs", "llvm.usub")
_CASTS = ("sext", "zext", "trunc", "ptrtoint", "inttoptr", "addrspacecast", "freeze")
_PURE = (
    *(*_CASTS, "icmp", "select", "getelementptr", "and", "or", "xor", "shl", "lshr", "ashr"),
    *("add", "sub", "mul", "udiv", "sdiv", "urem", "srem"),
)


@dataclass(frozen=True, order=True)
class Unknown:
    """A variable of a polynomial: a value that is not looked into."""

    name: str
    is_uniform: bool = field(default=False, compare=False)
    """The same in all the lanes that compute it together."""
    loop: ir.Loop | None = field(default=None, compare=False)
    """The innermost loop in which it changes."""
    alignment: int = field(default=1, compare=False)
    is_pointer: bool = field(default=False, compare=False)

    def is_uniform_in(self, block: ir.Block) -> bool:
        # Lanes may leave a loop in different rounds.
        return self.is_uniform and (not self.loop or block in self.loop.blocks)

    def changes_in(self, loop: ir.Loop) -> bool:
        return self.loop is not None and self.loop.header in loop.blocks


Product = tuple[Unknown, ...]


@dataclass(frozen=True)
class Polynomial:
    """A sum of products of unknowns, each with an integer factor."""

    terms: frozenset[tuple[Product, int]] = frozenset()

    @staticmethod
    def of(terms: Iterable[tuple[Product, int]]) -> Polynomial:
        sums = Counter[Product]()
        for product, factor in terms:
            sums[product] += factor
        return Polynomial(frozenset(term for term in sums.items() if term[1]))

    @staticmethod
    def number(value: int) -> Polynomial:
        return Polynomial.of([((), value)])

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial.of([*self.terms, *other.terms])

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + other * Polynomial.number(-1)

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial.of(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms
            for right, b in other.terms
        )

    @property
    def constant(self) -> int:
        return sum(factor for product, factor in self.terms if not product)

    @property
    def variable_part(self) -> Polynomial:
        return Polynomial(frozenset(term for term in self.terms if term[0]))

    @property
    def alignment(self) -> int:
        """A power of two that divides it."""
        return min(map(_alignment, self.terms), default=_ANY_ALIGNMENT)

    @property
    def base(self) -> Unknown | None:
        """The one pointer that it is an offset from."""
        pointers = [term for term in self.terms if any(each.is_pointer for each in term[0])]
        is_plain = len(pointers) == 1 and len(pointers[0][0]) == pointers[0][1] == 1
        return pointers[0][0][0] if is_plain else None

    def varying_in(self, block: ir.Block) -> Polynomial:
        """Returns the terms that may differ between lanes."""
        return Polynomial(
            frozenset(t for t in self.terms if not all(u.is_uniform_in(block) for u in t[0]))
        )

    def changing_in(self, loop: ir.Loop) -> Polynomial:
        return Polynomial(frozenset(t for t in self.terms if any(u.changes_in(loop) for u in t[0])))

    def modulo(self, power_of_two: int) -> Polynomial:
        return Polynomial.of(
            (term[0], term[1] % power_of_two)
            for term in self.terms
            if _alignment(term) < power_of_two
        )


def _alignment(term: tuple[Product, int]) -> int:
    multiple = term[1] * math.prod(each.alignment for each in term[0])
    return multiple & -multiple


def _is_wide(type: ir.Type) -> bool:
    return isinstance(type, ir.PointerType) or (isinstance(type, ir.IntType) and type.bits >= 32)


def _is_addition(instruction: ir.Instruction) -> bool:
    return instruction.opcode == "add" or "disjoint" in instruction.flags


class Algebra:
    """The polynomial of each value in a function. `fixed_loads` read memory that cannot change."""

    def __init__(
        self,
        function: ir.Function,
        flow: ir.ControlFlow,
        fixed_loads: Collection[ir.Instruction],
    ) -> None:
        self._function, self._flow, self._fixed_loads = function, flow, fixed_loads
        self._known: dict[ir.Value, Polynomial] = {}
        self._shared_alignment = _placed_alignment(function)
        for parameter in function.parameters:
            self._known[parameter.value] = _unknown(parameter.value, function.is_kernel)
        for block in flow.order:
            for instruction in block.instructions:
                if instruction.reference and isinstance(
                    instruction.type, ir.IntType | ir.PointerType
                ):
                    self._known[instruction.value] = self._compute(instruction, block)

    def __getitem__(self, value: ir.Value) -> Polynomial:
        if value not in self._known:
            self._known[value] = self._constant(value)
        return self._known[value]

    def _constant(self, value: ir.Value) -> Polynomial:
        if value.as_int is not None:
            return Polynomial.number(value.as_int)
        if value.is_local:  # a float or a vector, which we do not follow
            return _unknown(value, False)
        if variable := self._function.module.variable(value.name or ""):
            least = self._shared_alignment if variable.address_space == SHARED_SPACE else 1
            return _unknown(value, True, alignment=max(variable.alignment or 1, least))
        expression = self._function.definition(value)
        return (expression and self._arithmetic(expression)) or _unknown(value, True)

    def _compute(self, instruction: ir.Instruction, block: ir.Block) -> Polynomial:
        loop, value = self._flow.loop_of(block), instruction.value
        if instruction.opcode == "phi":
            stepping = self._induction(instruction, block)
            return stepping or _unknown(value, self._is_uniform_recurrence(instruction, loop), loop)
        register = thread_register(instruction) or ""
        if is_block_uniform(register) or register.startswith(("tid.", "laneid")):
            return _unknown(ir.Value(value.type, register), is_block_uniform(register))
        result = self._arithmetic(instruction)
        if (
            result
            and len(result.terms) <= _MOST_TERMS
            and all(len(product) <= _HIGHEST_DEGREE for product, _ in result.terms)
        ):
            return result
        is_uniform = self._is_pure(instruction) and not any(
            self[each].varying_in(block).terms for each in instruction.operands
        )
        if instruction.opcode == "load" and any(
            user.opcode == "inttoptr" for user in self._function.users(value)
        ):
            value = ir.Value(ir.PTR, value.text)  # a pointer, copied out of a struct as an integer
        mask = instruction.operands[1].as_int if instruction.opcode == "and" else None
        return _unknown(value, is_uniform, loop, mask & -mask if mask else 1)

    def _is_pure(self, instruction: ir.Instruction) -> bool:
        return (
            instruction.opcode in _PURE
            or (instruction.callee or "").startswith(_PURE_INTRINSICS)
            or instruction in self._fixed_loads
        )

    def _arithmetic(self, instruction: ir.Instruction) -> Polynomial | None:
        opcode = instruction.opcode
        if opcode not in _PURE or not all(map(_is_wide, _types_of(instruction))):
            return None
        operands = instruction.operands
        if opcode in _CASTS:
            return self[operands[0]]
        if opcode == "getelementptr":
            return self[operands[0]] + self._offset(instruction)
        left, right = self[operands[0]], self[operands[1]]
        if _is_addition(instruction):
            return left + right
        if opcode == "shl" and 0 <= (operands[1].as_int or -1) < 64:
            return left * Polynomial.number(1 << right.constant)
        return left - right if opcode == "sub" else left * right if opcode == "mul" else None

    def _offset(self, gep: ir.Instruction) -> Polynomial:
        step = ir.step_of(gep)
        terms = (self[index] * Polynomial.number(stride) for index, stride in step.terms)
        return sum(terms, Polynomial.number(step.constant))

    def _induction(self, phi: ir.Instruction, block: ir.Block) -> Polynomial | None:
        """Returns a phi as its first value, plus a distance that all the lanes have gone."""
        loop = self._flow.loop_of(block)
        ends = _first_and_next(phi, loop) if loop and _is_wide(phi.type) else None
        if not loop or not ends:
            return None
        (first, value), step = ends, Polynomial()
        while value != phi.value:
            link = self._function.definition(value)
            if not link or not (link.opcode == "getelementptr" or _is_addition(link)):
                return None
            value, *added = link.operands
            if _is_addition(link) and not self._is_defined_in(value, loop):
                value, added = added[0], [value]
            if any(self._is_defined_in(each, loop) for each in added):
                return None
            step += self[added[0]] if _is_addition(link) else self._offset(link)
        if step.varying_in(block).terms:
            return None
        distance = Unknown(phi.value.text, True, loop, step.alignment)
        return self[first] + Polynomial.of([((distance,), 1)])

    def _is_uniform_recurrence(self, phi: ir.Instruction, loop: ir.Loop | None) -> bool:
        """Returns whether a phi is the same in all lanes, as a stride that keeps halving is."""
        pending, seen = [phi], {phi}
        while loop and pending:
            link = pending.pop()
            is_phi = link.opcode == "phi"
            inputs = _first_and_next(link, loop) if is_phi else link.operands
            if not inputs or not link.block or self._flow.loop_of(link.block) is not loop:
                return False
            if not is_phi and not self._is_pure(link):
                return False
            for value in inputs:
                source = self._function.definition(value)
                if not source or source.block not in loop.blocks:
                    if self[value].varying_in(loop.header).terms:
                        return False
                elif source not in seen:
                    seen.add(source)
                    pending.append(source)
        return loop is not None

    def _is_defined_in(self, value: ir.Value, loop: ir.Loop) -> bool:
        source = self._function.definition(value)
        return source is not None and source.block in loop.blocks


def _first_and_next(phi: ir.Instruction, loop: ir.Loop) -> tuple[ir.Value, ir.Value] | None:
    """Returns the values that a phi of the loop's header has at first, and gets in each round."""
    firsts = {value for value, source in phi.incoming if source not in loop.blocks}
    nexts = {value for value, source in phi.incoming if source in loop.blocks}
    is_simple = phi.block is loop.header and len(firsts) == len(nexts) == 1
    return (firsts.pop(), nexts.pop()) if is_simple else None


def _types_of(instruction: ir.Instruction) -> list[ir.Type]:
    return [instruction.type, instruction.operands[0].type]


def _unknown(
    value: ir.Value, is_uniform: bool, loop: ir.Loop | None = None, alignment: int = 1
) -> Polynomial:
    is_pointer = isinstance(value.type, ir.PointerType)
    return Polynomial.of([((Unknown(value.text, is_uniform, loop, alignment, is_pointer),), 1)])


def _placed_alignment(function: ir.Function) -> int:
    """Returns the alignment that shared variables get when ptxas lays them end to end."""
    module = function.module
    variables = filter(None, map(module.variable, function.mentioned_symbols()))
    sizes = [
        module.layout.size(each.type) for each in variables if each.address_space == SHARED_SPACE
    ]
    common = math.gcd(16, *sizes) if len(sizes) > 1 else 16
    return common if function.is_kernel else 1
