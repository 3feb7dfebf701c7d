"""Defines the C types of parameters, results and variables."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Kind = Literal["int", "uint", "float", "bfloat", "bool", "integer", "bits"]
"""The kind of a number. An `integer` comes from IR, which does not say whether it has a sign.
`bits` come from PTX, which does not even say whether they are a number or an address."""
Leaf = tuple[int, str, int]
"""The offset, kind and size of a scalar. Integers of either sign, and pointers, are all `int`."""


@dataclass(frozen=True)
class Scalar:
    name: str
    size: int
    kind: Kind


@dataclass(frozen=True)
class Pointer:
    name: str
    target: Type | None
    """The type that it points to; None if that is void, or unknown."""
    is_const: bool = False
    is_reference: bool = False
    size: int = 8


@dataclass(frozen=True)
class Field:
    name: str
    offset: int
    type: Type


@dataclass(frozen=True)
class Record:
    """A struct or class."""

    name: str
    size: int
    fields: tuple[Field, ...]


@dataclass(frozen=True)
class Row:
    """An array or vector of fixed length."""

    name: str
    size: int
    element: Type
    count: int


@dataclass(frozen=True)
class Opaque:
    """A union, or a struct with bit-fields: only its size is known."""

    name: str
    size: int


Type = Scalar | Pointer | Record | Row | Opaque


@dataclass(frozen=True)
class Signature:
    """The parameters and result of a kernel or device function."""

    symbol: str
    title: str
    """The signature as C++ writes it, such as `scale(float*, int)`."""
    parameters: tuple[Field, ...]
    result: Type | None
    is_kernel: bool

    @property
    def size(self) -> int:
        return self.parameters[-1].offset + self.parameters[-1].type.size if self.parameters else 0


def leaves(type: Type, start: int = 0) -> Iterator[Leaf]:
    if isinstance(type, Record):
        for each in type.fields:
            yield from leaves(each.type, start + each.offset)
    elif isinstance(type, Row):
        for index in range(type.count):
            yield from leaves(type.element, start + index * type.element.size)
    elif isinstance(type, Opaque):
        yield start, "opaque", type.size
    else:
        is_integer = isinstance(type, Pointer) or type.kind in ("int", "uint", "integer")
        yield start, "int" if is_integer or not isinstance(type, Scalar) else type.kind, type.size
