"""Follows unwritten values through a function's registers and shadowed stack slots.

Beside each value that may be unwritten goes its taint: zero if it was written, and otherwise the
origin, which numbers the read that fetched it, with `COPIED` until something is computed from it.
A slot's shadow is a second slot that holds a taint for each byte, and an aggregate's taint is an
aggregate laid out likewise. The optimiser treats a shadow as it treats its slot, so the shadow of
an array that ends up in registers, and is seen to be written, costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from instrument import ir
from instrument.analysis import is_bulk

from . import libraries
from .markers import i32
from .slots import Slot, Slots

COPIED = 0x80
UNKNOWN_ORIGIN = 0x7F
CLEAN = i32(0)
_CASTS = (
    *("bitcast", "freeze", "trunc", "zext", "sext", "fpext", "fptrunc", "addrspacecast"),
    *("ptrtoint", "inttoptr"),
)
_OPAQUE = ("load", "alloca", "atomicrmw", "cmpxchg", "insertelement", "shufflevector", "va_arg")

Source = Callable[[ir.Instruction, ir.Value], tuple[ir.Value, ir.Value]]
"""A function from an instruction and its operands' taint to the value to use, and its taint."""


class Taints:
    """The taints and shadows of one function."""

    def __init__(
        self,
        slots: Slots,
        unwritten: Collection[Slot],
        exposed: Collection[Slot],
        sources: Mapping[ir.Instruction, Source],
        computes: Callable[[ir.Instruction], bool],
    ) -> None:
        """`unwritten` slots start out so, and `exposed` ones get no shadow.

        `sources` have taints of their own making. `computes` tells the calls whose results depend
        on their arguments alone.
        """
        self._slots, self._unwritten, self._exposed = slots, unwritten, exposed
        self._sources, self._computes = sources, computes
        self._shadowed: set[Slot] = set()
        self._tainted: set[ir.Instruction] = set()
        self._taints: dict[str, ir.Value] = {}
        self._shadows: dict[str, ir.Value] = {}
        self.choices: dict[ir.Instruction, ir.Block] = {}
        """The tainted branches that only choose values, as a `select` does, and where they meet."""

    def of(self, value: ir.Value) -> ir.Value | None:
        return self._taints.get(value.text)

    def shadow(self, pointer: ir.Value) -> ir.Value | None:
        return self._shadows.get(pointer.text)

    def build(
        self,
        function: ir.Function,
        seeds: Iterable[ir.Instruction],
        origin: Callable[[ir.Instruction], int],
    ) -> None:
        """Inserts the taints and shadows.

        `seeds` are the sources that need no tainted operand. An origin of zero is no source.
        """
        self._flow = ir.ControlFlow(function)
        self._spread(function, [*seeds], [s for s in self._unwritten if s not in self._exposed])
        if not self._tainted and not self._shadowed:
            return
        slots = [slot for slot in self._slots.all if slot in self._shadowed]
        derived = {each for slot in slots for each in slot.derived}
        writes = {each.instruction for slot in slots for each in slot.accesses if each.is_write}
        ordered = [i for block in self._flow.order for i in block.instructions]
        for slot in slots:
            self._add_shadow(slot)
        phis: list[tuple[ir.Instruction, ir.Instruction, dict[str, ir.Value]]] = []
        for each in ordered:
            if each.opcode == "phi":
                for chosen, made in (derived, self._shadows), (self._tainted, self._taints):
                    if each in chosen:
                        type = each.type if made is self._shadows else _taint_type(each)
                        phis.append((each, ir.Builder.before(each).phi(type), made))
                        made[each.value.text] = phis[-1][1].value
                continue
            if each in derived:
                self._shadows[each.value.text] = self._derive(each)
            if each in writes:
                self._write(each)
            if each in self._sources and each in self._tainted:
                given = self._combine(ir.Builder.before(each), each.operands[1:2])
                value, self._taints[value.text] = self._sources[each](each, given)
            elif each in self._tainted:
                self._taints[each.value.text] = self._compute(each, origin)
        for original, phi, made in phis:
            nothing = ir.Value(phi.type, "zeroinitializer")
            incoming = {block: made.get(value.text, nothing) for value, block in original.incoming}
            for branch, join in self.choices.items() if phi.type == ir.I32 else ():
                for block in incoming if join is original.block else ():
                    if (
                        branch.block
                        and block in self._flow.graph
                        and self._flow.dominates(branch.block, block)
                    ):
                        builder = ir.Builder.before(block.terminator)
                        condition = self._computed(builder, branch.operands[:1])
                        incoming[block] = _worse(builder, incoming[block], condition)
            for _, block in original.incoming:
                phi.add_incoming(incoming[block], block)

    def _spread(
        self, function: ir.Function, values: list[ir.Instruction], slots: list[Slot]
    ) -> None:
        while values or slots:
            if slots:
                if (slot := slots.pop()) in self._shadowed or slot in self._exposed:
                    continue
                self._shadowed.add(slot)
                slots += self._slots.aliases(slot)
                for read in (each.instruction for each in slot.accesses if not each.is_write):
                    if read.is_call:
                        slots += self._slots.at(read.arguments[0])
                    else:
                        values.append(read)
            elif (value := values.pop()) not in self._tainted:
                self._tainted.add(value)
                for user in function.users(value.value):
                    if user.opcode == "store" and user.operands[0] == value.value:
                        slots += self._slots.at(user.operands[1])
                    elif user.opcode == "br" and (join := self._end_of_choice(user)):
                        self.choices[user] = join
                        values += join.phis
                    elif user.reference and self._passes_on(user):
                        values.append(user)

    def _end_of_choice(self, branch: ir.Instruction) -> ir.Block | None:
        """Returns where a branch's ways meet, if they only compute, as in `x > 0 ? x : 0`."""
        assert branch.block
        join = self._flow.post_dominator(branch.block)
        if not join or libraries.is_under_tiled_algorithm(libraries.stack_of(branch)):
            return None
        if libraries.is_libdevice(branch.stack):
            return join
        ways = [each for each in branch.successors if each is not join]
        for block in ways:
            is_in_loop = self._flow.loop_of(block) is not self._flow.loop_of(branch.block)
            if (
                block is branch.block
                or is_in_loop
                or not all(map(self._is_pure, block.instructions))
            ):
                return None
            ways += {*block.successors} - {join, *ways}
        return join

    def _is_pure(self, each: ir.Instruction) -> bool:
        if each.is_call:
            return self._computes(each) or self._slots.is_hook(each)
        return each.opcode not in ("store", "atomicrmw", "cmpxchg", "fence")

    def _passes_on(self, user: ir.Instruction) -> bool:
        if user.opcode not in ("phi", *_CASTS) and libraries.is_under_warp_algorithm(user.stack):
            return False
        if user.is_call:
            return user in self._sources or self._computes(user)
        return user.opcode not in _OPAQUE and not _clears_bit_field(user)

    def _add_shadow(self, slot: Slot) -> None:
        alignment = slot.alloca.alignment or 1
        function = slot.alloca.function
        text = f"{function.new_reference()} = alloca [{slot.size} x i8], align {alignment}"
        shadow = function.blocks[0].insert(text, function.blocks[0].first).value
        self._shadows[slot.alloca.value.text] = shadow
        size = ir.Value.integer(ir.I64, slot.size)
        for builder in lifetime_starts(slot):
            if slot in self._unwritten:
                _fill(builder, slot.alloca.value, 0, size, alignment)
            _fill(builder, shadow, -int(slot in self._unwritten), size, alignment)
        for marker in slot.lifetime:
            ir.Builder.before(marker).call(marker.callee or "", [shadow])

    def _derive(self, pointer: ir.Instruction) -> ir.Value:
        builder, (first, *others) = ir.Builder.after(pointer), pointer.operands
        if pointer.opcode == "select":
            return builder.select(first, *(self._shadows.get(each.text, each) for each in others))
        return builder.compute(pointer, [self._shadows[first.text], *others])

    def _write(self, write: ir.Instruction) -> None:
        builder = ir.Builder.before(write)
        if write.opcode == "store":
            value, pointer = write.operands
            bytes = self._as_bytes(builder, value, _bytes_type(write, value.type))
            builder.emit(f"store {bytes}, {self.shadow(pointer)}, align {write.alignment or 1}")
            return
        assert is_bulk(write) and write.block
        to, source, size = write.arguments[:3]
        if shadow := self.shadow(source):
            copy = write.block.insert(write.text, write)
            copy.set_operand(0, self._shadows[to.text])
            copy.set_operand(1, shadow)
            copy.metadata = {k: v for k, v in copy.metadata.items() if k == "dbg"}
        else:
            size = builder.convert(size, ir.I64)
            _fill(builder, self._shadows[to.text], 0, size, write.argument_alignment(0))

    def _compute(self, each: ir.Instruction, origin: Callable[[ir.Instruction], int]) -> ir.Value:
        builder, operands = ir.Builder.after(each), each.operands
        if each.opcode == "load":
            type = _bytes_type(each, each.type)
            place = f"{self.shadow(operands[0])}, align {each.alignment or 1}"
            taint = _from_bytes(builder, builder.emit(f"load {type}, {place}", type))
            if taint.type != ir.I32:
                return taint
            number = origin(each)
            is_copied = builder.compare("uge", taint, COPIED)
            return builder.select(is_copied, i32(number and number | COPIED), taint)
        path = ", ".join(map(str, each.indices))
        if each.opcode == "extractvalue":
            whole = self._as_bytes(builder, operands[0], operands[0].type)
            return _from_bytes(builder, builder.emit(f"extractvalue {whole}, {path}", each.type))
        if each.opcode == "insertvalue":
            whole, member = (self._as_bytes(builder, value, value.type) for value in operands)
            return builder.emit(f"insertvalue {whole}, {member}, {path}", each.type)
        nothing = ir.Value(_taint_type(each), "zeroinitializer")
        if each.opcode in _CASTS:
            return self.of(operands[0]) or nothing
        if each.opcode == "select" and operands[0].type == ir.I1:
            ways = (self.of(value) or nothing for value in operands[1:])
            chosen = builder.select(operands[0], *ways)
            if chosen.type != ir.I32 or not self.of(operands[0]):
                return chosen
            return _worse(builder, chosen, self._computed(builder, operands[:1]))
        merge = self._combine if _repacks(each) else self._computed
        taint = merge(builder, each.arguments if each.is_call else operands)
        return taint if nothing.type == ir.I32 else _spread_over(builder, taint, each.type)

    def _computed(self, builder: ir.Builder, values: Iterable[ir.Value]) -> ir.Value:
        return builder.binary("and", self._combine(builder, values), COPIED - 1)

    def _combine(self, builder: ir.Builder, values: Iterable[ir.Value]) -> ir.Value:
        worst, *others = [t for t in map(self.of, values) if t and t.type == ir.I32] or [CLEAN]
        for other in others:
            worst = _worse(builder, worst, other)
        return worst

    def _as_bytes(self, builder: ir.Builder, value: ir.Value, type: ir.Type) -> ir.Value:
        """Returns a value of `type` that has the taint in each byte."""
        if not (taint := self.of(value)):
            return ir.Value(type, "zeroinitializer")
        return taint if taint.type != ir.I32 else _spread_over(builder, taint, type)


