"""A function's stack slots: their accesses, and which may be read before they are written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from instrument import ir
from instrument.analysis import PointerAccess, alloca_size, closure, flow_forward, sources, uses_of

from . import libraries, padding
from .loops import Loops, Sweep

_NO_ACCESS = ("llvm.invariant.", "llvm.assume", "llvm.objectsize.", "llvm.nvvm.isspacep.")
_KEEPS_ADDRESS = ("add", "sub", "and", "or", "xor", "phi", "select", "freeze", "bitcast")
_LARGEST_SHADOW = 1 << 16
_LARGEST_IN_REGISTERS = 1024
_Place = ir.Instruction | ir.Block


@dataclass(eq=False)
class Slot:
    """A stack slot of constant size, with all its uses."""

    alloca: ir.Instruction
    size: int
    accesses: list[PointerAccess]
    derived: list[ir.Instruction]
    """The instructions that make pointers into it."""
    lifetime: list[ir.Instruction] = field(default_factory=list)
    escapes: list[ir.Instruction] = field(default_factory=list)
    """Those that take its address where it cannot be followed."""
    is_foreign: bool = False
    """Whether another tool may have made it."""

    @property
    def starts(self) -> list[ir.Instruction]:
        """Its `lifetime.start` markers. With none, it lives as long as its function's call."""
        return [each for each in self.lifetime if ".start" in (each.callee or "")]

    @property
    def is_users(self) -> bool:
        uses = [*self.starts, *(each.instruction for each in self.accesses), *self.escapes]
        stacks = [*filter(None, map(libraries.stack_of, uses))]
        if self.alloca.function.module.is_lifted:  # which has no markers at its declaration
            stacks.sort(key=libraries.is_under_tiled_algorithm)
        stack = next(iter(stacks), ())
        is_libdevices = self.alloca.function.name.startswith(("__nv_", "__internal_"))
        return not (self.is_foreign or is_libdevices or libraries.is_library_code(stack))

    @property
    def is_plain(self) -> bool:
        """Whether it is only accessed at fixed places, so that it could live in registers now."""
        return not self.escapes and not any(each.is_indexed for each in self.accesses)


