"""Turns a run of markers into one quick test, and the exact checks for when it fails."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from instrument import ir

from .markers import Detail, Marker, i32, is_marker_name

_READ = ir.FunctionType(ir.I32, (ir.I32, ir.PTR, ir.I32, ir.PTR, ir.I32, ir.I32))
_FUNCTIONS = {
    "initcheck_is_suspect": ir.FunctionType(ir.I1, (ir.I32, ir.PTR, ir.I32)),
    "initcheck_read": _READ,
    "initcheck_write": ir.FunctionType(ir.VOID, (ir.I32, ir.PTR, ir.I32, ir.I32)),
}
MOST_WORDS = 16
"""The most words in one run, since each holds a register until the test."""
_UNSPILLED_WORDS = 2
_PADDED = Detail.HOLDS_PADDING | Detail.AMID_PADDING


def declare_functions(module: ir.Module) -> list[ir.Function]:
    """Declares what a module's markers will expand to."""
    calls = module.calls_to(each.name for each in module.functions if is_marker_name(each.name))
    is_padded = any(Marker.of(call).detail & _PADDED for call in calls)
    wanted = _FUNCTIONS | ({"initcheck_padded_read": _READ} if is_padded else {})
    return [module.declare(name, type) for name, type in wanted.items()]


@dataclass(eq=False)
class _Word:
    """A part of an access, of at most four bytes."""

    piece: int
    shift: int
    offset: int
    detail: ir.Value
    value: ir.Value
    slot: ir.Value | None = None
    """The stack slot that holds it during the exact checks."""

    def is_wanted(self) -> bool:
        return bool((self.detail.as_int or 0) >> 3 & 15)

    def get(self, builder: ir.Builder) -> ir.Value:
        return builder.emit(f"load volatile i32, {self.slot}", ir.I32) if self.slot else self.value

    def set(self, builder: ir.Builder, value: ir.Value) -> None:
        self.value = value
        if self.slot:
            builder.emit(f"store volatile {value}, {self.slot}")


class Expander:
    """The expansion of one function's markers, which share their spill slots."""

    def __init__(self, function: ir.Function) -> None:
        self._function = function

    @cached_property
    def _spill_slots(self) -> ir.Value:
        """The slots that hold words during the rare calls, so that no register has to."""
        return ir.Builder(self._function.blocks[0]).alloca(ir.ArrayType(MOST_WORDS, ir.I32))

    def expand(self, calls: Sequence[ir.Instruction], before: ir.Instruction) -> None:
        assert before.block
        hot = ir.Builder(before.block, before, calls[0].metadata.get("dbg"))
        markers = [Marker.of(call) for call in calls]
        accesses = [(marker, list(_words(hot, marker))) for marker in markers]
        is_suspect = ir.Value.integer(ir.I1, 0)
        for marker, words in accesses:
            for word in filter(_Word.is_wanted, words):
                arguments = [word.value, hot.offset(marker.address, word.offset), word.detail]
                test = hot.call("initcheck_is_suspect", arguments, ir.I1)
                is_suspect = hot.binary("or", test, is_suspect)
        head = hot.block
        with hot.when(is_suspect, likely=False) as cold:
            every_word = [word for _, words in accesses for word in words]
            if len(every_word) > _UNSPILLED_WORDS:
                for index, word in enumerate(every_word[:MOST_WORDS]):
                    word.slot = cold.offset(self._spill_slots, 4 * index)
                    word.set(cold, word.value)
            for marker, words in accesses:
                _check(cold, marker, words)
            results = [list(_pieces(cold, marker, words)) for marker, words in accesses]

        for call, marker, values in zip(calls, markers, results, strict=True):
            result = ir.Value(call.type, "poison")
            for index, value in enumerate(values):
                sources = [(marker.pieces[index].value, head), (value, cold.block)]
                merged = hot.phi(value.type, sources).value
                result = hot.emit(f"insertvalue {result}, {merged}, {index}", call.type)
            if marker.is_read:
                self._function.replace_uses(call.value, result)
            call.erase()


def _words(builder: ir.Builder, marker: Marker) -> Iterator[_Word]:
    for index, piece in enumerate(marker.pieces):
        size = builder.module.layout.store_size(piece.value.type)
        bits = builder.convert(piece.value, ir.I64 if size > 4 else ir.I32)
        for start in range(0, size, 4):
            length = min(4, size - start)
            detail = marker.detail | length | (piece.wanted >> start & (1 << length) - 1) << 3
            if piece.offset % 4:
                detail &= ~int(Detail.ALIGNED)
            value = builder.convert(builder.binary("lshr", bits, 8 * start), ir.I32)
            yield _Word(index, 8 * start, piece.offset + start, i32(detail), value)


def _check(builder: ir.Builder, marker: Marker, words: Sequence[_Word]) -> None:
    base, constant = _recompute(builder, marker.address)
    silence = i32(0)  # an access counts once, however many of its words are unwritten
    for word in filter(_Word.is_wanted, words):
        value = word.get(builder)
        place = [value, base, i32(constant + word.offset)]
        if marker.is_read:
            about = [marker.shared_object, marker.site, builder.binary("or", word.detail, silence)]
            name = "initcheck_padded_read" if marker.detail & _PADDED else "initcheck_read"
            clean = builder.call(name, [*place, *about], ir.I32)
            if not marker.detail & _PADDED:  # where zeros may be no fault
                is_faulty = builder.compare("ne", clean, word.get(builder))
                silence = builder.select(is_faulty, i32(Detail.SILENT), silence)
            word.set(builder, clean)
        else:
            builder.call("initcheck_write", [*place, word.detail])


def _pieces(builder: ir.Builder, marker: Marker, words: Sequence[_Word]) -> Iterator[ir.Value]:
    """Yields what a read gives the program."""
    for index, piece in enumerate(marker.pieces if marker.is_read else ()):
        parts = [word for word in words if word.piece == index]
        whole = ir.Value.integer(ir.I64 if len(parts) > 1 else ir.I32, 0)
        for word in parts:
            bits = builder.convert(word.get(builder), whole.type)
            whole = builder.binary("or", builder.binary("shl", bits, word.shift), whole)
        yield builder.convert(whole, piece.value.type)


def _recompute(builder: ir.Builder, pointer: ir.Value) -> tuple[ir.Value, int]:
    """Returns an address as a base and a constant, so that unrolled accesses share registers."""
    address = ir.decompose(builder.function, pointer)
    if abs(address.constant) >> 30:
        return pointer, 0
    base = address.base
    for index, stride in address.terms:
        step = builder.binary("mul", builder.cast("sext", index, ir.I64), stride)
        base = builder.offset(base, step)
    return builder.convert(base, ir.PTR), address.constant
