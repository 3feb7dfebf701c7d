"""Markers: calls that stand for checks of values while the optimiser runs.

A marker has no branch in it, so loops unroll and loads move much as they would without the tool.
"""

from __future__ import annotations

import enum
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from instrument import ir
from instrument.analysis import SHARED_SPACE

_READ, _WRITE = "initcheck.read.", "initcheck.write."
_FIXED_ARGUMENTS = 4
_PIECE_ARGUMENTS = 3
POISON = 0xF9B7D3A9  # as in protocol.h
NULL = ir.Value(ir.PTR, "null")


class Detail(enum.IntFlag):
    """The flags of `Detail` in device.cu."""

    ALIGNED = 1 << 7
    GLOBAL = 1 << 8
    SHARED = 1 << 9
    HAS_BLOCK_SLOT = 1 << 10
    SEES_ALL_SHARED_WRITES = 1 << 11
    SYNCHRONISES = 1 << 12
    ATOMIC = 1 << 13
    SILENT = 1 << 14
    OPAQUE = 1 << 15
    SILENT_IN_SHARED = 1 << 16
    HOLDS_PADDING = 1 << 17
    AMID_PADDING = 1 << 18


def i32(number: int) -> ir.Value:
    return ir.Value.integer(ir.I32, int(number))


def with_size(detail: Detail, access_size: int) -> int:
    return int(detail) | access_size << 19


@dataclass(frozen=True)
class Piece:
    """A part of an access, of at most eight bytes."""

    offset: int
    value: ir.Value
    wanted: int = 0xFF
    """A bit for each byte that is not padding."""


@dataclass(frozen=True)
class Marker:
    """The marker of one access. A read's returns the pieces, with zero for unwritten bytes."""

    is_read: bool
    address: ir.Value
    detail: int
    pieces: Sequence[Piece]
    site: ir.Value = i32(0)  # noqa: RUF009 - values are immutable
    shared_object: ir.Value = NULL

    def insert(self, builder: ir.Builder) -> list[ir.Value]:
        arguments = [self.address, self.shared_object, self.site, i32(self.detail)]
        for piece in self.pieces:
            arguments += [i32(piece.offset), i32(piece.wanted), piece.value]
        types = tuple(piece.value.type for piece in self.pieces)
        result = ir.StructType(types) if self.is_read else ir.VOID
        # The check of part of a word also looks at the rest of it.
        is_partial = not self.detail & Detail.ALIGNED or any(
            builder.module.layout.store_size(type) % 4 for type in types
        )
        looks = self.is_read and is_partial
        name = f"{_READ if self.is_read else _WRITE}{zlib.crc32(repr((types, looks)).encode()):x}"
        if not builder.module.function(name):
            parameters = ["ptr captures(none)"] * 2 + [str(each.type) for each in arguments[2:]]
            reads = "argmem: read, " if looks else ""
            builder.module.add_function(
                f"declare {result} @{name}({', '.join(parameters)})"
            ).attributes = [
                *("nounwind", "nomerge", "nocallback", "nofree", "nosync", "willreturn"),
                f"memory({reads}inaccessiblemem: readwrite)",
            ]
        checked = builder.call(name, arguments, result)
        return (
            [builder.extract(checked, index) for index in range(len(types))] if self.is_read else []
        )

    @staticmethod
    def of(call: ir.Instruction) -> Marker:
        address, shared_object, site, detail = call.arguments[:_FIXED_ARGUMENTS]
        pieces = []
        for start in range(_FIXED_ARGUMENTS, len(call.arguments), _PIECE_ARGUMENTS):
            offset, wanted, value = call.arguments[start : start + _PIECE_ARGUMENTS]
            pieces.append(Piece(_constant(offset), value, _constant(wanted)))
        is_read = (call.callee or "").startswith(_READ)
        bits = _constant(detail)
        if not may_be_global(call.function, address):
            bits &= ~int(Detail.GLOBAL)
        return Marker(is_read, address, bits, pieces, site, shared_object)


def may_be_global(function: ir.Function, pointer: ir.Value) -> bool:
    """Returns whether a pointer may be to global memory.

    Optimised code shows the origin of many pointers that the source kept in memory.
    """
    base = ir.decompose(function, pointer).base
    source = function.definition(base)
    return base.type != ir.PointerType(SHARED_SPACE) and not (source and source.opcode == "alloca")


def is_marker_name(name: str | None) -> bool:
    return (name or "").startswith((_READ, _WRITE))


def _constant(value: ir.Value) -> int:
    assert value.as_int is not None, "`nomerge` keeps a marker's constants constant"
    return value.as_int
