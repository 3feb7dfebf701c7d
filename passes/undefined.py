"""Takes from the optimiser what would let it assume that a checked program has no fault.

Checks are optimised together with the program. A sum that is marked as never overflowing, or a
pointer that is marked as aligned, would let the optimiser change or delete the very fault that a
check is there to find.
"""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import replace

from instrument import ir

_NO_WRAP = re.compile(r"(= (?:add|sub|mul|shl)) (?:nuw |nsw )+")
_POINTER_PROMISES = ("align ", "nonnull", "dereferenceable")
_LOAD_PROMISES = ("align", "nonnull", "dereferenceable")


def drop_assumptions(module: ir.Module) -> None:
    """Makes each function compute what it says, faults included. A checker defers this."""
    for function in module.definitions:
        drop_promises(function)
        make_arithmetic_wrap(function)


def make_arithmetic_wrap(function: ir.Function, exact: Container[str | None] = ()) -> None:
    """Gives overflow the result that the hardware gives. `exact` names results that have none."""
    for instruction in function.instructions:
        if _NO_WRAP.search(instruction.text) and instruction.reference not in exact:
            instruction.text = _NO_WRAP.sub(r"\1 ", instruction.text, count=1)


def drop_promises(function: ir.Function) -> None:
    """Forgets `__builtin_assume` and its kin, and what references say of their addresses."""
    if not function.is_kernel:
        parameters = tuple(
            each if each.by_value else replace(each, attributes=_unpromised(each.attributes))
            for each in function.parameters
        )
        prefix = _unpromised(function.signature.prefix)
        function.set_signature(replace(function.signature, prefix=prefix, parameters=parameters))
    for instruction in function.instructions:
        if instruction.callee == "llvm.assume" and not _names_a_space(instruction):
            instruction.erase()
        elif instruction.opcode == "unreachable" and not _follows_call(instruction):
            ir.Builder.before(instruction).call("llvm.trap")
        elif instruction.opcode == "load" and instruction.text.count(", !") > 1:
            kept = {k: v for k, v in instruction.metadata.items() if k not in _LOAD_PROMISES}
            if len(kept) < len(instruction.metadata):
                instruction.metadata = kept


def _unpromised(attributes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(word for word in attributes if not word.startswith(_POINTER_PROMISES))


def _names_a_space(assumption: ir.Instruction) -> bool:
    """Returns whether an assumption is about a pointer's space.

    `__builtin_assume(__isShared(p))` only picks the instruction, and libraries lean on it.
    """
    source = assumption.function.definition(assumption.arguments[0])
    while source and source.opcode in ("icmp", "zext", "trunc"):
        source = assumption.function.definition(source.operands[0])
    return bool(source and (source.callee or "").startswith("llvm.nvvm.isspacep"))


def _follows_call(end: ir.Instruction) -> bool:
    """Returns whether the call before it does not return, as a failed assertion's does not."""
    call = end.previous
    callee = call and call.function.module.function(call.callee)
    return bool(callee and "noreturn" in callee.attributes)
