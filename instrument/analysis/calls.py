"""The call graph: which functions and variables each function can reach."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable

from instrument import ir
from instrument.analysis.worklist import closure
from instrument.ir.reader import symbols_in
from instrument.ir.values import unspell


def is_indirect(instruction: ir.Instruction) -> bool:
    """Returns whether the instruction is a call through a pointer."""
    return instruction.is_call and not instruction.callee and not instruction.assembly


def is_cold(call: ir.Instruction) -> bool:
    callee = call.function.module.function(call.callee)
    return bool(callee and "cold" in callee.attributes)


def live_symbols(module: ir.Module, roots: Iterable[str], leaves: Container[str] = ()) -> set[str]:
    """Returns the symbols that a linker would keep for `roots`, not looking inside `leaves`."""

    def mentioned(name: str) -> Iterable[str]:
        symbol = None if name in leaves else module.function(name) or module.variable(name)
        return symbol.mentioned_symbols() if symbol else ()

    return set(closure(roots, mentioned))


class CallGraph:
    """A conservative call graph of a module's definitions, as they are when it is made.

    A function may call each function that it names. With an indirect call, it may call each
    function whose address is taken; with a call of a declaration, each in the tables that the call
    names. Naming a kernel may launch it.
    """

    def __init__(self, module: ir.Module) -> None:
        self._kernels = module.kernels
        definitions = {function.name: function for function in module.definitions}
        initializers = {each.name: each.mentioned_symbols() for each in module.variables}
        self.mentions = {function: function.mentioned_symbols() for function in module.definitions}
        """The symbols that each function names, or hands to unseen code inside a variable."""
        self.calls_to: dict[ir.Function, list[ir.Instruction]] = {f: [] for f in self.mentions}
        """The instructions that call each function by name."""
        self.indirect_calls: list[ir.Instruction] = []
        # `llvm.used` and its kin keep a function without giving any code its address.
        taken = {each for name, own in initializers.items() if name[:5] != "llvm." for each in own}
        for instruction in (each for f in self.mentions for each in f.instructions):
            if (name := instruction.callee) in definitions:
                self.calls_to[definitions[name]].append(instruction)
            elif is_indirect(instruction):
                self.indirect_calls.append(instruction)
            if instruction.text.count("@") > bool(name) or name in initializers:
                named = Counter(unspell(each[1:]) for each in symbols_in(instruction.text, "@"))
                taken.update(each for each, times in named.items() if times > (each == name))
                if name and name not in definitions and name[:5] != "llvm.":  # or of an alias
                    inside = closure(named, lambda each: initializers.get(each, ()))
                    self.mentions[instruction.function].update(inside)
        self.address_taken = {f for f in module.functions if f.name in taken and not f.is_kernel}
        """The functions, defined or not, that an indirect call may reach."""
        self.callees = {
            function: {definitions[name] for name in names if name in definitions}
            for function, names in self.mentions.items()
        }
        """The definitions that each function may call or launch."""
        targets = self.address_taken.intersection(self.mentions)
        for function in {call.function for call in self.indirect_calls}:
            self.callees[function] |= targets
        self._reached: dict[tuple[ir.Function, bool], set[ir.Function]] = {}

    def reached_from(self, start: ir.Function, *, launches: bool = True) -> set[ir.Function]:
        """Returns the definitions that may run while `start` does, itself included.

        Without `launches`, the kernels that it launches are left out, with what only they reach.
        """

        def step(function: ir.Function) -> Iterable[ir.Function]:
            callees = self.callees[function]
            return (f for f in callees if launches or not f.is_kernel or self.calls_to[f])

        if (start, launches) not in self._reached:
            self._reached[start, launches] = set(closure([start], step))
        return self._reached[start, launches]

    def symbols_reached(self, start: ir.Function, *, launches: bool = True) -> set[str]:
        """Returns the names that the functions in `reached_from` mention."""
        reached = self.reached_from(start, launches=launches)
        return set().union(*(self.mentions[function] for function in reached))

    def kernels_reaching(
        self, function: ir.Function, *, launches: bool = True
    ) -> list[ir.Function]:
        """Returns the kernels that have the function in their `reached_from`, in module order."""
        return [k for k in self._kernels if function in self.reached_from(k, launches=launches)]

    def reaching(self, holds: Callable[[ir.Function], bool]) -> set[ir.Function]:
        """Returns the definitions that may run one for which `holds` is true."""
        chosen = set(filter(holds, self.callees))
        return {f for f in self.callees if chosen and not chosen.isdisjoint(self.reached_from(f))}

    def is_recursive(self, function: ir.Function) -> bool:
        return any(function in self.reached_from(callee) for callee in self.callees[function])

    def may_call(self, call: ir.Instruction, functions: set[ir.Function]) -> bool:
        """Returns whether the call's own callee may be one of `functions`."""
        if is_indirect(call):
            return not functions.isdisjoint(self.address_taken)
        return call.function.module.function(call.callee) in functions
