"""Helps the readers of stored data to refuse malformed input with a message."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from instrument.support.errors import InstrumentError

DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError),
    *(ArithmeticError, RecursionError, struct.error),
)
"""Malformed data raises one of these, wherever a reader first touches it."""
_Value = TypeVar("_Value")


class Damaged(Exception):
    """Some bytes are malformed. The message says how, and `reading` adds whose they are."""


@contextmanager
def reading(what: object) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise InstrumentError(f"{what} is damaged: {error}") from None


def must_be(kind: type[_Value], value: object) -> _Value:
    """Checks a value's type while reading, where its place is known, and not later in a report."""
    if not isinstance(value, kind) or (isinstance(value, int) and value.bit_length() > 64):
        raise TypeError
    return value
