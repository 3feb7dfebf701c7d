"""Lets the copies of a `wmma` load that unrolling made share one check.

A matrix product loads the same few tiles thousands of times, and ptxas would take minutes over
that many checks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from instrument import Site, ir

_PURE = ("getelementptr", "addrspacecast")
_MAX_DEPTH = 8


class Repeats:
    """The loads that an earlier one from the same line has checked already."""

    def __init__(self, sites: Iterable[Site]) -> None:
        self._first: dict[Site, Site] = {}
        flows: dict[ir.Function, ir.ControlFlow] = {}
        checked = defaultdict[Hashable, list[Site]](list)
        for site in filter(_is_lone_load, sites):
            call, function = site.instruction, site.function
            flow = flows[function] = flows.get(function) or ir.ControlFlow(function)
            operands = (_structure(function, each) for each in call.arguments)
            alike = checked[function, site.stack, call.callee, call.assembly, *operands]
            if first := next((e for e in alike if _precedes(flow, e.instruction, call)), None):
                self._first[site] = first
            else:
                alike.append(site)

    def __contains__(self, site: Site) -> bool:
        return site in self._first

    def verdicts(self, given: Iterable[tuple[Site, ir.Value]]) -> Iterator[tuple[Site, ir.Value]]:
        """Gives each repeat the warp's verdict on its first copy."""
        shared, agreed = set(self._first.values()), {}
        for site, allowed in given:
            if site in shared and site.agreement:
                agreed[site] = site.agreement(site.before(), allowed)
            else:
                yield site, allowed
        for site, first in [*zip(agreed, agreed, strict=True), *self._first.items()]:
            if first in agreed:
                yield Site("read", site.instruction), agreed[first]


def _is_lone_load(site: Site) -> bool:
    """Returns whether it is all that its instruction does, and no predicate guards it."""
    text = site.instruction.assembly.template.strip() if site.instruction.assembly else "wmma;"
    is_alone = text.startswith("wmma") and text.count(";") == 1
    return site.transfer == "tile" and site.kind == "read" and is_alone


def _structure(function: ir.Function, value: ir.Value, depth: int = 0) -> Hashable:
    source = function.definition(value) if depth < _MAX_DEPTH else None
    if not source or source.opcode not in _PURE:
        return value
    operands = (_structure(function, each, depth + 1) for each in source.operands)
    return source.opcode, value.type, source.element_type, *operands


def _precedes(flow: ir.ControlFlow, first: ir.Instruction, second: ir.Instruction) -> bool:
    """Within a block, sites come in order."""
    before, after = first.block, second.block
    are_reachable = before in flow.graph and after in flow.graph
    return bool(before and after and are_reachable and flow.dominates(before, after))
