"""Infers which memory space a generic pointer points into, where the IR shows it."""

from __future__ import annotations

from functools import cached_property

from instrument import ir
from instrument.analysis import address_spaces
from instrument.analysis.arguments import unchanged_loads
from instrument.analysis.pointers import is_null, roots
from instrument.sites import Space


class Spaces:
    """The memory spaces of one function's pointers, inferred from their roots."""

    def __init__(self, function: ir.Function) -> None:
        self._function = function
        self._numbering = address_spaces.of(function.module)
        self._parameters = {each.reference: each for each in function.parameters}
        self._known: dict[ir.Value, Space] = {}

    def of(self, pointer: ir.Value) -> Space:
        """Returns `generic` unless all of the pointer's roots lie in one known space."""
        if pointer not in self._known:
            found: set[Space] = set()
            for root in roots(self._function, pointer, through_integers=True, stop_at=self._shows):
                if self._shows(root) or not is_null(root):
                    found.add(self._known.get(root) or self._of_root(root))
                if "generic" in found:
                    break
            self._known[pointer] = found.pop() if len(found) == 1 else "generic"
        return self._known[pointer]

    def _shows(self, value: ir.Value) -> bool:
        """Returns whether the value's space is plain without a look at its sources."""
        is_pointer = isinstance(value.type, ir.PointerType)
        return (is_pointer and value.type != self._numbering.generic) or value in self._known

    def _of_root(self, root: ir.Value) -> Space:
        if not isinstance(root.type, ir.PointerType):
            return "global" if root.type == ir.I64 and root in self._from_host else "generic"
        if root.type != self._numbering.generic:
            if self._numbering.family != "nvvm" and self._is_in_kernel_parameter(root):
                return "param"
            return self._numbering.names.get(root.type.address_space, "generic")
        if parameter := self._parameters.get(root.text):
            if self._function.is_kernel:
                return "param" if parameter.by_value else "global"
            return "local" if parameter.by_value else "generic"
        source = self._function.definition(root)
        if source and source.opcode == "alloca":
            return "local"
        return "global" if root.is_global or root in self._from_host else "generic"

    @cached_property
    def _from_host(self) -> set[ir.Value]:
        """The fields of a kernel's arguments, which cannot point to shared or local memory."""
        kernel = self._function
        structs = (each for each in kernel.parameters if kernel.is_kernel and each.by_value)
        return {load.instruction.value for s in structs for load in unchanged_loads(kernel, s)}

    def _is_in_kernel_parameter(self, pointer: ir.Value) -> bool:
        """Finds a kernel's struct arguments, which are private on SPIR and constant on AMD."""
        holder = self._parameters.get(ir.decompose(self._function, pointer).base.text)
        attributes = holder.attributes if holder and self._function.is_kernel else ()
        return any(word.startswith(("byval(", "byref(")) for word in attributes)
