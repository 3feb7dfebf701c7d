"""Decodes the text of one instruction or constant expression."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from instrument.ir.layout import Layout
from instrument.ir.reader import CASTS, IRSyntaxError, Reader
from instrument.ir.types import (
    I1,
    METADATA,
    PTR,
    VOID,
    FunctionType,
    PointerType,
    StructType,
    Type,
    VectorType,
)
from instrument.ir.values import Value, unquote

Span = tuple[int, int]
CALL_PREFIXES = ("tail", "musttail", "notail")
_BINARY = (
    *("add", "sub", "mul", "udiv", "sdiv", "urem", "srem", "shl", "lshr", "ashr"),
    *("and", "or", "xor", "fadd", "fsub", "fmul", "fdiv", "frem"),
)


@dataclass
class Decoded:
    """The parts of an instruction, with the spans of its text that an edit would replace."""

    type: Type = VOID
    operands: list[Value] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    element_type: Type | None = None
    indices: list[int] = field(default_factory=list)
    alignment: int | None = None
    scope: str | None = None
    incoming_blocks: list[str] = field(default_factory=list)
    incoming_spans: list[Span] = field(default_factory=list)
    argument_attributes: list[list[str]] = field(default_factory=list)
    argument_spans: list[Span] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    attributes_span: Span = (0, 0)


def decode(text: str, layout: Layout) -> Decoded:
    try:
        return _Decoder(text, layout).decode()
    except (ValueError, LookupError):  # too few operands, or an index outside its type
        raise IRSyntaxError(f"malformed instruction: {text.strip()[:300]}") from None


class _Decoder:
    def __init__(self, text: str, layout: Layout) -> None:
        self.reader = Reader(text)
        self.layout = layout
        self.result = Decoded()
        self.is_expression = False

    def decode(self) -> Decoded:
        reader = self.reader
        if reader.peek(1) == "=":
            reader.position += 2
        if reader.peek() in CALL_PREFIXES:
            self.result.flags.append(reader.take())
        opcode = reader.take()
        if opcode not in _FORMS:
            raise IRSyntaxError(f"the instruction {opcode!r} is not supported")
        if opcode not in ("fence", "unreachable"):
            self.flags()
        _FORMS[opcode](self)
        self.trailer()
        return self.result

    def flags(self) -> None:
        reader = self.reader
        while not reader.at_type():
            if reader.accept("("):
                self.is_expression = True
                return
            if reader.peek(1) == "(" and reader.peek() in _BARE_BEFORE_PARENTHESIS:
                self.result.flags.append(reader.take())
            else:
                self.result.flags.append(reader.attribute())

    def trailer(self) -> None:
        reader = self.reader
        while (token := reader.peek()) and token[0] not in "!)":
            reader.take()
            if token == "align":
                self.result.alignment = reader.number()
            elif token == "syncscope":
                reader.expect("(")
                self.result.scope = unquote(reader.take()).decode()
                reader.expect(")")
            elif token != ",":
                self.result.flags.append(token)

    def operand(self, type: Type | None = None) -> Value:
        type = type or self.reader.type()
        start = self.reader.position
        if type == METADATA and self.reader.at_type():
            self.reader.value(self.reader.type())
            value = Value(type, self.reader.text_from(start))
        else:
            value = self.reader.value(type)
        self.result.operands.append(value)
        self.result.spans.append(self.reader.span_from(start))
        return value

    def more_operands(self) -> list[Value]:
        """Takes `, type value` for as long as there are any; returns all operands."""
        while self.reader.accept(",") and self.reader.at_type():
            self.operand()
        return self.result.operands

    def operands(self) -> list[Value]:
        self.operand()
        return self.more_operands()

    def like_first(self) -> None:
        self.result.type = self.operands()[0].type

    def no_result(self) -> None:
        if self.reader.at_type() and not self.reader.accept("void"):
            self.operands()

    def binary(self) -> None:
        self.result.type = self.operand().type
        self.reader.expect(",")
        self.operand(None if self.is_expression else self.result.type)

    def compare(self) -> None:
        self.binary()
        compared = self.result.type
        self.result.type = (
            VectorType(compared.count, I1) if isinstance(compared, VectorType) else I1
        )

    def cast(self) -> None:
        self.operand()
        self.reader.expect("to")
        self.result.type = self.reader.type()

    def select(self) -> None:
        self.result.type = self.operands()[-1].type

    def alloca(self) -> None:
        self.result.element_type = self.reader.type()
        self.more_operands()
        self.result.type = PTR
        if self.reader.accept("align"):
            self.result.alignment = self.reader.number()
            self.reader.accept(",")
        if self.reader.peek() == "addrspace":
            self.result.type = PointerType(self.reader.address_space())

    def load(self) -> None:
        self.result.type = self.result.element_type = self.reader.type()
        self.more_operands()

    def store(self) -> None:
        self.result.element_type = self.operands()[0].type

    def atomicrmw(self) -> None:
        self.result.type = self.result.element_type = self.operands()[-1].type

    def cmpxchg(self) -> None:
        self.result.element_type = self.operands()[-1].type
        self.result.type = StructType((self.result.element_type, I1))

    def getelementptr(self) -> None:
        self.result.element_type = self.reader.type()
        self.reader.expect(",")
        base, *indices = self.operands()
        self.result.type = base.type
        for index in indices:
            if isinstance(index.type, VectorType) and not isinstance(base.type, VectorType):
                self.result.type = VectorType(index.type.count, base.type)

    def insertvalue(self) -> None:
        self.like_first()
        while self.reader.peek().isdigit():
            self.result.indices.append(self.reader.number())
            self.reader.accept(",")

    def extractvalue(self) -> None:
        self.insertvalue()
        for index in self.result.indices:
            self.result.type = self.layout.member(self.result.type, index)[0]

    def extractelement(self) -> None:
        self.result.type = self.layout.member(self.operands()[0].type, 0)[0]

    def shufflevector(self) -> None:
        first, *_, mask = self.operands()
        if not isinstance(first.type, VectorType) or not isinstance(mask.type, VectorType):
            raise self.reader.error("vectors")
        self.result.type = VectorType(mask.type.count, first.type.element)

    def va_arg(self) -> None:
        self.operand()
        self.reader.expect(",")
        self.result.type = self.reader.type()

    def phi(self) -> None:
        reader = self.reader
        self.result.type = reader.type()
        while reader.accept("["):
            self.operand(self.result.type)
            reader.expect(",")
            self.result.incoming_blocks.append(reader.take())
            self.result.incoming_spans.append(reader.span_from(reader.position - 1))
            reader.expect("]")
            reader.accept(",")

    def switch(self) -> None:
        self.operand()
        self.reader.expect(",")
        if self.reader.peek() != "[":
            self.operand()
        self.listed_operands()

    def listed_operands(self) -> None:
        self.reader.expect("[")
        while not self.reader.accept("]"):
            self.operand()
            self.reader.accept(",")

    def landingpad(self) -> None:
        self.result.type = self.reader.type()
        while self.reader.peek() in ("cleanup", "catch", "filter"):
            if self.reader.take() != "cleanup":
                self.operand()

    def call(self) -> None:
        reader, result = self.reader, self.result
        result.type = reader.type()
        explicit = reader.function_type(result.type) if reader.peek() == "(" else None
        self.operand(PTR)
        callee = result.operands.pop(), result.spans.pop()
        reader.expect("(")
        while not reader.accept(")"):
            if not reader.accept("..."):
                self.argument()
            reader.accept(",")
        types = tuple(argument.type for argument in result.operands)
        result.element_type = explicit or FunctionType(result.type, types)
        start = reader.span_from(reader.position - 1)[1]
        while reader.peek() not in ("", ",", "[", "to"):
            result.attributes.append(reader.attribute())
        result.attributes_span = start, reader.span_from(reader.position - 1)[1]
        self.bundles()
        if reader.accept("to"):
            self.operand()
            if reader.accept("unwind"):
                self.operand()
            else:
                self.listed_operands()
        result.operands.append(callee[0])
        result.spans.append(callee[1])

    def argument(self) -> None:
        start = self.reader.position
        type = self.reader.type()
        attributes = [] if type == METADATA else self.reader.attributes_before_value()
        self.operand(type)
        self.result.argument_attributes.append(attributes)
        self.result.argument_spans.append(self.reader.span_from(start))

    def bundles(self) -> None:
        if self.reader.accept("["):
            while not self.reader.accept("]"):
                if self.reader.at_type():
                    self.operand()
                else:
                    self.reader.take()


_BARE_BEFORE_PARENTHESIS = ("inbounds", "nuw", "nsw", "nusw")
_FORMS: dict[str, Callable[[_Decoder], None]] = {
    **dict.fromkeys(_BINARY, _Decoder.binary),
    **dict.fromkeys(CASTS, _Decoder.cast),
    **dict.fromkeys(("icmp", "fcmp"), _Decoder.compare),
    **dict.fromkeys(("fneg", "freeze", "insertelement"), _Decoder.like_first),
    **dict.fromkeys(("ret", "br", "resume", "fence", "unreachable"), _Decoder.no_result),
    **dict.fromkeys(("call", "invoke", "callbr"), _Decoder.call),
    **dict.fromkeys(("switch", "indirectbr"), _Decoder.switch),
    **{
        opcode: getattr(_Decoder, opcode)
        for opcode in (
            *("select", "alloca", "load", "store", "atomicrmw", "cmpxchg", "getelementptr"),
            *("insertvalue", "extractvalue", "extractelement", "shufflevector", "va_arg"),
            *("phi", "landingpad"),
        )
    },
}
