"""Lifts PTX modules to one module of NVPTX IR, which tools take as they take clang's."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from instrument.ir.debug import Metadata
from instrument.ir.module import LIFTED, OPTIMISED
from instrument.ptx import interfaces
from instrument.ptx.emitter import Unsupported
from instrument.ptx.interfaces import Interface
from instrument.ptx.lift_function import MISFITS, LiftedFunction
from instrument.ptx.lines import Lines
from instrument.ptx.module import Function, Module, Variable
from instrument.ptx.nodes import DATA_LAYOUT, TRIPLE
from instrument.ptx.pointers import recover_pointers
from instrument.ptx.symbols import Symbol, Symbols
from instrument.ptx.syntax import PTXSyntaxError
from instrument.support.errors import InstrumentError


@dataclass(frozen=True)
class Lifted:
    """The IR of what could be lifted."""

    text: str
    refused: dict[str, str]
    """These were asked for and are left out, each for its reason."""


def lift(modules: Sequence[Module], roots: Collection[str] | None = None) -> Lifted:
    """Lifts the named kernels and variables, or else everything, with all that they reach.

    Several modules are linked by name, as relocatable objects are.
    """
    symbols = Symbols(modules)
    if roots is None:
        roots = [name for name, each in symbols.named.items() if _is_exported(each)]
    for name in roots:
        if name not in symbols.named:
            raise InstrumentError(f"the PTX has no kernel or variable {name}")
    reached = {name: _reached(symbols, symbols.named[name]) for name in roots}
    reasons: dict[Symbol, str] = {}
    while True:  # again without those that fail, as functions shape each other's types
        kept = {name: used for name, used in reached.items() if reasons.keys().isdisjoint(used)}
        wanted = {each: None for used in kept.values() for each in used}
        program = _Program(Symbols(modules), list(wanted))
        text = program.text()
        if not program.reasons:
            break
        reasons |= program.reasons
    refused = {
        name: next(reasons[each] for each in used if each in reasons)
        for name, used in reached.items()
        if name not in kept
    }
    return Lifted(text, refused)


def _is_exported(symbol: Symbol) -> bool:
    if isinstance(symbol, Variable):
        return symbol.is_defined and symbol.space != "shared"
    return symbol.is_defined and (symbol.is_kernel or bool(symbol.linkage))


def _reached(symbols: Symbols, root: Symbol) -> list[Symbol]:
    found, seen = [root], {root}
    for symbol in found:
        fresh = [each for each in symbols.used_by(symbol) if each not in seen]
        seen.update(fresh)
        found += fresh
    return found


class _Program:
    """One attempt to lift some symbols into a module."""

    def __init__(self, symbols: Symbols, wanted: Sequence[Symbol]) -> None:
        self.symbols, self.metadata = symbols, Metadata()
        self.intrinsics: dict[str, str] = {}
        self.attribute_groups: dict[str, str] = {}
        self.lines = Lines(self.metadata)
        self.reasons: dict[Symbol, str] = {}
        """These could not be lifted, so the text is of no use."""
        self._wanted = wanted
        self._interfaces: dict[Function, Interface] = {}
        functions = [each for each in wanted if isinstance(each, Function)]
        self.waits_for_grids = any("griddepcontrol" in (each.body or "") for each in functions)
        self._addressed = {symbols.find(f.module, name) for f in functions for name in f.addressed}
        for variable in (each for each in wanted if isinstance(each, Variable)):
            self._addressed.update(symbols.used_by(variable))

    def interface(self, function: Function) -> Interface:
        if function not in self._interfaces:
            self._interfaces[function] = interfaces.of_function(
                function.results,
                function.parameters,
                is_fixed=function in self._addressed or not function.is_defined,
                external_name="" if function.is_defined else function.name,
            )
        return self._interfaces[function]

    def text(self) -> str:
        lines = [f'target datalayout = "{DATA_LAYOUT}"', f'target triple = "{TRIPLE}"']
        functions: dict[Function, LiftedFunction] = {}
        for symbol in self._wanted:
            with self._blaming(symbol):
                if isinstance(symbol, Variable):
                    lines.append(self._define(symbol))
                elif not symbol.is_defined:
                    lines.append(self._declare(symbol))
                else:
                    functions[symbol] = lifted = LiftedFunction(self, symbol)
                    lines += map(self._define, lifted.shared_variables)
        if self.reasons:
            return ""
        recover_pointers(
            [block for each in functions.values() for block in each.blocks],
            [node for each in functions.values() for node in each.interface.nodes],
        )
        for function, lifted in functions.items():
            with self._blaming(function):
                lines.append(lifted.text())
        lines += [*self.intrinsics.values(), f"{LIFTED} = !{{}}"]
        lines += [f"{OPTIMISED} = !{{}}"] * any(not each.module.is_debug for each in functions)
        lines += (
            f"attributes {name} = {{ {text} }}" for text, name in self.attribute_groups.items()
        )
        lines += (f"{each} = {self.metadata.text(each)}" for each in self.metadata.references())
        return "\n".join([*lines, ""])

    @contextmanager
    def _blaming(self, symbol: Symbol) -> Iterator[None]:
        try:
            yield
        except Unsupported as what:
            self.reasons[symbol] = f"its PTX cannot be lifted, because of {what}"
        except PTXSyntaxError as error:
            self.reasons[symbol] = f"its PTX is damaged: {error.cause}"
        except MISFITS:
            self.reasons[symbol] = f"its PTX is damaged, in {symbol.name[:200]}"

    def _define(self, variable: Variable) -> str:
        if variable.is_managed and variable.is_defined:
            pointer = f"ptr addrspace(1) {self.symbols.spelling(variable)}"
            self.metadata.append("!nvvm.annotations", f'!{{{pointer}, !"managed", i32 1}}')
        return self.symbols.definition(variable)

    def _declare(self, function: Function) -> str:
        is_kernel = function.is_kernel
        interface = interfaces.of_kernel(function, ()) if is_kernel else self.interface(function)
        head = (
            f"{'ptx_kernel ' * is_kernel}{interface.result_type} {self.symbols.spelling(function)}"
        )
        return f"declare {head}({', '.join(map(str, interface.parameters))})"
