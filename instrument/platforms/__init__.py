"""A target lowers device IR to code that a device runs."""

from __future__ import annotations

from instrument.pipeline.target import Target


def target_for(device: str) -> Target:
    if device == "cpu":
        from instrument.platforms.cpu import CpuTarget

        return CpuTarget()
    from instrument.platforms.cuda.lowering import NvidiaTarget

    return NvidiaTarget()
