"""Makes a warp meet again where its branches join.

A GPU does that by itself, until ptxas sees a loop or a call that might wait, as many hooks do. It
then lets the lanes that are ahead go on, and the warp stays in pieces.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from instrument import ir
from instrument.sites import Site


def reconverge(around: Iterable[Site], everything: Iterable[Site]) -> None:
    """Makes lanes meet at the joins after some sites.

    Lanes never wait at a join while the program's own code before it may be waiting for them.
    """
    waiting = {site.instruction.block for site in everything if _may_wait(site)}
    by_function = defaultdict[ir.Function, list[Site]](list)
    for site in around:
        by_function[site.function].append(site)
    for function, sites in by_function.items():
        flow = ir.ControlFlow(function)
        wanted = {block for site in sites for block in _blocks_of(site, flow)}
        branching = (block for block in flow.order if flow.graph.out_degree(block) > 1)
        joins = set(map(flow.post_dominator, branching)) if flow.is_reducible else set()
        for join in filter(joins.__contains__, flow.order):
            dominators = (each for each in flow.dominators(join) if each is not join)
            fork = next((d for d in dominators if flow.loop_of(d) is flow.loop_of(join)), None)
            between = _between(fork, join) if fork else set()
            if fork and not between.isdisjoint(wanted) and between.isdisjoint(waiting):
                lanes = ir.Builder.before(fork.terminator).call("llvm.nvvm.activemask", [], ir.I32)
                ir.Builder.at_start(join).call("llvm.nvvm.bar.warp.sync", [lanes])


def _may_wait(site: Site) -> bool:
    if site.kind == "atomic":
        access = site.instruction
        return bool(access.reference and site.function.users(access.value))
    polls = site.kind == "read" and site.ordering != "plain"
    return polls or site.kind in ("barrier", "fence", "warp", "call")


def _blocks_of(site: Site, flow: ir.ControlFlow) -> list[ir.Block]:
    """Returns the blocks that hold a site's hooks.

    The hooks of a predicated site are in blocks beside its own.
    """
    block = site.instruction.block
    if not block or block not in flow.graph:
        return []
    return [block, *flow.predecessors(block), *block.successors] if site.predicate else [block]


def _between(fork: ir.Block, join: ir.Block) -> set[ir.Block]:
    """Returns the blocks between two, or none unless every lane that leaves `fork` reaches `join`
    before it ends or comes back.
    """
    found: set[ir.Block] = set()
    pending = [fork]
    while pending:
        successors = pending.pop().successors
        if not successors or fork in successors:
            return set()
        fresh = set(successors) - found - {join}
        found |= fresh
        pending += fresh
    return found
