"""Takes symbols out of the lists that keep them from being optimised away."""

from __future__ import annotations

from collections.abc import Container, Iterable

from instrument import ir

_NAMES = ("llvm.used", "llvm.compiler.used")


def erase(module: ir.Module, *others: str) -> None:
    """Erases LLVM's own lists, and any `others`."""
    for used in filter(None, map(module.variable, (*_NAMES, *others))):
        module.erase(used)


def release(module: ir.Module, symbols: Container[str], lists: Iterable[str] = _NAMES) -> None:
    for used in filter(None, map(module.variable, lists)):
        if used.initializer:
            kept = [str(each) for each in ir.elements(used.initializer) if each.name not in symbols]
            module.erase(used)
            if kept:  # LLVM refuses an empty list
                module.add_variable(
                    f"@{used.name} = appending global [{len(kept)} x ptr] [{', '.join(kept)}], "
                    'section "llvm.metadata"'
                )
