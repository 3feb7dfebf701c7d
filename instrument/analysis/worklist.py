"""The two fixed-point iterations that other analyses are built from."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from instrument import ir

_Node = TypeVar("_Node")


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
    function: ir.Function, at_entry: int, transfer: Callable[[ir.Block, int], int]
) -> dict[ir.Block, int]:
    """Returns, for each reachable block, the bits that some path brings to its start.

    `transfer` turns the bits at a block's start into those at its end, and must be monotone.
    """
    blocks = function.blocks
    successors = {block: block.successors for block in blocks}
    entering, stale = {blocks[0]: at_entry}, {blocks[0]}
    while stale:
        for block in (each for each in blocks if each in stale):
            stale.remove(block)
            leaving = transfer(block, entering[block])
            for successor in successors[block]:
                if successor not in entering or leaving & ~entering[successor]:
                    entering[successor] = entering.get(successor, 0) | leaving
                    stale.add(successor)
    return entering
