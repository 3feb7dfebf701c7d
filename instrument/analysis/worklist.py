"""The two fixed-point iterations that other analyses are built from."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from instrument import ir

_Node = TypeVar("_Node")
_Facts = TypeVar("_Facts", int, frozenset[int])


def closure(seeds: Iterable[_Node], step: Callable[[_Node], Iterable[_Node]]) -> dict[_Node, None]:
    """Returns the seeds and all that `step` leads to, as an ordered set, breadth first."""
    found = dict.fromkeys(seeds)
    pending = list(found)
    for node in pending:
        for each in step(node):
            if each not in found:
                found[each] = None
                pending.append(each)
    return found


def flow_forward(
    function: ir.Function, at_entry: _Facts, transfer: Callable[[ir.Block, _Facts], _Facts]
) -> dict[ir.Block, _Facts]:
    """Returns, for each reachable block, the facts that some path brings to its start.

    Facts are bits or a set. `transfer` turns those at a block's start into those at its end.
    """
    blocks = function.blocks
    successors = {block: block.successors for block in blocks}
    entering, stale = {blocks[0]: at_entry}, {blocks[0]}
    while stale:
        for block in (each for each in blocks if each in stale):
            stale.remove(block)
            leaving = transfer(block, entering[block])
            for successor in successors[block]:
                joined = entering.get(successor, leaving) | leaving
                if joined != entering.get(successor):
                    entering[successor] = joined
                    stale.add(successor)
    return entering