def lifetime_starts(slot: Slot) -> list[ir.Builder]:
    """Returns a builder for each place where a slot's life starts."""
    starts = [ir.Builder.after(each) for each in slot.starts]
    return starts or [ir.Builder.after(slot.alloca)]


def is_aggregate(layout: ir.Layout, type: ir.Type) -> bool:
    return isinstance(layout.resolve(type), ir.StructType | ir.ArrayType)


def _taint_type(value: ir.Instruction) -> ir.Type:
    return value.type if is_aggregate(value.function.module.layout, value.type) else ir.I32


def _bytes_type(access: ir.Instruction, type: ir.Type) -> ir.Type:
    layout = access.function.module.layout
    return type if is_aggregate(layout, type) else ir.IntType(8 * layout.store_size(type))


def _from_bytes(builder: ir.Builder, bytes: ir.Value) -> ir.Value:
    """Builds a taint. A scalar's is its first byte's, since later ones may be padding."""
    if is_aggregate(builder.module.layout, bytes.type):
        return bytes
    return builder.binary("and", builder.convert(bytes, ir.I32), 0xFF)


def _spread_over(builder: ir.Builder, taint: ir.Value, type: ir.Type) -> ir.Value:
    layout = builder.module.layout
    if isinstance(layout.resolve(type), ir.StructType | ir.ArrayType):
        members = (_spread_over(builder, taint, each) for each, _ in layout.members(type))
        return builder.aggregate(type, members)
    if type == ir.I1:  # it has no room for an origin
        return ir.Value.integer(type, 0)
    size = layout.store_size(type)
    ones = ir.Value.integer(ir.IntType(8 * size), int.from_bytes(b"\1" * size))
    return builder.convert(builder.binary("mul", builder.convert(taint, ones.type), ones), type)


