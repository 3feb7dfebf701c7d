"""Finds how much of a load in optimised code the program asked for.

A compiler widens loads, copies padding along with fields, and moves a load that cannot fault out of
the branch that guarded it. Only the uses of the value still tell what the source read, and when.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from instrument import Site, ir
from instrument.analysis import closure

_LARGEST_LOAD = 32
_MOST_STEPS = 2000
_MOST_SPECULATED = 12
_PERMUTE = re.compile(r"\s*prmt\.b32 \$0, (\$\d|\w+), (\$\d|\w+), (\d+|0x[\da-fA-F]+)U?;\s*")
_KEEPS_BYTES = ("bitcast", "freeze", "trunc", "zext", "phi")
_CONVERTS = ("zext", "and", "shl")  # stored as they are, their results are no copies
_HAS_EFFECT = ("load", "store", "atomicrmw", "cmpxchg", "phi")

_Bytes = tuple[int, ...]
"""For each byte of a value, a bit for each loaded byte that it may hold."""


@dataclass(frozen=True)
class Use:
    """A place where the program comes to need a value."""

    before: ir.Instruction
    bytes: int
    """A bit for each byte of the load that is needed."""
    if_condition_is: bool | None = None
    """If this is set, the instruction is a select or a branch, which may drop the value."""

    def condition(self, builder: ir.Builder) -> ir.Value | None:
        if self.if_condition_is is None:
            return None
        condition = self.before.operands[0]
        return condition if self.if_condition_is else builder.binary("xor", condition, 1)


@dataclass(frozen=True)
class Demand:
    """What the program wants of one load. The masks have a bit for each byte."""

    computed: int
    copied: int
    """These are only moved to other memory."""
    uses: Sequence[Use] = ()
    """The bytes of these may have been speculated, so they count only there."""

    @property
    def certain(self) -> int:
        """The bytes that count at the load itself."""
        return (self.computed | self.copied) & ~_union(each.bytes for each in self.uses)


class Demands:
    """The demands on a module's loads. Ask before any code is inserted."""

    def __init__(self, module: ir.Module, sites: Iterable[Site]) -> None:
        self._is_lifted = module.is_lifted
        self._orderings: dict[ir.Block | None, set[ir.Instruction]] = defaultdict(set)
        for site in sites if self._is_lifted else ():
            orders = site.kind in ("barrier", "fence", "atomic", "call") or site.collective
            if orders or (site.address and site.ordering != "plain"):
                self._orderings[site.instruction.block].add(site.instruction)

    def of(self, read: Site) -> Demand | None:
        """Returns None if the load stands as it was written."""
        load = read.instruction
        if not self._is_lifted or (read.kind, read.ordering) != ("read", "plain"):
            return None
        size = load.function.module.layout.store_size(load.type) if load.reference else 0
        if read.transfer != "value" or read.size != size or size > _LARGEST_LOAD:
            return None
        if not load.function.users(load.value):
            return None
        computed, copied = _follow(load, size)
        uses: list[Use] = []
        for part, bytes in _parts(load, size) if _may_be_speculated(load) else ():
            own = _uses(load, part, bytes & (computed | copied))
            is_certain = any(_is_beside(each, load) for each in own)
            if not is_certain and not any(self._is_ordered(load, each) for each in own):
                uses += own
        return Demand(computed, copied & ~computed, uses)

    def _is_ordered(self, load: ir.Instruction, use: Use) -> bool:
        """Returns whether threads may synchronise between a load and a use.

        No compiler moves a load over that, so the program itself must have loaded early.
        """

        def earlier(each: ir.Instruction) -> list[ir.Instruction]:
            if each is load or not each.block:
                return []
            if each.previous:
                return [each.previous]
            return [b.terminator for b in each.function.blocks if each.block in b.successors]

        between = closure(earlier(use.before), earlier)
        return any(each in self._orderings.get(each.block, ()) for each in between)


def _is_beside(use: Use, load: ir.Instruction) -> bool:
    return use.if_condition_is is None and use.before.block is load.block


def _may_be_speculated(load: ir.Instruction) -> bool:
    """Returns whether it is at a fixed place in a variable, or was hoisted, and lost its column."""
    if load.opcode != "load" or not load.function.module.was_optimised:
        return False
    address = ir.decompose(load.function, load.operands[0])
    has_lost_place = bool(load.stack) and not load.stack[0].column
    return has_lost_place or (address.base.is_global and not address.terms)


def is_pure(each: ir.Instruction) -> bool:
    """Returns whether it only computes, as arithmetic that stayed assembly does too."""
    if not each.is_call:
        return each.opcode not in _HAS_EFFECT and not each.is_terminator
    callee = each.function.module.function(each.callee)
    attributes = callee.attributes if callee else each.attributes
    return "memory(none)" in attributes and "convergent" not in attributes


