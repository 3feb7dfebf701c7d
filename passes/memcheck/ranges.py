"""Describes the range of an integer in terms of a launch's dimensions and arguments.

The description is a list of operations on strided intervals, which `intervals.h` evaluates at each
launch. If it shows that every described access stays in bounds, a kernel without those checks runs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from instrument import ir

_MAX_NODES = 20_000
_MAX_DEPTH = 120
_MOST_STAGES = 100
_MOST_STEPS_BACK = 3
_ARITHMETIC = (
    *("add", "sub", "mul", "sdiv", "udiv", "srem", "urem"),
    *("shl", "lshr", "ashr", "and", "or", "xor"),
)
_SHRINKING = ("lshr", "ashr", "sdiv", "udiv")
_CASTS = ("sext", "zext", "trunc")
_EXTREMES = {"llvm.smin": "min", "llvm.smax": "max", "llvm.umin": "umin", "llvm.umax": "umax"}
_REGISTER = "llvm.nvvm.read.ptx.sreg."
_DIMENSIONS = [f"{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"]
_NEGATED = {"eq": "ne", "slt": "sge", "sle": "sgt", "ult": "uge", "ule": "ugt"}
_NEGATED |= {second: first for first, second in _NEGATED.items()}
_SWAPPED = {"slt": "sgt", "sle": "sge", "ult": "ugt", "ule": "uge"}
_SWAPPED |= {second: first for first, second in _SWAPPED.items()}


@dataclass(frozen=True)
class Range:
    """A node of the description. The flags say which ends a launch can be expected to bound."""

    index: int
    has_low: bool
    has_high: bool

    @property
    def is_bounded(self) -> bool:
        return self.has_low and self.has_high


@dataclass(frozen=True)
class _Fact:
    subject: int
    predicate: str
    other: ir.Value
    value: ir.Value = field(compare=False)
    """The subject, as this comparison has it."""


@dataclass(frozen=True)
class _Part:
    """The subject went into one side of a comparison, and so is limited by it too."""

    subject: int
    whole: _Fact
    path: tuple[tuple[ir.Instruction, int], ...]
    """From that side down: each operation, and which of its operands leads on."""


_Facts = tuple[_Fact | _Part, ...]
_Assumed = tuple[tuple[ir.Value, Range], ...]
Node = tuple[str | int, ...]


class Ranges:
    def __init__(self, kernel: ir.Function, leaves: dict[ir.Value, Node]) -> None:
        """`leaves` are the values that the host knows at launch, such as arguments."""
        self.nodes: list[Node] = []
        self._kernel, self._leaves = kernel, leaves
        self._flow = ir.ControlFlow(kernel)
        self._reachable = set(self._flow.order)
        self._interned: dict[Node, int] = {}
        self._numbers: dict[ir.Value, int] = {}
        self._keys: dict[Hashable, int] = {}
        self._block_facts: dict[ir.Block, _Facts] = {}
        self._known: dict[tuple[int, _Facts, _Assumed], Range] = {}
        self._depth = 0

    def at(self, value: ir.Value, block: ir.Block, given: ir.Value | None = None) -> Range | None:
        """Its range whenever `block` runs and `given` holds; None if no launch could bound it."""
        if block not in self._reachable or not self._flow.is_reducible:
            return None
        mask = [*self._implied(given, True)] if given else []
        facts = *self._facts_at(block), *mask, *self._parts(mask)
        found = self._range(value, tuple(dict.fromkeys(facts)), ())
        return found if found.is_bounded else None

    def unwrapped(self, operation: ir.Instruction) -> Range | None:
        """The range that a 32-bit operation would have in 64 bits, with its operands as signed."""
        assert operation.block
        left, right = (self.at(each, operation.block) for each in operation.operands)
        return self._strict(operation.opcode, 64, left, right) if left and right else None

    def as_access(self, value: Range, low: int, end: int) -> tuple[Range, Range, Range]:
        """An offset, length and size that fit one another just if `low <= value < end`."""
        start, length, size = (self._intern(("constant", 64, n)) for n in (low, 1, end - low))
        return self._strict("sub", 64, value, start) if low else value, length, size

    def is_counting(self, operation: ir.Instruction) -> bool:
        """Whether it is a step of one towards a limit that a test has shown not to be reached."""
        step, block = operation.operands[1].as_int, operation.block
        if operation.opcode not in ("add", "sub") or step not in (1, -1):
            return False
        rises = (step == 1) == (operation.opcode == "add")
        test = ("s" if "nsw" in operation.flags else "u") + ("lt" if rises else "gt")
        subject = self._number(operation.operands[0])
        facts = self._facts_at(block) if block in self._reachable else ()
        return any(
            isinstance(f, _Fact) and (f.subject, f.predicate) == (subject, test) for f in facts
        )

    def _node(self, op: str, bits: int, *inputs: Range, low: bool, high: bool) -> Range:
        return self._intern((op, bits, *(each.index for each in inputs)), low, high)

    def _intern(self, node: Node, low: bool = True, high: bool = True) -> Range:
        if node not in self._interned:
            self._interned[node] = len(self.nodes)
            self.nodes.append(node)
        return Range(self._interned[node], low, high)

    def _strict(self, op: str, bits: int, *inputs: Range) -> Range:
        """An operation that can overflow, and so needs both ends of all its inputs."""
        bounded = all(each.is_bounded for each in inputs)
        return self._node(op, bits, *inputs, low=bounded, high=bounded)

    def _anything(self, bits: int) -> Range:
        return self._node("any", bits, low=bits <= 8, high=bits <= 8)

    def _number(self, value: ir.Value, depth: int = 0) -> int:
        """Equal for values that are computed alike, such as two reads of `threadIdx.x`."""
        if value not in self._numbers:
            source = self._kernel.definition(value) if depth < _MAX_DEPTH else None
            key: Hashable = value.type, self._leaves.get(value, value)
            if source and (source.callee or "").removeprefix(_REGISTER) in _DIMENSIONS:
                key = source.callee
            elif source and source.opcode in (*_ARITHMETIC, *_CASTS):
                operands = (self._number(each, depth + 1) for each in source.operands)
                key = (source.opcode, value.type, *operands)
            self._numbers[value] = self._keys.setdefault(key, len(self._keys))
        return self._numbers[value]

    def _facts_at(self, block: ir.Block) -> _Facts:
        unknown = []
        for dominator in self._flow.dominators(block):
            if dominator in self._block_facts:
                break
            unknown.append(dominator)
        for each in reversed(unknown):
            sources = self._flow.predecessors(each)
            parent = next((d for d in self._flow.dominators(each) if d is not each), None)
            inherited = self._block_facts[parent] if parent else ()
            is_only_way = len(sources) == 1
            self._block_facts[each] = (
                self._edge_facts(sources[0], each) if is_only_way else inherited
            )
        return self._block_facts[block]

    def _edge_facts(self, source: ir.Block, destination: ir.Block) -> _Facts:
        facts, branch = self._facts_at(source), source.terminator
        if branch.opcode == "br" and len(set(branch.successors)) == 2:
            implied = self._implied(branch.operands[0], branch.successors[0] is destination)
            return tuple(dict.fromkeys((*facts, *implied)))
        return facts

    def _parts(self, facts: list[_Fact | _Part]) -> Iterator[_Part]:
        """One mask often serves several accesses, which share only parts of what it tests."""
        for fact in facts:
            if not isinstance(fact, _Fact):
                continue
            pending = [(fact.value, _Part(fact.subject, fact, ()))]
            while pending:
                value, outer = pending.pop()
                source = self._kernel.definition(value)
                if not source or len(outer.path) >= _MOST_STEPS_BACK:
                    continue
                for position in _invertible_operands(source):
                    operand = source.operands[position]
                    if self._kernel.definition(operand) and operand not in self._leaves:
                        part = _Part(self._number(operand), fact, (*outer.path, (source, position)))
                        pending.append((operand, part))
                        yield part

    def _limit_of(self, part: _Part, assumed: _Assumed) -> Range:
        """Works back from the comparison. Sums wrap, so this is right even if one did."""
        found = self._range(part.path[0][0].value, (part.whole,), assumed)
        for source, position in part.path:
            bits = _bits(source.value)
            own, other = (
                self._range(source.operands[each], (), assumed) for each in (position, 1 - position)
            )
            if source.opcode == "shl":
                found = self._strict("unshifted", bits, own, other, found)
                continue
            if source.opcode != "sub":
                limit = self._strict("sub", bits, found, other)
            elif position:
                limit = self._strict("sub", bits, other, found)
            else:
                limit = self._strict("add", bits, found, other)
            found = self._strict("eq", bits, own, limit)
        return found

    def _implied(self, condition: ir.Value, holds: bool) -> Iterator[_Fact | _Part]:
        """What follows from a boolean's value."""
        source = self._kernel.definition(condition)
        if not source:
            return
        opcode, operands = source.opcode, source.operands
        if opcode == "icmp" and isinstance(operands[0].type, ir.IntType):
            predicate = source.flags[-1] if holds else _NEGATED[source.flags[-1]]
            left, right = operands
            yield _Fact(self._number(left), predicate, right, left)
            yield _Fact(self._number(right), _SWAPPED.get(predicate, predicate), left, right)
            if predicate in ("eq", "ne") and operands[1].as_int == 0:
                yield from self._implied_by_widened(operands[0], predicate == "ne")
        elif opcode == "trunc":
            yield from self._implied_by_widened(operands[0], holds)
        elif opcode == "xor" and operands[1].as_int == 1:
            yield from self._implied(operands[0], not holds)
        elif opcode == ("and" if holds else "or"):
            for operand in operands:
                yield from self._implied(operand, holds)
        elif opcode == "phi" and source.block and not self._is_header(source.block):
            # `a && b` and `a || b`: all ways in but one give the other answer.
            ways = [way for way in source.incoming if way[0].as_int != (not holds)]
            if len(ways) == 1 and ways[0][1] in self._reachable:
                yield from self._edge_facts(ways[0][1], source.block)
                yield from self._implied(ways[0][0], holds)

    def _implied_by_widened(self, value: ir.Value, holds: bool) -> Iterator[_Fact | _Part]:
        source = self._kernel.definition(value)
        if source and source.opcode == "zext":
            is_boolean = source.operands[0].type == ir.I1
            implied = self._implied if is_boolean else self._implied_by_widened
            yield from implied(source.operands[0], holds)
        elif source and source.opcode == "select" and source.operands[2].as_int == 0 and holds:
            yield from self._implied(source.operands[0], True)  # the length of a masked copy

    def _is_header(self, block: ir.Block) -> bool:
        loop = self._flow.loop_of(block)
        return bool(loop and loop.header is block)

    def _range(self, value: ir.Value, facts: _Facts, assumed: _Assumed) -> Range:
        bits = _bits(value)
        if value.as_int is not None and 1 < bits <= 64:
            return self._intern(("constant", bits, value.as_int))
        if not 1 < bits <= 64 or self._depth > _MAX_DEPTH or len(self._known) > _MAX_NODES:
            return self._anything(min(bits, 64))
        key = self._number(value), facts, assumed
        if key not in self._known:
            self._depth += 1
            self._known[key] = self._refined(value, self._computed(value, facts, assumed), key)
            self._depth -= 1
        return self._known[key]

    def _refined(self, value: ir.Value, found: Range, key: tuple[int, _Facts, _Assumed]) -> Range:
        number, facts, assumed = key
        others = tuple(fact for fact in facts if fact.subject != number)
        own = [fact for fact in facts if fact.subject == number and isinstance(fact, _Fact)]
        # These two kinds help only once the ends are known.
        for fact in sorted(own, key=lambda fact: fact.predicate in ("ne", "ugt", "uge")):
            limit, test = self._range(fact.other, others, assumed), fact.predicate
            if limit.has_low or limit.has_high:
                below = test in ("ult", "ule") and limit.is_bounded
                low = below or (test in ("sgt", "sge", "eq") and limit.has_low)
                high = below or (test in ("slt", "sle", "eq") and limit.has_high)
                low, high = low or found.has_low, high or found.has_high
                found = self._node(test, _bits(value), found, limit, low=low, high=high)
        for part in facts if found.is_bounded else ():
            if isinstance(part, _Part) and part.subject == number:
                limit = self._limit_of(part, assumed)
                found = self._node("eq", _bits(value), found, limit, low=True, high=True)
        return found

    def _computed(self, value: ir.Value, facts: _Facts, assumed: _Assumed) -> Range:
        bits, source = _bits(value), self._kernel.definition(value)
        if value in self._leaves:
            op, *numbers = self._leaves[value]
            return self._intern((op, bits, *numbers))
        for phi, assumption in assumed:
            if phi == value:
                return assumption
        if not source:
            return self._anything(bits)
        if source.opcode == "phi":
            return self._merged(source, facts, assumed)
        if source.opcode == "select":
            condition, *choices = source.operands
            arms = [
                self._range(choice, (*facts, *self._implied(condition, holds)), assumed)
                for choice, holds in zip(choices, (True, False), strict=True)
            ]
            return self._union(bits, arms)
        if source.is_call:
            return self._called(source, facts, assumed)
        if source.opcode == "freeze":
            return self._range(source.operands[0], facts, assumed)
        if source.opcode not in (*_ARITHMETIC, *_CASTS):
            return self._anything(bits)
        if division := self._division_behind(source):
            inputs = [self._range(each, facts, assumed) for each in division.operands]
            return self._strict(division.opcode.replace("div", "rem"), bits, *inputs)
        inputs = [self._range(each, facts, assumed) for each in source.operands]
        if source.opcode == "sext":
            return inputs[0] if _bits(source.operands[0]) <= bits else self._anything(bits)
        if source.opcode == "zext":
            return self._strict("unsigned", _bits(source.operands[0]), inputs[0])
        is_masked = source.opcode == "and" and any((v.as_int or 0) > 0 for v in source.operands)
        if is_masked or (source.opcode == "urem" and inputs[1].is_bounded):
            return self._node(source.opcode, bits, *inputs, low=True, high=True)
        return self._strict(source.opcode, bits, *inputs)

    def _division_behind(self, rest: ir.Instruction) -> ir.Instruction | None:
        """The division in `a - a / b * b`, as the optimiser writes a remainder."""
        product = self._kernel.definition(rest.operands[1]) if rest.opcode == "sub" else None
        if not product or product.opcode != "mul":
            return None
        for quotient, divisor in (product.operands, product.operands[::-1]):
            division = self._kernel.definition(quotient)
            is_division = division and division.opcode in ("sdiv", "udiv")
            if division and is_division and [*division.operands] == [rest.operands[0], divisor]:
                return division
        return None

    def _called(self, call: ir.Instruction, facts: _Facts, assumed: _Assumed) -> Range:
        callee, bits = call.callee or "", _bits(call.value)
        register = callee.removeprefix(_REGISTER)
        if register in _DIMENSIONS:
            return self._intern(("dimension", bits, _DIMENSIONS.index(register)))
        if register == "warpsize":
            return self._intern(("constant", bits, 32))
        if register == "laneid":
            return self._intern(("below", bits, 32))
        if op := _EXTREMES.get(callee.rpartition(".")[0]):
            first, second = (self._range(each, facts, assumed) for each in call.arguments)
            low, high = (first.has_low, second.has_low), (first.has_high, second.has_high)
            if op == "min":
                return self._node(op, bits, first, second, low=all(low), high=any(high))
            if op == "max":
                return self._node(op, bits, first, second, low=any(low), high=all(high))
            return self._strict(op, bits, first, second)
        return self._anything(bits)

    def _union(self, bits: int, parts: list[Range]) -> Range:
        found = parts[0]
        for part in parts[1:]:
            low, high = found.has_low and part.has_low, found.has_high and part.has_high
            found = self._node("union", bits, found, part, low=low, high=high)
        return found

    def _ways_in(self, phi: ir.Instruction, *, from_inside: bool) -> list[tuple[ir.Value, _Facts]]:
        assert phi.block
        return [
            (value, self._edge_facts(block, phi.block))
            for value, block in phi.incoming
            if block in self._reachable and self._flow.dominates(phi.block, block) == from_inside
        ]

    def _over(self, ways: list[tuple[ir.Value, _Facts]], assumed: _Assumed) -> Range:
        parts = [self._range(value, facts, assumed) for value, facts in ways]
        return self._union(_bits(ways[0][0]), parts)

    def _merged(self, phi: ir.Instruction, facts: _Facts, assumed: _Assumed) -> Range:
        assert phi.block
        bits = _bits(phi.value)
        if phi.block not in self._reachable:
            return self._anything(bits)
        if not self._is_header(phi.block):
            return self._over(self._ways_in(phi, from_inside=False), assumed)
        found = self._inductive(phi, assumed)
        step = self._step(phi, assumed)
        if found.is_bounded or not step:
            return found
        # No test limits this variable, so it is limited by the rounds that another one allows.
        unknown = (*assumed, (phi.value, self._anything(bits)))
        for other in phi.block.phis:
            is_candidate = 1 < _bits(other.value) <= 64 and other.value not in dict(unknown)
            pace = self._step(other, unknown) if is_candidate else None
            if pace and (whole := self._inductive(other, unknown)).is_bounded:
                rounds = self._strict(
                    "rounds", 64, whole, self._travel(other, whole, facts, unknown), pace
                )
                moved = self._strict("mul", 64, rounds, step)
                return self._strict("add", bits, self._start(phi, assumed), moved)
        return found

    def _travel(self, phi: ir.Instruction, whole: Range, facts: _Facts, assumed: _Assumed) -> Range:
        """How far a loop's counter has come from its start."""
        bits, number = _bits(phi.value), self._number(phi.value)
        now = self._refined(phi.value, whole, (number, facts, assumed))
        start = self._start(phi, assumed)
        travel = self._strict("sub", bits, now, start)
        ways = self._ways_in(phi, from_inside=False)
        for fact in facts if len(ways) == 1 else ():
            # Running from `first` to `first + n`, it comes no further than n, wherever `first` is.
            if isinstance(fact, _Part) or fact.subject != number:
                continue
            if fact.predicate in ("slt", "sle"):
                terms = self._terms(fact.other)
                terms.subtract(self._terms(ways[0][0]))
                span = self._intern(("constant", bits, -(fact.predicate == "slt")))
                for term, times in terms.items():
                    part = self._range(term, facts, assumed)
                    for _ in range(abs(times)):
                        span = self._strict("add" if times > 0 else "sub", bits, span, part)
                gap = self._strict("sub", bits, self._range(fact.other, facts, assumed), start)
                travel = self._node(
                    "within", bits, travel, gap, span, low=travel.has_low, high=travel.has_high
                )
        return travel

    def _terms(self, value: ir.Value, depth: int = 0) -> Counter[ir.Value]:
        """A value as a sum of others."""
        source = self._kernel.definition(value)
        if not source or source.opcode not in ("add", "sub") or depth > 3:
            return Counter([value])
        first, second = (self._terms(each, depth + 1) for each in source.operands)
        (first.update if source.opcode == "add" else first.subtract)(second)
        return first

    def _start(self, phi: ir.Instruction, assumed: _Assumed) -> Range:
        return self._over(self._ways_in(phi, from_inside=False), assumed)

    def _update(self, phi: ir.Instruction) -> tuple[ir.Instruction | None, _Facts]:
        ways = self._ways_in(phi, from_inside=True)
        return (self._kernel.definition(ways[0][0]), ways[0][1]) if len(ways) == 1 else (None, ())

    def _step(self, phi: ir.Instruction, assumed: _Assumed) -> Range | None:
        """What each round adds, if that is how the variable changes."""
        update, facts = self._update(phi)
        if not update or update.opcode != "add" or phi.value not in update.operands:
            return None
        step = update.operands[update.operands[0] == phi.value]
        return self._range(step, facts, (*assumed, (phi.value, self._anything(_bits(phi.value)))))

    def _restarts(self, update: ir.Instruction) -> bool:
        """Whether it is 0 or something else, as it is above or below a small number."""
        if update.opcode != "select" or 0 not in (each.as_int for each in update.operands[1:]):
            return False
        test = self._kernel.definition(update.operands[0])
        if not test or test.opcode != "icmp" or test.flags[-1] not in _SWAPPED:
            return False
        return test.operands[1].as_int in range(_MOST_STAGES)

    def _tested_at_end(
        self, phi: ir.Instruction, guess: Range, falls: bool, assumed: _Assumed
    ) -> Range | None:
        """The guess, cut off by a test of the next value, as optimised loops have it."""
        update, facts = self._update(phi)
        assert update
        number, short_of = self._number(update.value), "sgt" if falls else "slt"
        tests = tuple(
            replace(fact, predicate=short_of) if fact.predicate == "ne" else fact
            for fact in facts
            if fact.subject == number and isinstance(fact, _Fact)
        )
        unknown = (*assumed, (phi.value, self._anything(_bits(phi.value))))
        found = self._refined(update.value, guess, (number, tests, unknown))
        return found if found.is_bounded and not guess.is_bounded else None

    def _inductive(self, phi: ir.Instruction, assumed: _Assumed) -> Range:
        """Guess that it only rises, or only falls; the launch checks that a round keeps that."""
        bits, (update, _) = _bits(phi.value), self._update(phi)
        falls = update and (
            update.opcode in ("sub", *_SHRINKING)
            or (update.opcode == "add" and (update.operands[1].as_int or 0) < 0)
        )
        start = self._start(phi, assumed)
        step = self._step(phi, assumed) or self._intern(("constant", bits, 1))
        low, high = not falls and start.has_low, bool(falls) and start.has_high
        guess = self._node("falling" if falls else "rising", bits, start, step, low=low, high=high)
        if update and update.opcode in _SHRINKING:
            zero = self._intern(("constant", bits, 0))
            guess = self._node("sge", bits, guess, zero, low=True, high=high)
        if update and (tested := self._tested_at_end(phi, guess, bool(falls), assumed)):
            guess = self._union(bits, [start, tested])
        if update and self._restarts(update):
            # It goes round the stages of a pipeline, and so stays far from overflowing.
            guess = self._union(bits, [start, self._intern(("below", bits, _MOST_STAGES))])
        after = self._over(self._ways_in(phi, from_inside=True), (*assumed, (phi.value, guess)))
        return self._strict("induction", bits, start, after, Range(guess.index, True, True))


def _invertible_operands(source: ir.Instruction) -> tuple[int, ...]:
    if source.opcode in ("add", "sub") or (source.opcode == "or" and "disjoint" in source.flags):
        return 0, 1
    return (0,) if source.opcode == "shl" else ()


def _bits(value: ir.Value) -> int:
    return value.type.bits if isinstance(value.type, ir.IntType) else 0


def only_needed(nodes: list[Node], roots: list[int]) -> tuple[list[Node], dict[int, int]]:
    """The nodes that `roots` depend on, renumbered, and the new number of each."""
    leaves = ("constant", "below", "dimension", "argument", "start", "size", "shared_bytes")
    needed = set(roots)
    for index in range(len(nodes) - 1, -1, -1):
        if index in needed and nodes[index][0] not in leaves:
            needed.update(map(int, nodes[index][2:]))
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    kept = [nodes[old] for old in numbers]
    return [
        node if node[0] in leaves else (*node[:2], *(numbers[int(each)] for each in node[2:]))
        for node in kept
    ], numbers
