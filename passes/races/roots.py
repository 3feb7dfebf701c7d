"""Follows a pointer back to the kernel arguments and variables that it can come from."""

from __future__ import annotations

from dataclasses import dataclass

from instrument import Site, ir

SHARED_SPACE = 3
_SAME_OBJECT = ("getelementptr", "addrspacecast", "freeze", "bitcast", "inttoptr", "ptrtoint")
_NOTHING = ("null", "undef", "poison", "zeroinitializer")


@dataclass(frozen=True)
class Argument:
    index: int
    offset: int = 0
    """Of the pointer, within a struct that is passed by value."""


Root = Argument | ir.Variable


def root_of(site: Site) -> Root | None:
    """None unless there is just one."""
    assert site.address
    function = site.function
    pending = [site.address(site.before())]
    seen = set(pending)
    found: set[Root | None] = set()
    while pending and None not in found and len(found) < 2:
        value = pending.pop()
        source = function.definition(value)
        if source and source.opcode in (*_SAME_OBJECT, "phi", "select"):
            operands = source.operands[source.opcode == "select" :]
            fresh = set(operands[:1] if source.opcode in _SAME_OBJECT else operands) - seen
            seen |= fresh
            pending += fresh
        elif value.text not in _NOTHING:
            found.add(_origin(site, value, source))
    return found.pop() if len(found) == 1 else None


def may_share_root(first: Site, second: Site) -> bool:
    if "generic" not in (first.space, second.space) and first.space != second.space:
        return False
    roots = root_of(first), root_of(second)
    return None in roots or roots[0] == roots[1]


def _origin(site: Site, value: ir.Value, source: ir.Instruction | None) -> Root | None:
    function = site.function
    if value.is_global:
        return function.module.variable(value.name or "")
    if not function.is_kernel or not isinstance(value.type, ir.PointerType):
        return None
    holder = ir.Address(value)
    # The space is known only if nothing can have changed the struct.
    is_field = source is not None and source.opcode == "load" and site.space == "global"
    if source and is_field:
        holder = ir.decompose(function, source.operands[0])
    for index, parameter in enumerate(function.parameters):
        if parameter.value == holder.base and bool(parameter.by_value) == is_field:
            return None if holder.terms else Argument(index, holder.constant)
    return None