class Slots:
    """The stack slots of one function."""

    def __init__(
        self, function: ir.Function, is_hook: Callable[[ir.Instruction], bool] = lambda _: False
    ) -> None:
        """`is_hook` tells the calls that tools added, which keep no address."""
        self._function, self.is_hook = function, is_hook
        self._loops = Loops(function)
        self._sweeps: dict[PointerAccess, Sweep | None] = {}
        self.of_pointer: defaultdict[str, list[Slot]] = defaultdict(list)
        self.all = [
            self._follow(each)
            for each in function.instructions
            if each.opcode == "alloca" and all(n.as_int is not None for n in each.operands)
        ]

    def at(self, pointer: ir.Value) -> list[Slot]:
        return self.of_pointer.get(pointer.text, [])

    def _follow(self, alloca: ir.Instruction) -> Slot:
        uses = uses_of(self._function, alloca.value, through=("getelementptr", "phi", "select"))
        slot = Slot(alloca, alloca_size(alloca) or 0, uses.accesses, uses.derived)
        for pointer in (alloca, *uses.derived):
            self.of_pointer[pointer.value.text].append(slot)
        for user in uses.others:
            if (user.callee or "").startswith("llvm.lifetime."):
                slot.lifetime.append(user)
            elif self.is_hook(user):
                slot.is_foreign = True
            elif self._is_escape(user):
                slot.escapes.append(user)
        slot.is_foreign &= not slot.lifetime
        return slot

    def _is_escape(self, user: ir.Instruction) -> bool:
        if user.opcode != "ptrtoint":
            return user.opcode != "icmp" and not (user.callee or "").startswith(_NO_ACCESS)

        def onward(each: ir.Instruction) -> list[ir.Instruction]:
            keeps_address = each is user or each.opcode in _KEEPS_ADDRESS
            return self._function.users(each.value) if keeps_address else []

        return any(
            each.opcode in ("inttoptr", "store", "ret", "insertvalue")
            or (each.is_call and not self.is_hook(each))
            for each in closure([user], onward)
        )

    def aliases(self, slot: Slot) -> Iterator[Slot]:
        """Yields the slots that share a pointer with one."""
        for each in slot.derived:
            if each.opcode != "getelementptr":
                yield from self.at(each.value)

    def exposed(self) -> set[Slot]:
        """Returns the slots that can have no shadow, or share a pointer or copy with such."""

        def linked(slot: Slot) -> Iterator[Slot]:
            yield from self.aliases(slot)
            for copy in (each.instruction for each in slot.accesses if each.instruction.is_call):
                yield from (other for end in copy.arguments[:2] for other in self.at(end))

        seeds = (
            slot
            for slot in self.all
            if slot.escapes or slot.is_foreign or slot.size > _LARGEST_SHADOW or self._mixes(slot)
        )
        return set(closure(seeds, linked))

    def _mixes(self, slot: Slot) -> bool:
        """Returns whether some pointer leads either into it or into other memory."""
        origins = (source for each in slot.derived for source in sources(each))
        return any(not self.at(each) and each.text not in ("undef", "poison") for each in origins)

    def _sweep(self, access: PointerAccess) -> Sweep | None:
        if access not in self._sweeps:
            can_sweep = access.is_indexed and access.size and len(self.at(access.pointer)) == 1
            found = self._loops.sweep(access.instruction, access.pointer) if can_sweep else None
            self._sweeps[access] = found
        return self._sweeps[access]

    def unroll_loops(self) -> None:
        """Unrolls the loops that keep an array out of registers: checks make them look too long."""
        loops = set()
        for slot in self.all:
            if slot.escapes or slot.size > _LARGEST_IN_REGISTERS or not slot.is_users:
                continue
            sweeps = [self._sweep(each) for each in slot.accesses if each.is_indexed]
            if all(each and self._loops.is_short(each) for each in sweeps):
                loops |= {loop for each in sweeps if each for loop in each.loops}
        for block in self._function.blocks:  # in an order that is the same in every build
            for loop in (each for each in loops if each.header is block):
                self._loops.unroll(loop)

    def maybe_unwritten(self, *, only_plain: bool = False) -> list[Slot]:
        """Returns the user's slots in which a read or an escape may meet an unwritten byte."""
        slots = [s for s in self.all if s.size and (s.is_plain or not only_plain) and s.is_users]
        if not slots:
            return []
        # Each byte has a bit, which is set while the byte may be unwritten.
        effects: defaultdict[_Place, _Effect] = defaultdict(_Effect)
        extents, at_entry, position = {}, 0, 0
        for slot in slots:
            extents[slot] = (1 << slot.size) - 1 << position
            at_entry |= extents[slot]
            for start in slot.starts:
                effects[start].declares |= extents[slot]
            for place, is_write, bits in self._touches(slot):
                if is_write:
                    effects[place].writes |= bits << position
                else:
                    effects[place].reads |= bits << position
            position += slot.size
        met = _flow(self._function, effects, at_entry)
        return [slot for slot in slots if met & extents[slot]]

    def _touches(self, slot: Slot) -> Iterable[tuple[_Place, bool, int]]:
        """Yields the bytes that each instruction surely writes, or may need."""
        assert slot.alloca.element_type
        whole = (1 << slot.size) - 1
        fields = padding.field_bits(self._function.module.layout, slot.alloca.element_type)
        fields = whole if slot.alloca.operands else fields or whole
        yield from ((each, False, fields) for each in slot.escapes)
        for access in slot.accesses:
            offset, size = access.offset, access.size or 0
            if access.is_write and size and (sweep := self._sweep(access)):
                after = self._loops.completion(access.instruction, sweep)
                is_inside = any(each.block in sweep.loops[-1].blocks for each in slot.starts)
                if after and not is_inside:
                    for at in (
                        each for each in set(sweep.offsets) if 0 <= each <= slot.size - size
                    ):
                        yield after, True, (1 << size) - 1 << at
            elif not access.is_within(slot.size):
                yield access.instruction, access.is_write, 0 if access.is_write else fields
            else:
                bits = (1 << size) - 1 << offset
                needed = bits & fields or bits
                yield access.instruction, access.is_write, bits if access.is_write else needed


@dataclass
class _Effect:
    reads: int = 0
    writes: int = 0
    declares: int = 0


def _flow(function: ir.Function, effects: dict[_Place, _Effect], at_entry: int) -> int:
    """Returns the bits that are set at some read of them."""
    steps = {
        block: [effects[i] for i in (block, *block.instructions) if i in effects]
        for block in function.blocks
    }
    met = 0

    def run(block: ir.Block, state: int) -> int:
        nonlocal met
        for effect in steps[block]:
            met |= state & effect.reads
            state = state & ~effect.writes | effect.declares
        return state

    flow_forward(function, at_entry, run)
    return met
