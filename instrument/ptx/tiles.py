"""The shapes of the tiles that `wmma` loads and stores."""

from __future__ import annotations

import re
from dataclasses import dataclass

from instrument.ptx.syntax import Operation

_SHAPE = re.compile(r"m(?P<m>[1-9]\d{0,2})n(?P<n>[1-9]\d{0,2})k(?P<k>[1-9]\d{0,2})")
_ELEMENT = re.compile(r"(?:[bsuf]|bf|tf)(1|4|8|16|32|64)")
_DIMENSIONS = {"a": "mk", "b": "kn", "c": "mn", "d": "mn"}
_LANES = 32


@dataclass(frozen=True)
class TileShape:
    """A matrix as it lies in memory, where the columns of a `.col` matrix are the rows."""

    rows: int
    row_bytes: int
    element_bits: int
    alignment: int
    """That of each row: the size of a lane's fragment, or of a row if that is less."""


def wmma_shape(operation: Operation) -> TileShape | None:
    """Returns None unless the modifiers name a matrix, a shape and a type."""
    words = operation.modifiers
    matrix = next(filter(_DIMENSIONS.__contains__, words), None)
    shape = next(filter(None, map(_SHAPE.fullmatch, words)), None)
    element = next(filter(None, map(_ELEMENT.fullmatch, words)), None)
    if not (matrix and shape and element):
        return None
    rows, columns = (int(shape[each]) for each in _DIMENSIONS[matrix])
    if "col" in words:
        rows, columns = columns, rows
    bits = int(element[1])
    row_bytes = columns * bits // 8
    # Several lanes hold each element of these, so that every shape has eight registers.
    fragment = 32 if matrix in "ab" and "f16" in words else rows * row_bytes // _LANES
    is_valid = fragment and rows in (4, 8, 16, _LANES)
    return TileShape(rows, row_bytes, bits, min(fragment, row_bytes)) if is_valid else None
