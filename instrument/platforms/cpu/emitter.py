"""Writes native IR: arithmetic as Python expressions, and access to the running thread."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from instrument import ir
from instrument.platforms.cpu import abi

# Runtime functions that only compute, so a kernel that calls them can still run as a loop.
PURE_FUNCTIONS = frozenset(
    abi.RUNTIME_PREFIX + name
    for name in (
        *("rounded_f32", "rounded_f64", "encode_real", "encode_integer", "decode"),
        "find_nth_set",
    )
)


class Unsupported(Exception):
    """Something that the CPU device lacks. It is reported if a thread ever reaches it."""


@dataclass(frozen=True)
class Word:
    """An integer or real value. Operators emit instructions; `>>` is the logical shift."""

    code: Emitter
    value: ir.Value

    @property
    def type(self) -> ir.Type:
        return self.value.type

    @property
    def bits(self) -> int:
        return self.code.module.layout.bits(self.type)

    @property
    def _is_real(self) -> bool:
        return isinstance(self.type, ir.FloatType)

    def like(self, other: Word | float) -> Word:
        """`other`, which becomes a constant of this type if it is a number."""
        if isinstance(other, Word):
            return other
        if not self._is_real:
            return self.code.integer(int(other), self.bits)
        return self.code.word(ir.Value(self.type, "0x" + struct.pack(">d", other).hex().upper()))

    def apply(self, opcode: str, other: Word | float) -> Word:
        return self.code.word(self.code.builder.binary(opcode, self.value, self.like(other).value))

    def __add__(self, other: Word | float) -> Word:
        return self.apply("fadd" if self._is_real else "add", other)

    def __sub__(self, other: Word | float) -> Word:
        return self.apply("fsub" if self._is_real else "sub", other)

    def __mul__(self, other: Word | float) -> Word:
        return self.apply("fmul" if self._is_real else "mul", other)

    def __truediv__(self, other: Word | float) -> Word:
        return self.apply("fdiv", other)

    def __and__(self, other: Word | int) -> Word:
        return self.apply("and", other)

    def __or__(self, other: Word | int) -> Word:
        return self.apply("or", other)

    def __xor__(self, other: Word | int) -> Word:
        return self.apply("xor", other)

    def __lshift__(self, other: Word | int) -> Word:
        return self.apply("shl", other)

    def __rshift__(self, other: Word | int) -> Word:
        return self.apply("lshr", other)

    def __neg__(self) -> Word:
        if not self._is_real:
            return self.like(0) - self
        return self.code.word(self.code.builder.emit(f"fneg {self.value}", self.type))

    def __invert__(self) -> Word:
        return self ^ -1

    def compare(self, predicate: str, other: Word | float) -> Word:
        opcode = "fcmp" if self._is_real else "icmp"
        text = f"{opcode} {predicate} {self.value}, {self.like(other).value.text}"
        return self.code.word(self.code.builder.emit(text, ir.I1))

    def choose(self, if_true: Word, if_false: Word | float) -> Word:
        chosen = self.code.builder.select(self.value, if_true.value, if_true.like(if_false).value)
        return self.code.word(chosen)

    def unless(self, condition: Word, instead: Word | float) -> Word:
        return condition.choose(self.like(instead), self)

    def cast(self, opcode: str, type: ir.Type) -> Word:
        return self.code.word(self.code.builder.cast(opcode, self.value, type))

    def resize(self, bits: int, signed: bool = False) -> Word:
        opcode = "trunc" if bits < self.bits else "sext" if signed else "zext"
        return self.cast(opcode, ir.IntType(bits))

    def reinterpret(self, type: ir.Type) -> Word:
        return self.code.word(self.code.builder.convert(self.value, type))

    def as_integer(self) -> Word:
        return self.reinterpret(ir.IntType(self.bits))

    def intrinsic(self, name: str, *others: Word | float) -> Word:
        """Call `llvm.NAME`, overloaded on this value's type."""
        arguments = [self.value, *(self.like(other).value for other in others)]
        suffix = type_suffix(self.type)
        return self.code.word(self.code.builder.call(f"llvm.{name}.{suffix}", arguments, self.type))

    def pieces(self, count: int) -> list[Word]:
        """Its equal parts, lowest first."""
        width = self.bits // count
        return [(self >> width * i if i else self).resize(width) for i in range(count)]


