"""Makes the variants of a kernel that the host chooses from at launch.

- The kernel itself looks its pointer arguments up on the device. It is right for any launch, also
  one from a graph or from code that we did not compile.
- `_resolved` is handed each pointer's bounds as further arguments, and lacks the checks of shared
  and other variables, and for overflow, that the host has shown cannot fail in this launch.
- `_proved` also lacks such checks of allocations.

In each, the optimiser may assume that arithmetic does not overflow only where that was proved.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from instrument import ir
from instrument.analysis import Argument

from ..undefined import make_arithmetic_wrap
from .checks import DECLARED_PROVED, PROVED
from .indices import Term
from .origins import RESOLVED, SIZE, SLOTS, START, find
from .passing import add_parameters

PLACEHOLDERS = (START, SIZE, SLOTS, RESOLVED, DECLARED_PROVED, PROVED)
_ANNOTATIONS = "!nvvm.annotations"


def useful_variants(plan: dict[str, Any]) -> list[str]:
    useful = {
        "_resolved": plan["pointers"] or plan["obligations"],
        "_proved": any(not is_declared for *_, is_declared, _ in plan["obligations"]),
    }
    return [suffix for suffix, is_useful in useful.items() if is_useful]


def make_variants(
    kernel: ir.Function,
    arguments: Sequence[Argument],
    suffixes: Sequence[str],
    proved: Collection[Term],
) -> None:
    for suffix in suffixes:
        clone, is_proved = _clone(kernel, f"{kernel.name}__memcheck{suffix}"), suffix == "_proved"
        added = add_parameters(clone, [ir.I64] * 2 * len(arguments))
        bounds = list(zip(added[::2], added[1::2], strict=True))
        _fill(clone, bounds, is_resolved=True, is_proved=is_proved)
        make_arithmetic_wrap(
            clone, {t.instruction.reference for t in proved if t.instruction and t.can_wrap}
        )
    builder = ir.Builder.at_start(kernel.blocks[0])
    looked_up = []
    for argument in arguments:
        parameter = kernel.parameters[argument.index]
        pointer = parameter.value
        if parameter.by_value:
            field = builder.offset(pointer, argument.offset)
            pointer = builder.emit(f"load ptr, {field}, align 1", ir.PTR)
        looked_up.append(find(builder, pointer))
    _fill(kernel, looked_up, is_resolved=False, is_proved=False)
    make_arithmetic_wrap(kernel)


def _clone(kernel: ir.Function, name: str) -> ir.Function:
    """Copies a kernel with its annotations, where older IR keeps launch bounds and the like."""
    clone, metadata = kernel.module.clone(kernel, name), kernel.module.metadata
    for annotation in metadata.listed(_ANNOTATIONS):
        if annotation.items[:1] == (str(kernel.value),):
            items = ", ".join([str(clone.value), *annotation.items[1:]])
            metadata.append(_ANNOTATIONS, f"!{{{items}}}")
    return clone


def _fill(
    kernel: ir.Function,
    bounds: Sequence[tuple[ir.Value, ir.Value]],
    *,
    is_resolved: bool,
    is_proved: bool,
) -> None:
    for call in kernel.instructions:
        if (callee := call.callee) in (START, SIZE):
            value = bounds[call.arguments[0].as_int or 0][callee == SIZE]
        elif callee in (RESOLVED, DECLARED_PROVED, PROVED):
            value = ir.Value.integer(ir.I1, is_proved if callee == PROVED else is_resolved)
        else:
            continue
        # Every check uses these, and the optimiser replaces them far sooner than we could.
        call.text = f"{call.reference} = bitcast {value} to {value.type}"
