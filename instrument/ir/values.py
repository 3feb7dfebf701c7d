"""Operands, and the spelling of names and strings."""

from __future__ import annotations

import re
from dataclasses import dataclass

from instrument.ir.types import I1, IntType, Type

_BARE_NAME = re.compile(r"[-a-zA-Z$._][-a-zA-Z$._0-9]*|[0-9]+")
_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2}|\\)")
_ESCAPED_BYTES = [
    chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in range(256)
]
_INTEGER_WORDS = {"true": 1, "false": 0, "zeroinitializer": 0}


@dataclass(frozen=True)
class Value:
    """A typed operand: `%x`, `@global`, or a constant. `str(value)` is `i32 %x`."""

    type: Type
    text: str

    @staticmethod
    def integer(type: IntType, number: int) -> Value:
        if type == I1:
            return Value(type, "true" if number & 1 else "false")
        half = 1 << type.bits - 1
        return Value(type, str((number + half) % (2 * half) - half))

    @property
    def is_local(self) -> bool:
        return self.text[0] == "%"

    @property
    def is_global(self) -> bool:
        return self.text[0] == "@"

    @property
    def name(self) -> str | None:
        """The name of a local or global, without its sigil and quotes."""
        return unspell(self.text[1:]) if self.text[0] in "%@" else None

    @property
    def as_int(self) -> int | None:
        """The signed value of an integer constant (1 for `true`)."""
        if not isinstance(self.type, IntType):
            return None
        if self.text[0] in "-0123456789":
            return int(self.text)
        return _INTEGER_WORDS.get(self.text)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def quote(data: bytes) -> str:
    """Returns a string literal that holds `data`."""
    return '"' + "".join([_ESCAPED_BYTES[byte] for byte in data]) + '"'


def unquote(literal: str) -> bytes:
    """Returns the bytes of `"..."`, `c"..."` or `!"..."`."""
    body = literal[literal.index('"') + 1 : -1].encode()
    return _ESCAPE.sub(lambda m: b"\\" if m[1] == b"\\" else bytes([int(m[1], 16)]), body)


def spell(name: str) -> str:
    """Returns a name as it stands after `%` or `@`."""
    return name if _BARE_NAME.fullmatch(name) else quote(name.encode(errors="surrogateescape"))


def unspell(spelling: str) -> str:
    return unquote(spelling).decode(errors="surrogateescape") if spelling[0] == '"' else spelling
