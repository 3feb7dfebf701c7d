"""Finds the shared accesses that cannot race, because barriers keep all that conflict apart.

A phase is the code that can run between one barrier and the next. All threads of a block are in
the same phase as long as they meet at the same barriers, which the kernel then checks as it runs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

from instrument import Site, ir
from instrument.analysis import flow_forward

from .accesses import Access, Uses, conflict

_START = 0
_MOST_BARRIERS = 200


class Phases:
    """The phases that each site of a kernel may run in."""

    def __init__(self, kernel: ir.Function, sites: Sequence[Site]) -> None:
        barriers = [site for site in sites if site.is_block_barrier and not site.predicate]
        self.numbers = {site: number for number, site in enumerate(barriers, _START + 1)}
        """Equal for barriers that threads of one block may well meet at."""
        self._sites = sites
        self._flow = ir.ControlFlow(kernel)
        self._starts: dict[Site, frozenset[int]] = {}
        is_regular = len(barriers) == sum(site.is_block_barrier for site in sites)
        if not is_regular or len(barriers) > _MOST_BARRIERS:
            self.numbers = {}
        self._propagate()
        while self._merge_alternatives():
            self._propagate()

    def _propagate(self) -> None:
        by_block: dict[ir.Block | None, list[Site]] = defaultdict(list)
        for site in self._sites:
            by_block[site.instruction.block].append(site)

        def run(block: ir.Block, starts: frozenset[int]) -> frozenset[int]:
            for site in by_block[block]:
                self._starts[site] = starts
                if site in self.numbers:
                    starts = frozenset([self.numbers[site]])
            return starts

        flow_forward(self._flow.entry.function, frozenset([_START]), run)

    def _merge_alternatives(self) -> bool:
        """Joins barriers in the two arms of a branch, as kernels that specialise warps have."""
        reachable = [site for site in self.numbers if site in self._starts]
        for first, second in combinations(reachable, 2):
            kept, dropped = self.numbers[first], self.numbers[second]
            one, other = first.instruction.block, second.instruction.block
            if kept == dropped or not (
                one and other and self._starts[first] & self._starts[second]
            ):
                continue
            if not self._flow.dominates(one, other) and not self._flow.dominates(other, one):
                self.numbers = {s: kept if n == dropped else n for s, n in self.numbers.items()}
                return True
        return False

    def at_risk(self, accesses: Sequence[Access]) -> list[Access]:
        """Returns the shared accesses that share a phase with one that conflicts."""
        uses: dict[int, dict[object, Uses]] = defaultdict(lambda: defaultdict(lambda: Uses(0)))
        for access in accesses:
            for start in self._starts.get(access.site, ()):
                uses[start][_memory_of(access)] |= access.uses

        def neighbours(access: Access) -> Iterable[Uses]:
            own = _memory_of(access)
            for start in self._starts.get(access.site, ()):
                yield from (u for m, u in uses[start].items() if m == own or None in (m, own))

        return [each for each in accesses if any(conflict(each.uses, u) for u in neighbours(each))]


def _memory_of(access: Access) -> object:
    """Returns a key for its variable, or None for any. All `extern` arrays are one."""
    if not isinstance(access.root, ir.Variable):
        return None
    return "dynamic" if access.root.is_declaration else access.root
