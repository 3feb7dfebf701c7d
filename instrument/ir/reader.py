"""Tokens, types, values and attributes: the grammar that all of a module shares."""

from __future__ import annotations

import functools
import re

from instrument.ir.types import (
    FLOAT_BITS,
    PTR,
    ArrayType,
    FloatType,
    FunctionType,
    IntType,
    NamedType,
    PlainType,
    PointerType,
    StructType,
    Type,
    VectorType,
)
from instrument.ir.values import Value
from instrument.support.errors import InstrumentError

NAME = r'(?:[-a-zA-Z$._0-9]+|"[^"]*")'
_TOKEN = re.compile(rf'[%@$]{NAME}|[c!]?"[^"]*"|[!#]?[-+a-zA-Z$._0-9\\]+|;.*|\S')
_SYMBOL = re.compile(rf'[%@]{NAME}|"[^"]*"')
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_PLAIN_TYPES = frozenset(["void", "label", "metadata", "token", "x86_amx", "opaque"])
CASTS = frozenset(
    [
        *("trunc", "zext", "sext", "fptrunc", "fpext", "fptoui", "fptosi", "uitofp", "sitofp"),
        *("ptrtoint", "ptrtoaddr", "inttoptr", "bitcast", "addrspacecast"),
    ]
)
EXPRESSIONS = CASTS | {"getelementptr", "add", "sub", "xor"}
_CALL_LIKE_CONSTANTS = EXPRESSIONS | {
    *("splat", "blockaddress", "ptrauth", "extractelement", "insertelement", "shufflevector")
}
_VALUE_WORDS = _CALL_LIKE_CONSTANTS | {
    *("true", "false", "null", "none", "undef", "poison", "zeroinitializer", "asm"),
    *("dso_local_equivalent", "no_cfi"),
}
MAX_NESTING = 200


class IRSyntaxError(InstrumentError):
    """Text that is not in LLVM's printed form."""


def symbols_in(text: str, sigil: str) -> list[str]:
    """Returns the `%` or `@` names in `text`, outside strings, without decoding it."""
    return [found for found in _SYMBOL.findall(text) if found[0] == sigil]


def substitute(text: str, replacements: dict[str, str]) -> str:
    """Returns `text` with `%` and `@` names replaced, outside strings."""
    return _SYMBOL.sub(lambda found: replacements.get(found[0], found[0]), text)


@functools.cache
def _scalar_type(word: str) -> Type | None:
    if word in FLOAT_BITS:
        return FloatType(word)
    if word in _PLAIN_TYPES:
        return PlainType(word)
    return IntType(int(word[1:])) if word[0] == "i" and word[1:].isdigit() else None


