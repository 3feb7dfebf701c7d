"""Tells a thread that returns early from one that steps past a barrier and carries on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from instrument import Site, ir

_WORK = ("write", "atomic", "barrier", "warp", "call")


def early_returns(kernel: ir.Function, sites: Sequence[Site]) -> Iterator[ir.Block]:
    """Yields the blocks that start a way out of their own, on which no barrier lies."""
    flow = ir.ControlFlow(kernel)
    working = {
        site.instruction.block for site in sites if site.kind in _WORK and site.space != "local"
    }
    meeting = {site.instruction.block for site in sites if site.kind in ("barrier", "warp")}
    # Another tool may have put in branches of its own.
    branches = {site.instruction for site in sites if site.kind == "branch"}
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
            yield block


def _ends_loop(flow: ir.ControlFlow, source: ir.Block, target: ir.Block) -> bool:
    """Returns whether the edge is taken when a loop's own condition fails."""
    loop = flow.loop_of(source)
    if not loop or target in loop.blocks:
        return False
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
