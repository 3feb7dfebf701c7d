"""Reads the operands of a shuffle, from an intrinsic or from inline PTX."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from instrument import Site, ir

from .assembly import operands_of, value_of

MODES = ("up", "down", "bfly", "idx")  # as `Mode` in synccheck.cu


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


def decode(site: Site, siblings: Sequence[Site]) -> Shuffle | None:
    """None if its operands cannot be read."""
    call = site.instruction
    mode = next(MODES.index(word) for word in site.operation.split(".") if word in MODES)
    if not call.assembly:
        _, value, lane, clamp = call.arguments
        return Shuffle(mode, lane, clamp, (value,), (lane,))
    operands = operands_of(site, siblings)[1:4]
    if site.predicate or len(operands) < 3:
        return None
    sent, source, limit = (value_of(call, text) for text in operands)
    if not (source and limit and source.type == limit.type == ir.I32):
        return None
    if not sent:
        return Shuffle(mode, source, limit, tuple(call.arguments), (source,))
    others = list(call.arguments)
    if sent in others:
        others.remove(sent)
    return Shuffle(mode, source, limit, (sent,), tuple(others))