class Reader:
    """A cursor over the tokens of one instruction, header or definition."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._matches = [found for found in _TOKEN.finditer(text) if found[0][0] != ";"]
        self._tokens = [found[0] for found in self._matches] + ["", ""]
        self.position = 0

    def peek(self, ahead: int = 0) -> str:
        """Returns the next token, or "" at the end."""
        return self._tokens[self.position + ahead]

    def take(self) -> str:
        token = self._tokens[self.position]
        if not token:
            raise self.error("more")
        self.position += 1
        return token

    def accept(self, token: str) -> bool:
        found = self._tokens[self.position] == token
        self.position += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(repr(token))

    def number(self) -> int:
        if not self.peek().isdigit():
            raise self.error("a number")
        return int(self.take())

    def error(self, wanted: str) -> IRSyntaxError:
        found = repr(self.peek()) if self.peek() else "the end"
        return IRSyntaxError(f"expected {wanted}, found {found}, in IR: {self.text.strip()[:300]}")

    def span_from(self, position: int) -> tuple[int, int]:
        """Returns where the tokens from `position` to the last one taken stand in the text."""
        return self._matches[position].start(), self._matches[self.position - 1].end()

    def text_from(self, position: int) -> str:
        start, end = self.span_from(position)
        return self.text[start:end]

    def skip_group(self) -> None:
        """Takes one token or, if it opens a bracket, everything up to the matching one."""
        depth = 0
        while True:
            token = self.take()
            depth += (token in _CLOSERS) - (token in ")]}>")
            if depth <= 0:
                return

    def at_type(self) -> bool:
        token = self.peek()
        return bool(token) and (
            token in ("ptr", "target") or token[0] in "%[{<" or _scalar_type(token) is not None
        )

    def at_value(self) -> bool:
        token = self.peek()
        return bool(token) and (
            token[0] in "%@!-+0123456789[{<" or token[:2] == 'c"' or token in _VALUE_WORDS
        )

    def type(self, depth: int = 0) -> Type:
        if not self.at_type():
            raise self.error("a type")
        if depth > MAX_NESTING:
            raise IRSyntaxError(f"a type is nested more than {MAX_NESTING} deep")
        start = self.position
        token = self.take()
        if token == "ptr":
            return PointerType(self.address_space()) if self.peek() == "addrspace" else PTR
        if token[0] == "%":
            return NamedType(token)
        if token == "{":
            return StructType(self._types_until("}", depth))
        if token == "<" and self.accept("{"):
            fields = self._types_until("}", depth)
            self.expect(">")
            return StructType(fields, packed=True)
        if token in "[<":
            count = self.number()
            self.expect("x")
            element = self.type(depth + 1)
            self.expect(_CLOSERS[token])
            return ArrayType(count, element) if token == "[" else VectorType(count, element)
        if token == "target":
            self.skip_group()
        return _scalar_type(token) or PlainType(self.text_from(start))

    def function_type(self, result: Type) -> FunctionType:
        self.expect("(")
        parameters = self._types_until(")", 0)
        return FunctionType(result, parameters, self._tokens[self.position - 2] == "...")

    def _types_until(self, closer: str, depth: int) -> tuple[Type, ...]:
        types = []
        while not self.accept(closer):
            if not self.accept("..."):
                types.append(self.type(depth + 1))
            self.accept(",")
        return tuple(types)

    def address_space(self) -> int:
        self.expect("addrspace")
        self.expect("(")
        space = self.number()
        self.expect(")")
        return space

    def value(self, type: Type) -> Value:
        start = self.position
        token = self.peek()
        if token in _CALL_LIKE_CONSTANTS:
            while self.peek() != "(":
                if self.take() == "inrange":
                    self.skip_group()
        elif token == "asm":
            while self.take()[0] != '"':
                pass
            self.expect(",")
        elif token in ("dso_local_equivalent", "no_cfi", "!") or (
            token[:1] == "!" and self.peek(1) == "("
        ):
            self.take()
        elif not self.at_value():
            raise self.error("a value")
        self.skip_group()
        return Value(type, self.text_from(start))

    def attribute(self) -> str:
        """Takes one keyword or attribute with its argument, such as `align 4`."""
        start = self.position
        token = self.take()
        if token in ("align", "cc", "section", "partition", "gc") or token[0] == "!":
            self.take()
        elif token in ("personality", "prefix", "prologue"):
            self.value(self.type())
        elif self.accept("="):
            self.take()
        elif self.peek() == "(":
            self.skip_group()
        return self.text_from(start)

    def attributes_before_type(self) -> list[str]:
        attributes = []
        while not self.at_type():
            attributes.append(self.attribute())
        return attributes

    def attributes_before_value(self) -> list[str]:
        attributes = []
        while self.peek() not in (",", ")") and not self.at_value():
            attributes.append(self.attribute())
        return attributes

    def remaining_attributes(self) -> list[str]:
        attributes = []
        while self.peek() not in ("", "{"):
            if not self.accept(","):
                attributes.append(self.attribute())
        return attributes


def parse_type(text: str) -> Type:
    reader = Reader(text)
    type = reader.type()
    return reader.function_type(type) if reader.peek() == "(" else type
