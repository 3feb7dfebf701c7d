"""Cuts a module down to what one step can reach."""

from __future__ import annotations

from collections.abc import Iterable

from instrument import ir
from instrument.analysis.calls import live_symbols
from instrument.ir import used_lists


def forget_used_lists(module: ir.Module) -> None:
    used_lists.erase(module, "__clang_gpu_used_external")


def keep_only(module: ir.Module, roots: Iterable[str]) -> None:
    kept = live_symbols(module, roots)
    symbols: list[ir.Function | ir.Variable] = [*module.definitions, *module.variables]
    gone = [symbol for symbol in symbols if symbol.name not in kept]
    forget_annotations(module, gone)
    for symbol in gone:
        module.erase(symbol)


def forget_annotations(module: ir.Module, symbols: Iterable[ir.Function | ir.Variable]) -> None:
    listing = "!nvvm.annotations"
    if listing in module.metadata:
        subjects, kept = {str(symbol.value) for symbol in symbols}, []
        for reference in module.metadata[listing].items:
            if module.metadata[reference].items[0] in subjects:
                module.metadata[reference] = "!{}"
            else:
                kept.append(reference)
        module.metadata[listing] = f"!{{{', '.join(kept)}}}"
