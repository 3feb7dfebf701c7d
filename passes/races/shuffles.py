"""Says which values a shuffle's result is made from."""

from __future__ import annotations

from dataclasses import dataclass

from instrument import Site, ir

MODES = ("up", "down", "xor", "index")  # in the order of `Mode` in synccheck.cu


@dataclass(frozen=True)
class ShuffleInputs:
    """The values that go into a shuffle, whose taints its result may get."""

    mode: int
    lane: ir.Value
    clamp: ir.Value
    sent: tuple[ir.Value, ...]
    """What the source lane's value is made from."""
    kept: tuple[ir.Value, ...]
    """What else the result is made from, which comes from the thread itself."""


def is_shuffle(site: Site) -> bool:
    return site.collective == "shuffle" and site.has_mask


def inputs_of(site: Site, builder: ir.Builder) -> ShuffleInputs | None:
    """Returns None if the shuffle's source lane cannot be read."""
    call, shuffle = site.instruction, site.shuffle
    if site.predicate or not (shuffle and shuffle.lane and shuffle.clamp):
        return None
    mode, lane, clamp = MODES.index(shuffle.mode), shuffle.lane(builder), shuffle.clamp(builder)
    if not lane.type == clamp.type == ir.I32:
        return None
    if not shuffle.value:
        return ShuffleInputs(mode, lane, clamp, tuple(call.arguments), (lane,))
    sent, kept = shuffle.value(builder), [lane]
    if call.assembly:  # which may go on to combine the result with its other inputs
        kept = list(call.arguments)
        if sent in kept:
            kept.remove(sent)
    return ShuffleInputs(mode, lane, clamp, (sent,), tuple(kept))