def _parts(load: ir.Instruction, size: int) -> list[tuple[ir.Instruction, int]]:
    """Returns the values that a load gives, with their bytes. A vector gives its elements."""
    if not isinstance(load.type, ir.VectorType):
        return [(load, (1 << size) - 1)]
    width, users = size // load.type.count, load.function.users(load.value)
    places = [
        each.operands[1].as_int if each.opcode == "extractelement" else None for each in users
    ]
    if None in places or len({*places}) < len(places):
        return []
    return [
        (each, (1 << width) - 1 << width * (at or 0))
        for each, at in zip(users, places, strict=True)
    ]


def _uses(load: ir.Instruction, part: ir.Instruction, bytes: int) -> list[Use]:
    """Returns the uses of a value, past the little arithmetic that may have been moved with it."""
    values, found = [part], []
    for source in values:
        for user in load.function.users(source.value):
            condition, *ways = user.operands
            if _is_stored_back(user, load):
                continue
            if user.opcode == "select" and condition.type == ir.I1 and condition != source.value:
                found += [Use(user, bytes, not n) for n in (0, 1) if ways[n] == source.value]
            elif user.opcode == "phi":
                edges = (block for value, block in user.incoming if value == source.value)
                found += [_on_edge(block, user, bytes) for block in edges]
            elif user.block is not load.block or not is_pure(user):
                found.append(Use(user, bytes))
            elif user not in values:
                values.append(user)
        if len(values) + len(found) > _MOST_SPECULATED:
            return []
    return list(dict.fromkeys(found))


def _on_edge(block: ir.Block, phi: ir.Instruction, bytes: int) -> Use:
    jump = block.terminator
    is_choice = jump.opcode == "br" and len({*jump.successors}) == 2
    return Use(jump, bytes, jump.successors[0] is phi.block if is_choice else None)


def _is_stored_back(cleared: ir.Instruction, load: ir.Instruction) -> bool:
    """Returns whether it clears a bit-field, so as to store the word with a new one."""
    if (load.opcode, cleared.opcode) != ("load", "and") or cleared.operands[1].as_int is None:
        return False
    users = load.function.users

    def merges(each: ir.Instruction) -> list[ir.Instruction]:
        return [user for user in users(each.value) if user.opcode in ("or", "and")]

    place = ir.decompose(load.function, load.operands[0])
    return any(
        user.opcode == "store" and ir.decompose(load.function, user.operands[1]) == place
        for each in closure([cleared], merges)
        for user in users(each.value)
    )


def _follow(load: ir.Instruction, size: int) -> tuple[int, int]:
    """Returns the loaded bytes that reach a computation, and those that reach a store."""
    held: dict[ir.Instruction, _Bytes] = {load: tuple(1 << n for n in range(size))}
    pending, computed, copied = [load], 0, 0
    for steps, source in enumerate(pending):
        if steps > _MOST_STEPS:
            return (1 << size) - 1, 0
        for user in load.function.users(source.value):
            if source is load and _is_stored_back(user, load):
                continue
            for index in (n for n, each in enumerate(user.operands) if each == source.value):
                if user.opcode == "store" and not index and source.opcode not in _CONVERTS:
                    copied |= _union(held[source])
                elif (moved := _move(user, index, held[source])) is None:
                    computed |= _union(held[source])
                else:
                    before = held.get(user, (0,) * len(moved))
                    held[user] = tuple(a | b for a, b in zip(before, moved, strict=True))
                    pending += [user] * (held[user] != before)
        if computed == (1 << size) - 1:
            break
    return computed, copied


def _union(bytes: Iterable[int]) -> int:
    whole = 0
    for each in bytes:
        whole |= each
    return whole


def _move(user: ir.Instruction, index: int, given: _Bytes) -> _Bytes | None:
    """Returns where an instruction puts an operand's bytes, unless it computes with them."""
    if not user.reference or isinstance(user.type, ir.StructType) or user.type == ir.I1:
        return None
    size, last = user.function.module.layout.store_size(user.type), user.operands[-1].as_int

    def shifted(left: int) -> _Bytes:
        return tuple(given[n - left] if 0 <= n - left < len(given) else 0 for n in range(size))

    if user.opcode in _KEEPS_BYTES or (user.opcode == "select" and index):
        return shifted(0)
    if user.opcode == "extractvalue":  # of assembly, whose results are all of one size
        return shifted(-user.indices[0] * size)
    if assembly := user.assembly:
        if not (found := _PERMUTE.fullmatch(assembly.template)) or int(found[3], 0) & 0x8888:
            return None
        both = [b if found[n] == f"${index + 1}" else 0 for n in (1, 2) for b in shifted(0)]
        return tuple(both[int(found[3], 0) >> 4 * n & 7] for n in range(4))
    if last is None or index == len(user.operands) - 1:
        return None
    if user.opcode == "extractelement":
        return shifted(-last * size)
    if user.opcode == "insertelement":
        return shifted(last * len(given) if index else 0)
    if user.opcode in ("shl", "lshr") and not last % 8:
        return shifted(last // 8 if user.opcode == "shl" else -last // 8)
    if user.opcode == "and":
        return tuple(each if last >> 8 * n & 0xFF else 0 for n, each in enumerate(given))
    return None
