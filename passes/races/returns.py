"""Tells a thread that returns early from one that steps past a barrier and carries on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from instrument import Site, ir
from instrument.analysis import closure

_WORK = ("write", "atomic", "barrier", "warp", "call")


def early_returns(
    kernel: ir.Function, sites: Sequence[Site]
) -> Iterator[tuple[ir.Instruction, int]]:
    """Yields each way out of its own on which no barrier lies, as a branch and a successor."""
    flow = ir.ControlFlow(kernel)
    working = {
        site.instruction.block for site in sites if site.kind in _WORK and site.space != "local"
    }
    meeting = {site.instruction.block for site in sites if site.kind in ("barrier", "warp")}
    # Another tool may have put in branches of its own.
    branches = {site.instruction for site in sites if site.kind == "branch"}
    if kernel.module.was_optimised:
        # Its compiler has merged each `return` into the kernel's end, so only the edge is left.
        waiting = meeting | {site.instruction.block for site in sites if site.kind == "call"}
        busy, ahead = (
            closure(filter(None, each), flow.predecessors) for each in (working, waiting)
        )
        for source in (each for each in flow.order if each.terminator in branches):
            for way, target in enumerate(source.successors):
                skips = target not in busy and any(each in ahead for each in source.successors)
                if skips and not _ends_loop(flow, source, target):
                    yield source.terminator, way
    for block in flow.order:
        sources = flow.predecessors(block)
        if len(sources) != 1 or sources[0].terminator not in branches:
            continue
        if flow.post_dominator(sources[0]) is block or _ends_loop(flow, sources[0], block):
            continue
        if all(
            each not in meeting and (each not in working or flow.dominates(block, each))
            for each in _onward(block)
        ):
            yield sources[0].terminator, sources[0].successors.index(block)


def _ends_loop(flow: ir.ControlFlow, source: ir.Block, target: ir.Block) -> bool:
    """Returns whether the edge is taken when a loop's own condition fails."""
    loop = flow.loop_of(source)
    if not loop or target in loop.blocks:
        return False
    if source is loop.header and source.function.module.was_optimised:
        latches = (each for each in flow.predecessors(source) if each in loop.blocks)
        # A rotated loop has its condition at the end.
        return all(each is source or loop.blocks.issuperset(each.successors) for each in latches)
    return source is loop.header or loop.header in source.successors


def _onward(start: ir.Block) -> Iterator[ir.Block]:
    """Yields the blocks that a thread can reach.

    A `return` leaves nested scopes through switches on a constant, so those are followed.
    """
    pending: list[tuple[ir.Block, frozenset[tuple[ir.Value, int]]]] = [(start, frozenset())]
    seen = set(pending)
    while pending:
        block, known = pending.pop()
        yield block
        for following in _ways_on(block, dict(known)):
            values = dict(known)
            for phi in following.phis:
                value = next(value for value, source in phi.incoming if source is block)
                values.pop(phi.value, None)
                number = dict(known).get(value, value.as_int)
                if number is not None and _steers_cleanup(phi):
                    values[phi.value] = number
            if (step := (following, frozenset(values.items()))) not in seen:
                seen.add(step)
                pending.append(step)


def _steers_cleanup(phi: ir.Instruction) -> bool:
    return all(user.opcode in ("switch", "phi") for user in phi.function.users(phi.value))


def _ways_on(block: ir.Block, known: dict[ir.Value, int]) -> Sequence[ir.Block]:
    end = block.terminator
    if end.opcode != "switch" or end.operands[0] not in known:
        return block.successors
    default, *targets = end.successors
    cases = [each.as_int for each in end.operands[1:] if isinstance(each.type, ir.IntType)]
    return [dict(zip(cases, targets, strict=True)).get(known[end.operands[0]], default)]
