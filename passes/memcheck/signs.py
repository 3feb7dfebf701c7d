"""Whether a 32-bit value is signed, which IR leaves unsaid where C++ converts it.

In `threadIdx.x + step` the sum is unsigned, and wraps whenever `step` is a negative `int`. That is
no fault, whereas the same bits in an `unsigned` would be one.
"""

from __future__ import annotations

import functools
from enum import Enum, auto

from instrument import demangle, ir
from instrument.analysis import thread_register

_SIGNED_RESULTS = ("sext", "sdiv", "srem", "ashr", "fptosi")
_UNSIGNED_RESULTS = ("zext", "udiv", "urem", "lshr", "fptoui")
LEAST_STEP = -(1 << 30)
"""The lowest number that a sum or product may take a value of unknown sign for."""


class Sign(Enum):
    """The signedness of a value, as far as it is known."""

    SIGNED = auto()
    UNSIGNED = auto()
    UNKNOWN = auto()
    """It may be unsigned, or a step backwards that is no lower than `LEAST_STEP`."""
    UNKNOWN_IN_DIFFERENCE = auto()
    """It may be either, since keys of any size are subtracted from one another."""

    @property
    def is_known(self) -> bool:
        return self in (Sign.SIGNED, Sign.UNSIGNED)


_DECLARED = {"int": Sign.SIGNED, "unsigned int": Sign.UNSIGNED}


def sign_of(function: ir.Function, value: ir.Value) -> Sign:
    """Says what the instruction or the declaration that gives a value shows of its sign."""
    if value.as_int is not None:
        return Sign.UNKNOWN if value.as_int < 0 else Sign.UNSIGNED
    if source := function.definition(value):
        if source.opcode in _SIGNED_RESULTS or "nsw" in source.flags:
            return Sign.SIGNED
        is_masked = source.opcode == "and" and any((v.as_int or 0) > 0 for v in source.operands)
        is_unsigned = source.opcode in _UNSIGNED_RESULTS or is_masked or thread_register(source)
        return Sign.UNSIGNED if is_unsigned else Sign.UNKNOWN
    declared = _declared_types(function.name) if function.is_kernel else []
    if len(declared) == len(function.parameters):
        for parameter, type in zip(function.parameters, declared, strict=True):
            if parameter.value == value:
                return _DECLARED.get(type, Sign.UNKNOWN)
    return Sign.UNKNOWN


@functools.lru_cache(16)
def _declared_types(symbol: str) -> list[str]:
    """Returns the C++ types of a kernel's parameters, if its mangled name has them."""
    signature, types, depth = demangle(symbol), [], 0
    end = len(signature) - 1
    for index in range(end, -1, -1) if signature.endswith(")") else ():
        depth += (signature[index] in ")>]}") - (signature[index] in "(<[{")
        if depth == 0 or (depth == 1 and signature[index] == ","):
            types.append(signature[index + 1 : end].strip())
            end = index
        if depth == 0:
            return types[::-1]
    return []