def _worse(builder: ir.Builder, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.call("llvm.umax.i32", [first, second], ir.I32)


def _fill(builder: ir.Builder, start: ir.Value, byte: int, size: ir.Value, alignment: int) -> None:
    name = "llvm.memset.p0.i64"
    builder.module.declare(name, ir.FunctionType(ir.VOID, (ir.PTR, ir.I8, ir.I64, ir.I1)))
    builder.emit(f"call void @{name}(ptr align {alignment} {start.text}, i8 {byte}, {size}, i1 0)")


def _repacks(each: ir.Instruction) -> bool:
    """Returns whether it may only move bytes about, as lifted code does to copy a struct."""
    is_permutation = each.assembly and each.assembly.template.startswith("prmt.")
    is_bitwise = each.opcode in ("shl", "lshr", "and", "or") and each.type != ir.I1
    return each.function.module.is_lifted and bool(is_permutation or is_bitwise)


def _clears_bit_field(user: ir.Instruction) -> bool:
    """Returns whether it makes room for bits, as in `x = x & ~mask | bits`, which writes all."""
    if user.opcode != "and":
        return False
    sources = (user.function.definition(each) for each in user.operands)
    place_of = partial(ir.decompose, user.function)
    places = [place_of(each.operands[0]) for each in sources if each and each.opcode == "load"]
    pending = [user]
    for value in pending:
        for each in user.function.users(value.value):
            if each.opcode == "store" and place_of(each.operands[1]) in places:
                return value is not user or user.operands[1].as_int is not None
            if each.opcode == "or" and value is user:
                pending.append(each)
    return False
