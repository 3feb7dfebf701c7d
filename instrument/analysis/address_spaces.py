"""The numbers that each kind of target gives its address spaces."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from instrument import ir
from instrument.sites import Space

Family = Literal["nvvm", "spir", "amdgcn"]
GLOBAL_SPACE, SHARED_SPACE = 1, 3
"""Every family has these two numbers."""


@dataclass(frozen=True)
class AddressSpaces:
    """One family's pointer types, and the memory space that each number stands for."""

    family: Family
    generic: ir.PointerType
    stack: ir.PointerType
    """The type of an `alloca`."""
    names: Mapping[int, Space]


NVVM = AddressSpaces(
    "nvvm",
    ir.PTR,
    ir.PTR,
    {1: "global", 3: "shared", 4: "constant", 5: "local", 7: "shared", 101: "param"},
)
# 5 and 6 are SYCL's global memory on the device and on the host.
SPIR = AddressSpaces(
    "spir",
    ir.PointerType(4),
    ir.PTR,
    {0: "local", 1: "global", 2: "constant", 3: "shared", 5: "global", 6: "global"},
)
AMDGCN = AddressSpaces(
    "amdgcn",
    ir.PTR,
    ir.PointerType(5),
    {1: "global", 3: "shared", 4: "constant", 5: "local", 6: "constant"},
)


def of(module: ir.Module) -> AddressSpaces:
    """Returns a module's numbering. Host code has only generic pointers, so NVVM's will do."""
    if module.triple.startswith("spir"):
        return SPIR
    return AMDGCN if module.triple.startswith("amdgcn") else NVVM


def is_dynamic_shared(variable: ir.Variable) -> bool:
    """Returns whether it is an `extern __shared__` array, whose size the launch gives."""
    return variable.address_space == SHARED_SPACE and variable.is_declaration


def to_generic(builder: ir.Builder, pointer: ir.Value) -> ir.Value:
    spaces = of(builder.module)
    if spaces is SPIR and pointer.type == ir.PointerType(2):
        # SPIR's generic space leaves out constant memory, so only the number can be kept.
        pointer = builder.convert(pointer, ir.I64)
    return builder.convert(pointer, spaces.generic)
