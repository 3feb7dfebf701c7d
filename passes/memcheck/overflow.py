"""Works out, beside each index that `indices.py` found, the value that was wanted.

That is the same arithmetic in 64 bits. Where an input may be signed or unsigned, it is done both
ways, and the index has overflowed only if it is wrong in both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from graphlib import TopologicalSorter
from typing import NamedTuple

from instrument import Context, Site, ir, sites
from instrument.analysis import closure

from .indices import Role, Term, returns
from .objects import Objects
from .passing import DirectCalls, add_parameters, pass_slot
from .signs import LEAST_STEP, Sign

_MOST_LINES = 8
_MOST_TERMS_SEARCHED = 200
_OPEN_ENDED = (Role.PHI, Role.PARAMETER, Role.RESULT, Role.ARRAY)


class Overflow(NamedTuple):
    """Whether an index that went into a value has overflowed, and if so the first that did."""

    is_suspected: ir.Value
    """The quicker test, which is true whenever the other one is."""
    has_happened: ir.Value
    wanted: ir.Value
    description: ir.Value
    """A number from `Objects`, which leads to the index's type and lines."""


NO_OVERFLOW = Overflow(*(ir.Value.integer(type, 0) for type in (ir.I1, ir.I1, ir.I64, ir.I32)))


class Overflows:
    """The 64-bit arithmetic and the tests that find overflow in a module's indices."""

    def __init__(
        self,
        context: Context,
        objects: Objects,
        calls: DirectCalls,
        proof_of: Callable[[Term], ir.Value | None],
    ) -> None:
        """`proof_of` gives an i1 that says whether the launch proved a term to be as wanted."""
        self._context, self._objects, self._calls = context, objects, calls
        self._proof_of = proof_of
        self._wanted: dict[Term, Sequence[ir.Value]] = {}
        self._overflows: dict[Term, Overflow] = {}
        self._places: dict[Term, Callable[[ir.Builder, ir.Instruction], ir.Value]] = {}
        """The place where a call of a result, or a load from an array, finds its values."""
        self._sites: dict[tuple[ir.Function, str, int], Site] = {}
        self._unfinished: list[Callable[[], None]] = []

    def build(self, addresses: Iterable[Term]) -> None:
        terms = closure((each for each in addresses if each.is_tainted), Term.doubtful_inputs)
        needs = {term: () if term.role in _OPEN_ENDED else term.doubtful_inputs() for term in terms}
        for term in TopologicalSorter(needs).static_order():
            if term.role in (Role.ARITHMETIC, Role.NARROWING, Role.READING, Role.CARRIER):
                self._compute(term)
            else:
                values = self._merge(term)
                self._wanted[term] = values[: _ways(term)]
                if term.is_tainted:
                    self._overflows[term] = Overflow(*values[_ways(term) :])
        for finish in self._unfinished:
            finish()

    def of(self, builder: ir.Builder, terms: Iterable[Term]) -> Overflow:
        """Builds the first overflow that went into any of the terms."""
        found = [self._overflows[each] for each in terms if each.is_tainted]
        return reduce(partial(_first_of, builder), found) if found else NO_OVERFLOW

    def _compute(self, term: Term) -> None:
        assert term.instruction
        builder = ir.Builder.before(term.instruction)
        found = self.of(builder, term.inputs)
        if term.role == Role.READING and term.inputs[0].is_inexact:
            own = self._test(builder, term)
            found = own if found is NO_OVERFLOW else _first_of(builder, found, own)
        self._overflows[term] = found
        if term.is_inexact:
            self._wanted[term] = self._in_64_bits(builder, term)

    def _in_64_bits(self, builder: ir.Builder, term: Term) -> Sequence[ir.Value]:
        if term.role == Role.NARROWING:
            return [term.inputs[0].value]
        left = self._taken(builder, term, term.inputs[0])
        if term.opcode == "freeze":
            return left
        if term.opcode == "shl":
            amount = builder.binary("and", builder.convert(term.inputs[1].value, ir.I64), 63)
            return [builder.binary("shl", each, amount) for each in left]
        right = self._taken(builder, term, term.inputs[1])
        return [builder.binary(term.opcode, *pair) for pair in zip(left, right, strict=True)]

    def _taken(self, builder: ir.Builder, user: Term, given: Term) -> Sequence[ir.Value]:
        """Builds the wanted value of an input, in each way that its user is worked out."""
        if not given.is_inexact:
            ways = _widened(builder, given.value, user.sign_of(given))
        elif (is_proved := self._proof_of(given)) and is_proved != self._proof_of(user):
            exact = builder.cast("sext", given.value, ir.I64)
            ways = [builder.select(is_proved, exact, each) for each in self._wanted[given]]
        else:
            ways = self._wanted[given]
        return ways if user.role == Role.READING else [ways[0], ways[-1]][: _ways(user)]

    def _test(self, builder: ir.Builder, reading: Term) -> Overflow:
        ways, is_proved = self._taken(builder, reading, reading.inputs[0]), self._proof_of(reading)
        misfits = []
        for wanted in ways:
            moved = builder.binary("add", wanted, 1 << 31) if reading.is_signed else wanted
            misfit = builder.compare("uge", moved, 1 << 32)
            if is_proved:
                misfit = builder.select(is_proved, NO_OVERFLOW.has_happened, misfit)
            misfits.append(misfit)
        shown = ways[0]
        if not reading.is_signed and len(ways) > 1:
            shown = builder.select(builder.compare("slt", shown, 0), ways[1], shown)
        likelier, both = misfits[0 if reading.is_signed else -1], sites.all_hold(builder, misfits)
        return Overflow(likelier, both, shown, self._describe(reading))

    def _describe(self, reading: Term) -> ir.Value:
        """Lists the lines that may have wrapped: the products first, and then the nearest."""
        budget = iter(range(_MOST_TERMS_SEARCHED, 0, -1))
        terms = closure(
            reading.inputs, lambda t: [i for i in t.inputs if i.is_inexact and next(budget, 0)]
        )
        suspects = sorted(terms, key=lambda term: term.opcode in ("add", "sub"))
        lines = dict.fromkeys(self._site(t.instruction) for t in suspects if t.can_wrap)
        listed = [str(site.index) for site in [*lines][:_MOST_LINES]]
        return self._objects.number("int" if reading.is_signed else "unsigned", " ".join(listed))

    def _site(self, instruction: ir.Instruction | None) -> Site:
        """Returns the one site that stands for all the arithmetic on a line."""
        assert instruction
        site = self._context.adopt(Site("call", instruction, instruction.opcode))
        file, line = (site.location.file, site.location.line) if site.location else ("", 0)
        return self._sites.setdefault((instruction.function, file, line), site)

    def _merge(self, term: Term) -> list[ir.Value]:
        """Picks what belongs to the input that the term itself picks."""
        types: list[ir.Type] = [ir.I64 for _ in range(_ways(term))]
        if term.is_tainted:
            types += (each.type for each in NO_OVERFLOW)
        if term.role == Role.PARAMETER:
            return self._receive(term, types)
        if term.role == Role.RESULT:
            return self._return_in_slot(term, types)
        if term.role == Role.ARRAY:
            return self._shadow_array(term, types)
        source = term.instruction
        assert source and source.block
        if term.role == Role.PHI:
            phis = [ir.Builder(source.block).phi(type) for type in types]
            self._unfinished.append(partial(self._fill_phis, term, phis))
            return [phi.value for phi in phis]
        builder = ir.Builder.after(source)
        if term.role == Role.FETCHED:
            place = self._places[term.inputs[0]](builder, source)
            return [builder.load(t, builder.offset(place, 8 * n)) for n, t in enumerate(types)]
        condition = source.operands[0]
        if source.is_call:
            condition = builder.compare("eq", term.value, source.arguments[0])
        first, second = (self._incoming(builder, term, each) for each in term.inputs)
        return list(map(partial(builder.select, condition), first, second))

    def _incoming(self, builder: ir.Builder, merging: Term, given: Term) -> list[ir.Value]:
        wanted = self._taken(builder, merging, given) if merging.is_inexact else []
        return [*wanted, *(self.of(builder, [given]) if merging.is_tainted else ())]

    def _fill_phis(self, term: Term, phis: list[ir.Instruction]) -> None:
        assert term.instruction
        offers: dict[ir.Block, list[ir.Value]] = {}  # a switch may lead here by several edges
        for (_, block), given in zip(term.instruction.incoming, term.inputs, strict=True):
            if block not in offers:
                offers[block] = self._incoming(ir.Builder.before(block.terminator), term, given)
            for phi, value in zip(phis, offers[block], strict=True):
                phi.add_incoming(value, block)

    def _receive(self, term: Term, types: Sequence[ir.Type]) -> list[ir.Value]:
        def send() -> None:
            for call, given in zip(self._calls[term.function], term.inputs, strict=True):
                for value in self._incoming(ir.Builder.before(call), term, given):
                    call.add_argument(value)

        self._unfinished.append(send)
        return add_parameters(term.function, types)

    def _return_in_slot(self, term: Term, types: Sequence[ir.Type]) -> list[ir.Value]:
        """Makes the function leave the values in a slot of its caller's."""
        (place,) = add_parameters(term.function, [ir.PTR])
        slots = {call: _words(call.function, len(types)) for call in self._calls[term.function]}
        self._places[term] = lambda _, call: slots[call]

        def send() -> None:
            for call, slot in slots.items():
                pass_slot(call, slot)
            for end, given in zip(returns(term.function), term.inputs, strict=True):
                self._store_incoming(ir.Builder.before(end), term, given, place)

        self._unfinished.append(send)
        return [ir.Value(each, "poison") for each in types]

    def _shadow_array(self, term: Term, types: Sequence[ir.Type]) -> list[ir.Value]:
        """Adds a second array, with the values for each element and for one that is outside."""
        array = term.array
        assert array
        count = (array.count + 1) * len(types)
        slot = _words(term.function, count)

        def place(builder: ir.Builder, access: ir.Instruction) -> ir.Value:
            position = array.position(builder, access.operands[-1])
            return builder.offset(slot, builder.binary("mul", position, 8 * len(types)))

        def send() -> None:
            for clear in array.clears:
                _clear(ir.Builder.before(clear), slot, count)
            for store, given in zip(array.stores, term.inputs, strict=True):
                builder = ir.Builder.before(store)
                self._store_incoming(builder, term, given, place(builder, store))

        self._places[term] = place
        self._unfinished.append(send)
        return [ir.Value(each, "poison") for each in types]

    def _store_incoming(
        self, builder: ir.Builder, merging: Term, given: Term, place: ir.Value
    ) -> None:
        for index, value in enumerate(self._incoming(builder, merging, given)):
            builder.store(value, builder.offset(place, 8 * index))


