"""Reads the operands of a shuffle, from an intrinsic or from inline PTX."""

from __future__ import annotations

import re
from dataclasses import dataclass

from instrument import Site, ir

from .program import i32

MODES = ("up", "down", "bfly", "idx")  # as `Mode` in synccheck.cu
_SHUFFLE = re.compile(r"shfl\.sync\.[.\w]+\s[^,]+,([^,]+),([^,]+),([^,]+),[^;]+")


@dataclass(frozen=True)
class Shuffle:
    mode: int
    lane: ir.Value
    clamp: ir.Value
    sent: tuple[ir.Value, ...]
    """What the source lane's value is made from."""
    kept: tuple[ir.Value, ...]
    """What else the result is made from, which comes from the thread itself."""


def is_shuffle(site: Site) -> bool:
    return site.kind == "warp" and site.operation.startswith("shfl.sync")


def decode(site: Site, position: int) -> Shuffle | None:
    """`position` counts the shuffles of one statement. None if the operands cannot be read."""
    call = site.instruction
    mode = next(MODES.index(word) for word in site.operation.split(".") if word in MODES)
    if not call.assembly:
        _, value, lane, clamp = call.arguments
        return Shuffle(mode, lane, clamp, (value,), (lane,))
    found = _SHUFFLE.findall(call.assembly.template)
    if site.predicate or position >= len(found):
        return None
    sent, source, limit = (_operand(call, text.strip()) for text in found[position])
    if not (source and limit and source.type == limit.type == ir.I32):
        return None
    if not sent:
        return Shuffle(mode, source, limit, tuple(call.arguments), (source,))
    others = list(call.arguments)
    if sent in others:
        others.remove(sent)
    return Shuffle(mode, source, limit, (sent,), tuple(others))


def _operand(call: ir.Instruction, text: str) -> ir.Value | None:
    assert call.assembly
    if re.fullmatch(r"-?(0|[1-9]\d*|0[xX][\da-fA-F]+)U?", text):
        return i32(int(text.removesuffix("U"), 0) % 32**3)
    if not re.fullmatch(r"\$\d+", text):
        return None
    inputs = [each for each in call.assembly.constraints if each[0] not in "=~"]
    index = int(text[1:]) - sum(each[0] == "=" for each in call.assembly.constraints)
    if index < 0:  # an output, which has a value only if it is tied to an input
        return call.arguments[inputs.index(text[1:])] if text[1:] in inputs else None
    return call.arguments[index]
