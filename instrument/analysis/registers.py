"""Reads of the special registers that tell a thread where it is."""

from __future__ import annotations

from instrument import ir
from instrument.ptx.intrinsics import special_register

GEOMETRY = tuple(f"{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz")
"""The registers of `threadIdx`, `blockIdx`, `blockDim` and `gridDim`, in that order."""


def thread_register(instruction: ir.Instruction) -> str | None:
    """Returns the special register that an NVVM intrinsic reads, such as `tid.x` or `laneid`."""
    return special_register(instruction.callee or "")


def is_block_uniform(register: str) -> bool:
    """Returns whether the register is known to be constant, and the same throughout a block."""
    return register.startswith(("ctaid.", "ntid.", "nctaid.", "warpsize"))
