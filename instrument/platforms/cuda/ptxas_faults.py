"""Keeps ptxas away from a fault that hooks bring out.

ptxas 13.0 turns tests of a byte's low seven bits into one instruction that sets predicates P0 to
P6. It also uses P6 as scratch when a diverged warp makes a vote or a shuffle, and forgets that it
was live. CUB's radix sort has such code, and gives wrong ranks once a hook has split a warp.
"""

from __future__ import annotations

from instrument import ir

_TABLE = "__instrument_seventh_bits"
_MASKS = [1 << bit for bit in range(6, 64, 8)]
_WARP_OPERATIONS = tuple(
    f"llvm.nvvm.{name}." for name in ("vote", "shfl", "match", "redux", "bar.warp")
)


def hide_seventh_bits(module: ir.Module) -> None:
    """Reads those masks from constant memory, so that their tests stay apart from the others."""
    for function in module.definitions:
        if not any(map(_is_warp_operation, function.instructions)):
            continue
        for instruction in function.instructions:
            for index in _possible_masks(instruction):
                mask = instruction.operands[index]
                if (
                    mask.as_int in _MASKS
                    and isinstance(mask.type, ir.IntType)
                    and mask.type.bits <= 64
                ):
                    builder = ir.Builder.before(instruction)
                    place = builder.offset(_table(module), 8 * _MASKS.index(mask.as_int))
                    instruction.set_operand(index, builder.load(mask.type, place))


def _is_warp_operation(instruction: ir.Instruction) -> bool:
    if not instruction.is_call:
        return False
    if assembly := instruction.assembly:
        return ".sync" in assembly.template
    return (instruction.callee or "").startswith(_WARP_OPERATIONS)


def _possible_masks(instruction: ir.Instruction) -> list[int]:
    if instruction.opcode == "and":
        return [1]
    assembly = instruction.assembly if instruction.is_call else None
    if not assembly or "and.b" not in assembly.template:
        return []
    inputs = [each for each in assembly.constraints if not each.startswith(("=", "~"))]
    return [index for index, each in enumerate(inputs) if each in ("h", "r", "l")]


def _table(module: ir.Module) -> ir.Value:
    entries = ", ".join(f"i64 {mask}" for mask in _MASKS)
    kind = f"internal addrspace(4) externally_initialized global [{len(_MASKS)} x i64]"
    found = module.variable(_TABLE) or module.add_variable(
        f"@{_TABLE} = {kind} [{entries}], align 8"
    )
    return found.value
