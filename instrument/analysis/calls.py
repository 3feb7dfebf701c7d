"""Which functions each function can reach."""

from __future__ import annotations

from collections.abc import Callable

from instrument import ir


def is_indirect(instruction: ir.Instruction) -> bool:
    return instruction.is_call and not instruction.callee and not instruction.assembly


def is_cold(call: ir.Instruction) -> bool:
    callee = call.function.module.function(call.callee)
    return bool(callee and "cold" in callee.attributes)


class CallGraph:
    """A snapshot of a module's call graph. An indirect call may reach any address that is taken."""

    def __init__(self, module: ir.Module) -> None:
        definitions = {function.name: function for function in module.definitions}
        self.mentions = {function: function.mentioned_symbols() for function in module.definitions}
        """The symbols that each function names."""
        self.callees: dict[ir.Function, set[ir.Function]] = {}
        taken = set().union(
            *(v.mentioned_symbols() for v in module.variables if v.name[:5] != "llvm.")
        )
        indirect_callers = []
        for function, mentioned in self.mentions.items():
            calls = [instruction for instruction in function.instructions if instruction.is_call]
            called = {call.callee for call in calls}
            self.callees[function] = {definitions[n] for n in mentioned if n in definitions}
            taken |= mentioned - called
            if any(map(is_indirect, calls)):
                indirect_callers.append(function)
        self.address_taken = {
            function
            for name, function in definitions.items()
            if name in taken and not function.is_kernel
        }
        for function in indirect_callers:
            self.callees[function] |= self.address_taken
        self._reached: dict[ir.Function, set[ir.Function]] = {}

    def reached_from(self, start: ir.Function) -> set[ir.Function]:
        """The functions that may run while `start` does, itself included."""
        if start not in self._reached:
            found, pending = {start}, [start]
            while pending:
                fresh = self.callees[pending.pop()] - found
                found |= fresh
                pending += fresh
            self._reached[start] = found
        return self._reached[start]

    def symbols_reached(self, start: ir.Function) -> set[str]:
        return set().union(*(self.mentions[function] for function in self.reached_from(start)))

    def reaching(self, holds: Callable[[ir.Function], bool]) -> set[ir.Function]:
        """The functions that may run one of which `holds` is true."""
        chosen = set(filter(holds, self.callees))
        return {f for f in self.callees if not chosen.isdisjoint(self.reached_from(f))}

    def is_recursive(self, function: ir.Function) -> bool:
        return any(function in self.reached_from(callee) for callee in self.callees[function])

    def may_call(self, call: ir.Instruction, functions: set[ir.Function]) -> bool:
        if is_indirect(call):
            return not functions.isdisjoint(self.address_taken)
        return call.function.module.function(call.callee) in functions
