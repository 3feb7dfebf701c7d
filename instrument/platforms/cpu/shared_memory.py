"""Gives each `__shared__` variable a place in its block's window."""

from __future__ import annotations

from instrument import ir
from instrument.analysis.calls import CallGraph
from instrument.ir.layout import round_up
from instrument.platforms.cpu import abi
from instrument.platforms.cpu.emitter import CpuEmitter
from instrument.support.errors import InstrumentError

_DYNAMIC_ALIGNMENT = 16
_PLAIN_OPERATIONS = ("add", "sub", "and", "or", "xor", "fadd")


class SharedMemory:
    """The layout of shared memory, which all kernels share, as a function may serve several."""

    def __init__(self, module: ir.Module, calls: CallGraph) -> None:
        self._module = module
        self._variables = {
            v.name: v for v in module.variables if v.address_space == abi.SHARED_SPACE
        }
        self._offsets: dict[str, int] = {}
        self.static_bytes = dict.fromkeys(module.kernels, 0)
        """The offset at which each kernel's dynamic shared memory starts."""
        reached = {kernel: calls.symbols_reached(kernel) for kernel in module.kernels}
        users = {name: [k for k in reached if name in reached[k]] for name in self._variables}
        # The most widely used come first, and `extern` arrays last.
        for variable in sorted(
            self._variables.values(), key=lambda v: (v.is_declaration, -len(users[v.name]))
        ):
            self._place(variable, users[variable.name])

    def _place(self, variable: ir.Variable, kernels: list[ir.Function]) -> None:
        alignment = variable.alignment or self._module.layout.alignment(variable.type)
        if variable.is_declaration:
            alignment = max(alignment, _DYNAMIC_ALIGNMENT)
            for kernel in kernels:
                self.static_bytes[kernel] = round_up(self.static_bytes[kernel], alignment)
            return
        offset = round_up(max((self.static_bytes[k] for k in kernels), default=0), alignment)
        self._offsets[variable.name] = offset
        for kernel in kernels:
            self.static_bytes[kernel] = offset + self._module.layout.size(variable.type)

    def expand_constants(self, function: ir.Function) -> None:
        """Computes each constant that names a shared variable at the function's start instead."""
        code = CpuEmitter(ir.Builder.at_start(function.blocks[0]))
        expanded: dict[ir.Value, ir.Value] = {}

        def expand(value: ir.Value) -> ir.Value:
            if value.is_local or ("@" not in value.text and "addrspace(3)" not in value.text):
                return value
            if value not in expanded:
                expanded[value] = compute(value)
            return expanded[value]

        def compute(value: ir.Value) -> ir.Value:
            if value.is_global:
                return self._address(code, value)
            expression = function.definition(value)
            is_aggregate = value.text[0] in "<[{"
            parts = (
                expression.operands if expression else ir.elements(value) if is_aggregate else []
            )
            computed = [expand(part) for part in parts]
            from_offset = expression and expression.opcode == "inttoptr"
            if computed == list(parts) and not (from_offset and value.type == abi.SHARED_POINTER):
                return value
            if expression:
                return code.builder.compute(expression, computed)
            return code.builder.aggregate(value.type, computed)

        for instruction in function.instructions:
            if "addrspace(3)" in instruction.text:
                for index, operand in enumerate(instruction.operands):
                    if (replacement := expand(operand)) != operand:
                        instruction.set_operand(index, replacement)

    def _address(self, code: CpuEmitter, symbol: ir.Value) -> ir.Value:
        if symbol.name not in self._variables:
            return symbol
        if symbol.name not in self._offsets:
            return code.fixed(abi.DYNAMIC_SHARED).value
        offset = abi.RESERVED_SHARED_BYTES + self._offsets[symbol.name]
        return code.builder.offset(code.fixed(abi.SHARED_WINDOW).value, offset)

    def described_offsets(self) -> dict[str, int]:
        """Returns each variable's place in the window, by its debug information."""
        return {
            description: abi.RESERVED_SHARED_BYTES + offset
            for name, offset in self._offsets.items()
            if (description := self._variables[name].debug_info)
        }

    def erase_variables(self) -> None:
        for variable in self._module.variables:
            if named := sorted(variable.mentioned_symbols() & self._variables.keys()):
                raise InstrumentError(
                    f"the initial value of {variable.name} holds the address of the shared "
                    f"variable {named[0]}, which differs from block to block",
                    "assign the address in a statement",
                )
        for variable in self._variables.values():
            self._module.erase(variable)
        self._module.replace_symbols(dict.fromkeys(self._variables, "poison"))  # in debug records


def unlock_atomics(function: ir.Function) -> None:
    """Makes atomics on shared memory plain accesses, since one OS thread runs all of a block."""
    for atomic in function.instructions:
        if atomic.opcode != "atomicrmw":
            continue
        pointer, operand = atomic.operands
        operation = next((flag for flag in atomic.flags if flag in _PLAIN_OPERATIONS), None)
        if operation and ir.decompose(function, pointer).base.type == abi.SHARED_POINTER:
            builder = ir.Builder.before(atomic)
            # Volatile keeps them in order, and within any loop that waits on them.
            old = builder.emit(f"load volatile {operand.type}, {pointer}", operand.type)
            builder.emit(f"store volatile {builder.binary(operation, old, operand)}, {pointer}")
            atomic.replace_with(old)
