"""Readies modules for a link, and explains what a link lacks."""

from __future__ import annotations

from collections.abc import Iterable

from instrument import ir
from instrument.pipeline.job import Job
from instrument.support.errors import InstrumentError
from instrument.support.names import demangle


def define_virtual_traps(module: ir.Module) -> None:
    """Defines the functions that stand for pure and deleted virtual ones.

    The tables of abstract classes name these, and on the device no library has them.
    """
    for name in ("__cxa_pure_virtual", "__cxa_deleted_virtual"):
        if (declared := module.function(name)) and declared.is_declaration:
            module.declare("llvm.trap", ir.FunctionType(ir.VOID, ()))
            body = "  call void @llvm.trap()\n  unreachable"
            module.add_function(f"define internal void @{name}() {{\n{body}\n}}")


def internalise(module: ir.Module, keep: Iterable[str] = ()) -> None:
    """Hides all but kernels and `keep`, so that functions can go once they are inlined."""
    kept = set(keep)
    for function in module.definitions:
        if not function.is_kernel and function.name not in kept and function.linkage != "internal":
            function.linkage = "internal"


def check_signatures(module: ir.Module, libraries: Iterable[ir.Module]) -> None:
    """Refuses a function that is called with one type and defined with another.

    With opaque pointers, LLVM itself would link a call to a function of another type.
    """
    for library in libraries:
        for function in library.definitions:
            declared = module.function(function.name)
            if declared and declared.is_declaration and declared.type != function.type:
                raise InstrumentError(
                    f"{demangle(function.name)} is called as {declared.type}, "
                    f"but defined as {function.type}"
                )


def undefined(module: ir.Module) -> set[str]:
    """Returns the names that a module needs from elsewhere, but LLVM's own."""
    symbols: list[ir.Function | ir.Variable] = [*module.functions]
    # A launch gives the size of shared memory that is only declared.
    symbols += (v for v in module.variables if v.address_space != 3 and v.linkage == "external")
    return {each.name for each in symbols if each.is_declaration and each.name[:5] != "llvm."}


def refuse_uses(module: ir.Module, job: Job, missing: set[str], mend: str) -> None:
    """Fails, at the user's line, if any code uses one of these undefined symbols."""
    for function in module.definitions if missing else ():
        for name in sorted(function.mentioned_symbols() & missing):
            frames = (f for i in function.instructions if name in i.text for f in i.stack)
            own = next((frame for frame in frames if job.is_users(frame.file)), None)
            place = f"{job.display(own.file)}:{own.line}" if own else demangle(function.name)
            kind = "function" if module.function(name) else "variable"
            raise InstrumentError(
                f"{place}: the device {kind} {demangle(name)} is used but not defined", mend
            )
