"""The `synccheck` tool."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import get_args

from instrument import Context, Site, Tool, ir
from instrument.analysis import CallGraph
from instrument.sites import Collective

from .program import around, i32, sites_by_function
from .returns import early_returns
from .shuffles import MODES, inputs_of, is_shuffle
from .taint_analysis import TaintAnalysis, analyse_shuffles
from .taints import Exchange, Taints, exchange_taint


class Synccheck(Tool):
    """Find barriers that only part of a block reaches, and wrong masks in warp operations."""

    is_checker = True
    devices = ("gpu", "cpu")
    cuda = Path("synccheck.cu")
    cpp = Path("synccheck.cpp")

    def run(self, module: ir.Module, context: Context) -> None:
        sites = sites_by_function(module, context.sites)
        meetings, calls = _meetings(context.sites), CallGraph(module)
        # A kernel is checked whole or not at all, since its threads wait for each other's statuses.
        kernels = {
            kernel: list(early_returns(kernel, sites[kernel]))
            for kernel in module.kernels
            if any(
                (site in meetings or site.has_mask) and self.selects(site)
                for function in calls.reached_from(kernel, launches=False)
                for site in sites[function]
            )
        }
        if kernels:
            context.inside_guards(partial(_insert, context, sites, kernels, meetings))


def _meetings(sites: Sequence[Site]) -> dict[Site, Site]:
    """Maps each site where all of a block must arrive to the site where it then waits."""
    found = {site: site for site in sites if site.is_block_barrier}
    barriers = [site for site in sites if site.kind == "barrier"]
    pairs = {
        first: second
        for first, second in pairwise(barriers)
        if first.barrier == "cluster" and first.role == "arrive"
        if second.barrier == "cluster" and second.role == "wait"
        if first.instruction.block is second.instruction.block and not first.predicate
    }
    # Some threads could be at a pair while others are at halves that lie apart.
    return (
        found | pairs
        if 2 * len(pairs) == sum(each.barrier == "cluster" for each in barriers)
        else found
    )


def _insert(
    context: Context,
    sites: dict[ir.Function, list[Site]],
    kernels: dict[ir.Function, list[tuple[ir.Instruction, int]]],
    meetings: dict[Site, Site],
) -> None:
    sites = {f: own for f, own in sites.items() if f in kernels or not f.is_kernel}
    checks = {function: _Checks(context, function) for function in sites}
    for function, own in sites.items():
        check = checks[function]
        for branch, way in kernels.get(function, ()):
            assert branch.block
            builder = ir.Builder.on_edge(branch.block, branch.successors[way])
            builder.call("synccheck_return_early", [check.statuses])
        for site in own:
            if site.ends_thread:
                check.exit(site)
            elif site in meetings:
                check.barrier(site, meetings[site])
            elif site.has_mask:
                check.mask(site)
    analyses = analyse_shuffles(sites)
    returning = {function for function, taintable in analyses.items() if taintable.returns}
    for function, check in checks.items():
        if function in analyses or check.exchanges:
            taintable = analyses.get(function) or TaintAnalysis(function, sites[function])
            Taints(taintable, check.statuses, check.number, check.exchanges, returning).insert()


class _Checks:
    """Puts the checks of barriers and masks into one function."""

    def __init__(self, context: Context, function: ir.Function) -> None:
        self._context, self._function = context, function
        self.exchanges: dict[ir.Instruction, list[Exchange]] = defaultdict(list)

    @cached_property
    def statuses(self) -> ir.Value:
        name = "synccheck_enter" if self._function.is_kernel else "synccheck_statuses"
        return ir.Builder.at_start(self._function.blocks[0]).call(name, result=ir.PTR)

    def number(self, site: Site) -> ir.Value:
        return self._context.site_number(site, site.before())

    def exit(self, site: Site) -> None:
        statuses = self.statuses
        with site.when_active() as builder:
            builder.call("synccheck_exit", [statuses, i32(site.instruction.opcode != "ret")])

    def barrier(self, arrival: Site, wait: Site) -> None:
        is_aligned = arrival.issuer == "warp" and arrival is wait
        arguments = [self.statuses, self.number(arrival), i32(is_aligned)]
        with around(arrival) as (first, second):
            first.call("synccheck_arrive", arguments)
            (second if arrival is wait else wait.after()).call("synccheck_depart", arguments)

    def mask(self, site: Site) -> None:
        if not site.value:
            self._give_up(site, "mask")
            return
        # Lanes may meet from different lines, but only in the same kind of operation.
        operation = get_args(Collective).index(site.collective)
        arguments = [self.statuses, self.number(site)]
        with site.when_active() as builder:
            mask = site.value(builder)
            members = builder.call("synccheck_warp", [*arguments, mask, i32(operation)], ir.I32)
            if is_shuffle(site):
                self._source(site, builder, members)
        if not site.instruction.assembly:
            site.instruction.set_argument(int(site.collective == "reduce"), members)

    def _source(self, site: Site, builder: ir.Builder, members: ir.Value) -> None:
        if shuffle := inputs_of(site, builder):
            self.exchanges[site.instruction].append((site, shuffle, members))
            return
        self._give_up(site, "source lane")
        # The lanes that it meets may be at another shuffle, which exchanges taints.
        operands = i32(MODES.index("up")), i32(0), i32(0), i32(0)
        exchange_taint(builder, self.statuses, self.number(site), members, *operands)

    def _give_up(self, site: Site, what: str) -> None:
        place = f"{site.location.file}:{site.location.line}" if site.location else "?"
        self._context.mark_incomplete(
            f"{place}: cannot read the {what} of {site.operation}", at=site
        )
