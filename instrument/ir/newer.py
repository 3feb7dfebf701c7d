"""Reads IR that a newer LLVM than ours printed, as Triton's is."""

from __future__ import annotations

import math
import re
import struct

_TOKENS = re.compile(
    r"""(?P<text> "[^"]*" | ;.* | [%@!$\#][-\w.$]* )
    | (?P<type> \b(?:half|bfloat|float|double)\b )
    | (?P<bits> \bf0x[0-9A-Fa-f]+ )
    | (?P<nan> [-+](?:qnan|s?nan\(0x[0-9A-Fa-f]+\)) )
    | (?P<number> [-+]inf\b | (?<![\w.])[-+]?\d+\.\d*(?:[eE][-+]?\d+)? )
    | (?P<hint> \ (?:dead_on_return\(\d+\)|nooutline\b|denormal_fpenv\([^()]*\)) )""",
    re.VERBOSE,
)
_MANTISSA_BITS = {"half": 10, "bfloat": 7, "float": 23, "double": 52}
_WIDTHS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


def as_llvm_22(text: str) -> str:
    """Rewrites the floating-point constants and hints of LLVM 23 that 22 cannot read."""
    return "\n".join(line if line[:1] == "!" else _line(line) for line in text.split("\n"))


def _line(line: str) -> str:
    type = "double"  # a constant has the last type that was named

    def rewrite(found: re.Match[str]) -> str:
        nonlocal type
        if found["type"]:
            type = found["type"]
        if found["type"] or found["text"]:
            return found[0]
        if found["hint"]:
            return ""
        if found["bits"]:
            return _spell(int(found[0][3:], 16), type)
        return _spell(_nan(found[0], type) if found["nan"] else _round(float(found[0]), type), type)

    return _TOKENS.sub(rewrite, line)


def _nan(text: str, type: str) -> int:
    mantissa, sign = _MANTISSA_BITS[type], 1 << _WIDTHS[type] - 1
    payload = int(text.partition("(")[2].rstrip(")") or "0", 16)
    quiet = 0 if text[1] == "s" else 1 << mantissa - 1
    return sign * (text[0] == "-") | (sign - 1) >> mantissa << mantissa | quiet | payload


def _round(number: float, type: str) -> int:
    code = {"half": "<e", "double": "<d"}.get(type, "<f")
    try:
        bits = int.from_bytes(struct.pack(code, number), "little")
    except OverflowError:
        return _round(math.copysign(math.inf, number), type)
    return bits + 0x7FFF + (bits >> 16 & 1) >> 16 if type == "bfloat" else bits


def _spell(bits: int, type: str) -> str:
    if type in ("half", "bfloat"):
        return f"0x{'H' if type == 'half' else 'R'}{bits:04X}"
    if type == "float":  # as the double of the same value; a conversion would change a NaN
        (number,) = struct.unpack("<f", (bits & 0xFFFFFFFF).to_bytes(4, "little"))
        wide = bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29
        bits = wide if math.isnan(number) else _round(number, "double")
    return f"0x{bits:016X}"