def join(pieces: list[Word]) -> Word:
    """The opposite of `Word.pieces`."""
    width = pieces[0].bits
    whole = pieces[0].resize(width * len(pieces))
    for index, piece in enumerate(pieces[1:], 1):
        whole |= piece.resize(whole.bits) << width * index
    return whole


def type_suffix(type: ir.Type) -> str:
    """A type as it is spelled in an overloaded intrinsic's name."""
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{type_suffix(type.element)}"
    if isinstance(type, ir.FloatType):
        return "bf16" if type.spelling == "bfloat" else f"f{type.bits}"
    return str(type)


class Emitter:
    def __init__(self, builder: ir.Builder) -> None:
        self.builder = builder
        self.module = builder.module

    @classmethod
    def before(cls, instruction: ir.Instruction) -> Emitter:
        return cls(ir.Builder.before(instruction))

    def word(self, value: ir.Value) -> Word:
        return Word(self, value)

    def integer(self, number: int, bits: int = 32) -> Word:
        return self.word(ir.Value.integer(ir.IntType(bits), number))

    @contextmanager
    def when(self, condition: Word, *, likely: bool | None = None) -> Iterator[None]:
        """What is emitted inside the `with` runs only if `condition` holds."""
        outer = self.builder
        with outer.when(condition.value, likely=likely) as self.builder:
            try:
                yield
            finally:
                self.builder = outer

    def runtime(self, name: str, *arguments: Word | int, result: ir.Type = ir.VOID) -> Word:
        """Call a function of the CPU runtime; numbers are passed as 32 bits."""
        name = abi.RUNTIME_PREFIX + name
        values = [(self.integer(a) if isinstance(a, int) else a).value for a in arguments]
        # Merged calls would lose the lines that a diagnosis reads from their return addresses.
        attributes = ["memory(none)", "willreturn"] if name in PURE_FUNCTIONS else ["nomerge"]
        type = ir.FunctionType(result, tuple(value.type for value in values))
        self.module.declare(name, type, ["nounwind", *attributes])
        return self.word(self.builder.call(name, values, result))

    def trap(self) -> None:
        self.module.declare("llvm.trap", ir.FunctionType(ir.VOID, ()))
        self.builder.emit("call void @llvm.trap() nomerge")

    def fail_unsupported(self, what: str) -> None:
        self.runtime("unsupported", self.word(self.module.add_string(what.encode())))

    def _invariant_load(self, type: ir.Type, address: ir.Value) -> ir.Value:
        empty = self.module.metadata.add("!{}")
        return self.builder.emit(f"load {type}, {address}, !invariant.load {empty}", type)

    def thread(self) -> ir.Value:
        """The address of the running `ThreadContext`."""
        empty, eight = map(self.module.metadata.add, ("!{}", "!{i64 8}"))
        pointer = self.builder.emit(
            f"load {abi.THREAD_RELATIVE}, {abi.thread_offset(self.module)}, "
            f"!invariant.load {empty}, !dereferenceable {eight}, !align {eight}, !noundef {empty}",
            abi.THREAD_RELATIVE,
        )
        return self._invariant_load(ir.PTR, pointer)

    def _field_address(self, field: abi.Field) -> ir.Value:
        return self.builder.offset(self.thread(), field.offset)

    def fixed(self, field: abi.Field) -> Word:
        """A field that keeps its value for as long as the thread lives."""
        return self.word(self._invariant_load(field.type, self._field_address(field)))

    def get(self, field: abi.Field) -> Word:
        address = self._field_address(field)
        return self.word(self.builder.load(field.type, address))

    def set(self, field: abi.Field, word: Word) -> None:
        self.builder.store(word.value, self._field_address(field))

    def lane(self) -> Word:
        return self.fixed(abi.RANK) & abi.WARP_SIZE - 1

    # A pointer to shared memory is a real address. Only as an integer is it an offset in the
    # block's window, as on the GPU.

    def shared_offset(self, pointer: Word) -> Word:
        return pointer.as_integer() - self.fixed(abi.SHARED_WINDOW).as_integer()

    def shared_pointer(self, offset: Word) -> Word:
        window = self.fixed(abi.SHARED_WINDOW).value
        return self.word(self.builder.offset(window, offset.resize(32).resize(64).value))

    def is_shared(self, pointer: Word) -> Word:
        return self.shared_offset(pointer).compare("ult", abi.SHARED_WINDOW_BYTES)
