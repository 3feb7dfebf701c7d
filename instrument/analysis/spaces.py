"""Which memory space a generic pointer points into, where the IR shows it."""

from __future__ import annotations

import functools

from instrument import ir
from instrument.analysis import address_spaces
from instrument.sites import Space

_PASS_THROUGH = ("getelementptr", "addrspacecast", "freeze", "bitcast", "inttoptr", "ptrtoint")


class Spaces:
    def __init__(self, function: ir.Function) -> None:
        self._function = function
        self._numbering = address_spaces.of(function.module)
        self._parameters = {each.reference: each for each in function.parameters}
        self._known: dict[ir.Value, Space] = {}
        self._is_read_only = functools.cache(self._only_reads)

    def of(self, pointer: ir.Value) -> Space:
        if pointer not in self._known:
            found: set[Space] = set()
            pending, seen = [pointer], {pointer}
            while pending and "generic" not in found:
                step = self._step(pending.pop())
                if isinstance(step, str):
                    found.add(step)
                else:
                    pending += (source for source in step if source not in seen)
                    seen.update(step)
            self._known[pointer] = found.pop() if len(found) == 1 else "generic"
        return self._known[pointer]

    def _step(self, value: ir.Value) -> Space | list[ir.Value]:
        """A space, or the values that this one is made from."""
        if value in self._known:
            return self._known[value]
        if isinstance(value.type, ir.PointerType) and value.type != self._numbering.generic:
            if self._numbering.family != "nvvm" and self._is_in_kernel_parameter(value):
                return "param"
            return self._numbering.names.get(value.type.address_space, "generic")
        if value.text in ("null", "undef", "poison"):
            return []
        is_pointer = isinstance(value.type, ir.PointerType)
        if is_pointer and (parameter := self._parameters.get(value.text)):
            if self._function.is_kernel:
                return "param" if parameter.by_value else "global"
            return "local" if parameter.by_value else "generic"
        if is_pointer and value.is_global:
            return "global"
        source = self._function.definition(value)
        if source is None:
            return "generic"
        if source.opcode == "alloca":
            return "local"
        if source.opcode in _PASS_THROUGH:
            return [source.operands[0]]
        if source.opcode in ("phi", "select"):
            return list(source.operands[source.opcode == "select" :])
        if source.opcode == "load" and (is_pointer or value.type == ir.I64):
            # The host cannot hand a kernel the address of shared or local memory.
            holder = self._parameters.get(
                ir.decompose(self._function, source.operands[0]).base.text
            )
            if (
                holder
                and holder.by_value
                and self._function.is_kernel
                and self._is_read_only(holder)
            ):
                return "global"
        return "generic"

    def _is_in_kernel_parameter(self, pointer: ir.Value) -> bool:
        """SPIR keeps a kernel's struct arguments in private memory, and AMD in constant memory."""
        holder = self._parameters.get(ir.decompose(self._function, pointer).base.text)
        attributes = holder.attributes if holder and self._function.is_kernel else ()
        return any(word.startswith(("byval(", "byref(")) for word in attributes)

    def _only_reads(self, parameter: ir.Parameter) -> bool:
        pending = [parameter.value]
        while pending:
            pointer = pending.pop()
            for user in self._function.users(pointer):
                if user.opcode == "getelementptr":
                    pending.append(user.value)
                elif user.opcode != "load" and not (
                    (user.callee or "").startswith("llvm.memcpy") and user.arguments[0] != pointer
                ):
                    return False
        return True