def _words(function: ir.Function, count: int) -> ir.Value:
    """Adds a stack slot that starts as zeros, since the code that fills it may be skipped."""
    builder = ir.Builder.at_start(function.blocks[0])
    slot = builder.alloca(ir.ArrayType(count, ir.I64))
    _clear(builder, slot, count)
    return slot


def _clear(builder: ir.Builder, slot: ir.Value, count: int) -> None:
    builder.store(ir.Value(ir.ArrayType(count, ir.I64), "zeroinitializer"), slot)


def _ways(term: Term) -> int:
    return term.is_inexact + term.is_ambiguous


def _widened(builder: ir.Builder, value: ir.Value, sign: Sign) -> Sequence[ir.Value]:
    """Gives one number if the sign is known, and else the signed one and the unsigned one."""
    if sign.is_known:
        return [builder.cast("sext" if sign == Sign.SIGNED else "zext", value, ir.I64)]
    if sign == Sign.UNKNOWN_IN_DIFFERENCE:
        signed = builder.cast("sext", value, ir.I64)
    else:
        moved = builder.convert(builder.binary("sub", value, LEAST_STEP), ir.I64)
        signed = builder.binary("add", moved, LEAST_STEP)
    return [signed, builder.convert(value, ir.I64)]


def _first_of(builder: ir.Builder, first: Overflow, second: Overflow) -> Overflow:
    return Overflow(
        builder.binary("or", first.is_suspected, second.is_suspected),
        builder.binary("or", first.has_happened, second.has_happened),
        builder.select(first.has_happened, first.wanted, second.wanted),
        builder.select(first.has_happened, first.description, second.description),
    )
