"""Global variables."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from instrument.ir.function import LINKAGES
from instrument.ir.reader import NAME, IRSyntaxError, Reader, symbols_in
from instrument.ir.types import PointerType, Type
from instrument.ir.values import Value, spell, unquote, unspell

_VARIABLE_NAME = re.compile(rf"@({NAME}) = ")
_KINDS = ("global", "constant", "alias", "ifunc")


@dataclass(frozen=True)
class _Parts:
    prefix: list[str]
    kind: str
    type: Type
    initializer: Value | None
    suffix: list[str]


class Variable:
    """A global variable or alias. To change one, give `Module.add_variable` its new text."""

    def __init__(self, text: str) -> None:
        found = _VARIABLE_NAME.match(text)
        if not found:
            raise IRSyntaxError(f"not a global variable: {text[:300]}")
        self.name = unspell(found[1])
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"<Variable {self.name}>"

    @cached_property
    def _parts(self) -> _Parts:
        reader = Reader(self._text)
        reader.position = 2
        prefix = []
        while reader.peek() not in _KINDS:
            prefix.append(reader.attribute())
        kind, type = reader.take(), reader.type()
        if kind in ("alias", "ifunc"):
            return _Parts(prefix, kind, type, None, [])
        initializer = reader.value(type) if reader.at_value() else None
        return _Parts(prefix, kind, type, initializer, reader.remaining_attributes())

    @property
    def type(self) -> Type:
        """The type of what it holds."""
        return self._parts.type

    @property
    def initializer(self) -> Value | None:
        return self._parts.initializer

    @property
    def is_declaration(self) -> bool:
        return self.initializer is None and self._parts.kind in ("global", "constant")

    @property
    def is_constant(self) -> bool:
        return self._parts.kind == "constant"

    @property
    def linkage(self) -> str:
        return next((word for word in self._parts.prefix if word in LINKAGES), "external")

    @property
    def address_space(self) -> int:
        word = next((word for word in self._parts.prefix if word.startswith("addrspace(")), None)
        return int(word[len("addrspace(") : -1]) if word else 0

    @property
    def alignment(self) -> int | None:
        return next((int(w.split()[1]) for w in self._parts.suffix if w.startswith("align ")), None)

    @property
    def section(self) -> str | None:
        word = next((word for word in self._parts.suffix if word.startswith("section ")), None)
        return unquote(word).decode() if word else None

    @property
    def debug_info(self) -> str | None:
        """The reference of its debug information."""
        return next((w.split()[1] for w in self._parts.suffix if w.startswith("!dbg ")), None)

    @property
    def value(self) -> Value:
        """Its address."""
        return Value(PointerType(self.address_space), "@" + spell(self.name))

    @property
    def data(self) -> bytes | None:
        """The bytes of a string initializer."""
        text = self.initializer.text if self.initializer else ""
        return unquote(text) if text.startswith('c"') else None

    def mentioned_symbols(self) -> set[str]:
        """Returns the names of the functions and variables in its initializer."""
        return {unspell(symbol[1:]) for symbol in symbols_in(self._text, "@")[1:]}


def elements(aggregate: Value) -> list[Value]:
    """Returns the elements of a struct, array or vector constant that is written in brackets."""
    reader = Reader(aggregate.text)
    if reader.take() == "<":
        reader.accept("{")
    found = []
    while reader.at_type():
        found.append(reader.value(reader.type()))
        reader.accept(",")
    return found
