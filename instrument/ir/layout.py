"""Sizes, alignments and offsets, from a module's data layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from instrument.ir.reader import IRSyntaxError, parse_type
from instrument.ir.types import (
    ArrayType,
    FloatType,
    IntType,
    NamedType,
    PointerType,
    StructType,
    Type,
    VectorType,
)


def round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


class Layout:
    """A module's data layout. Sizes, alignments and offsets are in bytes."""

    def __init__(self, specification: str, named_types: Mapping[str, str]) -> None:
        self._definitions = named_types
        self._resolved: dict[Type, Type] = {}
        self._structs: dict[Type, tuple[tuple[int, ...], int, int]] = {}
        self._pointer_bits = {0: 64}
        self.stack_address_space = 0
        self._aligned_bits = {"i1": 8, "i8": 8, "i16": 16, "i32": 32, "i64": 32}
        for entry in specification.split("-"):
            kind, *numbers = entry.split(":")
            if kind[:1] == "p":
                self._pointer_bits[int(kind[1:] or 0)] = int(numbers[0])
            elif kind[:1] == "A":
                self.stack_address_space = int(kind[1:])
            elif kind[:1] in ("i", "f", "v"):
                self._aligned_bits[kind] = int(numbers[0])

    def resolve(self, type: Type) -> Type:
        """Returns the body of a named type, and any other type as it is."""
        if not isinstance(type, NamedType):
            return type
        if type not in self._resolved:
            self._resolved[type] = parse_type(self._definitions[type.spelling])
        return self._resolved[type]

    def bits(self, type: Type) -> int:
        """Returns the width of a scalar or vector."""
        if isinstance(type, IntType | FloatType):
            return type.bits
        if isinstance(type, PointerType):
            return self._pointer_bits.get(type.address_space, self._pointer_bits[0])
        if isinstance(type, VectorType):
            return type.count * self.bits(type.element)
        if str(type).startswith("target("):  # a handle, such as OpenCL's `image2d_t`
            return self._pointer_bits[0]
        raise IRSyntaxError(f"the type {type} has no size")

    def store_size(self, type: Type) -> int:
        """Returns the bytes that a load or store of this type touches."""
        body = self.resolve(type)
        if isinstance(body, StructType):
            return self._struct(type)[1]
        if isinstance(body, ArrayType):
            return body.count * self.size(body.element)
        return -(-self.bits(body) // 8)

    def size(self, type: Type) -> int:
        """Returns C's `sizeof`."""
        return round_up(self.store_size(type), self.alignment(type))

    def alignment(self, type: Type) -> int:
        body = self.resolve(type)
        if isinstance(body, StructType):
            return self._struct(type)[2]
        if isinstance(body, ArrayType):
            return self.alignment(body.element)
        bits = self.bits(body)
        if isinstance(body, IntType):
            widths = sorted(int(kind[1:]) for kind in self._aligned_bits if kind[0] == "i")
            width = next((width for width in widths if width >= bits), widths[-1])
            return self._aligned_bits[f"i{width}"] // 8
        natural = max(8, 1 << (bits - 1).bit_length())
        kind = "v" if isinstance(body, VectorType) else "f" if isinstance(body, FloatType) else "p"
        return self._aligned_bits.get(f"{kind}{bits}", natural) // 8

    def member(self, type: Type, index: int) -> tuple[Type, int]:
        """Returns the type and offset of a struct's field, or an array's or vector's element."""
        body = self.resolve(type)
        if isinstance(body, StructType):
            return body.fields[index], self._struct(type)[0][index]
        if isinstance(body, ArrayType | VectorType):
            return body.element, index * self.size(body.element)
        raise IRSyntaxError(f"the type {type} has no members")

    def members(self, type: Type) -> Iterator[tuple[Type, int]]:
        """Yields what `member` gives for each index, and nothing for a scalar."""
        body = self.resolve(type)
        count = len(body.fields) if isinstance(body, StructType) else getattr(body, "count", 0)
        return (self.member(type, index) for index in range(count))

    def _struct(self, type: Type) -> tuple[tuple[int, ...], int, int]:
        if type not in self._structs:
            body = self.resolve(type)
            assert isinstance(body, StructType)
            offsets, size, alignment = [], 0, 1
            for field in body.fields:
                field_alignment = 1 if body.packed else self.alignment(field)
                offsets.append(round_up(size, field_alignment))
                size = offsets[-1] + self.size(field)
                alignment = max(alignment, field_alignment)
            self._structs[type] = tuple(offsets), round_up(size, alignment), alignment
        return self._structs[type]
