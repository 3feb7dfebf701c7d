"""Sites in the device code that DPC++ gives for SYCL."""

from __future__ import annotations

import functools

from instrument import ir
from instrument.analysis.generic_pointers import CAPTURES
from instrument.analysis.uses import slot_uses
from instrument.dialects import core, mangling, opencl, spirv
from instrument.dialects.dialect import SpirDialect
from instrument.support.names import demangle, plain_name

# A later step of DPC++ defines these, and they touch none of the program's data.
_HARMLESS = ("__sycl_getScalar2020SpecConstantValue", "__sycl_getComposite2020SpecConstantValue")
# The device's runtime defines these. Each takes its operand, of so many bytes, by reference.
_CONVERSIONS = {"__devicelib_ConvertFToBF16INTEL": 4, "__devicelib_ConvertBF16ToFINTEL": 2}
_HEADERS = "/include/sycl/"
_INITIAL_VALUE = "__const."  # of a variable
_MATHS = "llvm.fpbuiltin."


def mark_captures(module: ir.Module) -> None:
    """Marks the stack slot in which a kernel makes its function object from its arguments.

    That stands for a CUDA kernel's parameters. Call this before the slot can be optimised away.
    """
    for kernel in module.kernels:
        # The user's code has been inlined here, or is called, so this code is all DPC++'s.
        own = (each for each in kernel.instructions if len(each.stack) == 1)
        for operand in [operand for each in own for operand in each.operands]:
            slot = kernel.definition(ir.decompose(kernel, operand).base)
            if slot and slot.opcode == "alloca" and isinstance(slot.element_type, ir.NamedType):
                slot.metadata = {**slot.metadata, CAPTURES: module.metadata.add("!{}")}


class SyclDialect(SpirDialect):
    """SYCL's dialect hides the variables and helpers that DPC++'s headers add to a kernel."""

    def __init__(self, module: ir.Module) -> None:
        super().__init__(module)
        self._is_variable = functools.cache(_only_headers_index)

    def is_hidden(self, function: ir.Function, pointer: ir.Value) -> bool:
        base = ir.decompose(function, pointer).base
        if (slot := function.definition(base)) and slot.opcode == "alloca":
            return self._is_variable(slot)
        return (base.name or "").startswith(_INITIAL_VALUE) or super().is_hidden(function, pointer)

    def intrinsic(self, call: ir.Instruction, callee: str) -> core.Sites:
        if callee.startswith("llvm.genx.") or (
            callee.startswith(_MATHS) and opencl.takes_pointer(call)
        ):
            raise core.Undecodable(callee)
        return super().intrinsic(call, callee)

    def call(self, call: ir.Instruction, callee: str) -> core.Sites:
        function, name = self.module.function(callee), mangling.split(callee)[0]
        if not function or not function.is_declaration or name.startswith(spirv.PREFIX):
            yield from super().call(call, callee)
        elif size := _CONVERSIONS.get(name):
            yield core.access("read", call, 0, size, name, alignment=size)
        elif name not in _HARMLESS:
            # Even with no pointer in sight: explicit SIMD passes addresses as integers.
            raise core.Undecodable(plain_name(demangle(callee)))


def _only_headers_index(slot: ir.Instruction) -> bool:
    """Returns whether only SYCL's headers index a slot, as they do an `id` or a `vec`."""
    uses = slot_uses(slot)
    stacks = (each.instruction.stack for each in uses.accesses if not uses.is_fixed(each))
    return not uses.escapes and all(stack and _HEADERS in stack[0].file for stack in stacks)
