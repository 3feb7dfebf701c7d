"""Keeps a tensor map that a kernel takes by value where the hardware can read it.

Taking a parameter's address copies it to local memory, unless it is `__grid_constant__`. Headers
such as CUTLASS's leave that word out under clang, and a tensor copy from local memory faults.
"""

from __future__ import annotations

import re
from dataclasses import replace

from instrument import ir
from instrument.analysis import CallGraph, closure, is_bulk, sources

_GRID_CONSTANT = '"nvvm.grid_constant"'
_USES_MAP = re.compile(r"tensormap|\.bulk\.(prefetch\.)?tensor\b")
_MAP_BYTES = 128


def keep_in_place(module: ir.Module) -> None:
    """Marks each parameter that could hold a map, and that its kernel does not write."""
    kernels = [k for k in module.kernels if any(_may_hold_map(module, p) for p in k.parameters)]
    if not kernels:
        return
    users = CallGraph(module).reaching(lambda function: bool(_USES_MAP.search(str(function))))
    for kernel in (each for each in kernels if each in users):
        parameters = tuple(
            replace(each, attributes=(*each.attributes, _GRID_CONSTANT))
            if _may_hold_map(module, each) and not _is_written(kernel, each.value)
            else each
            for each in kernel.parameters
        )
        kernel.set_signature(replace(kernel.signature, parameters=parameters))


def _may_hold_map(module: ir.Module, parameter: ir.Parameter) -> bool:
    """Says whether a parameter has room for a map. A map must lie on a multiple of 64 bytes."""
    return (
        parameter.by_value is not None
        and _GRID_CONSTANT not in parameter.attributes
        and module.layout.size(parameter.by_value) >= _MAP_BYTES
        and (parameter.alignment or 1) >= 64
    )


def _is_written(kernel: ir.Function, parameter: ir.Value) -> bool:
    """Says whether a kernel writes a parameter.

    The address is followed into callees, and through the stack slots of unoptimised code.
    """

    def onward(place: tuple[ir.Function, ir.Value]) -> list[tuple[ir.Function, ir.Value]]:
        function, pointer = place
        return [each for user in function.users(pointer) for each in _derived(user, pointer)]

    reached = closure([(kernel, parameter)], onward)
    return any(_writes_through(user, p) for function, p in reached for user in function.users(p))


def _writes_through(user: ir.Instruction, pointer: ir.Value) -> bool:
    if user.opcode == "store":
        return user.operands[1] == pointer
    if user.opcode in ("atomicrmw", "cmpxchg"):
        return user.operands[0] == pointer
    return is_bulk(user) and user.arguments[0] == pointer


def _derived(user: ir.Instruction, pointer: ir.Value) -> list[tuple[ir.Function, ir.Value]]:
    function = user.function
    if sources(user):
        return [(function, user.value)]
    if user.opcode == "store":
        slot = user.operands[1]
        loads = function.users(slot) if slot.is_local else []
        return [(function, each.value) for each in loads if each.opcode == "load"]
    if (callee := function.module.function(user.callee)) and not callee.is_declaration:
        passed = zip(user.arguments, callee.parameters, strict=False)
        return [
            (callee, each.value) for given, each in passed if given == pointer and not each.by_value
        ]
    return []
