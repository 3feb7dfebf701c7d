"""The host's records, added up for each source line."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, get_args

from instrument import SiteInfo, sites

LANES = 32


@dataclass
class Line:
    """The requests of one kind, space and size that a line makes in one kernel; or its branches."""

    site: SiteInfo
    requests: int = 0
    lanes: int = 0
    cost: int = 0
    """Sectors, wavefronts, or for a branch the ways that warps ran one after another."""
    ideal: int = 0
    sample: dict[int, int] = field(default_factory=dict)
    """The address of each lane in its worst request."""
    sample_rank: int = 0

    @property
    def excess(self) -> int:
        return self.cost - self.ideal

    @property
    def is_branch(self) -> bool:
        return self.site.kind == "branch"


class Lines:
    """The totals of all the lines in a run."""

    def __init__(self, costs: Iterable[Any], branches: Iterable[Any]) -> None:
        self._lines: dict[tuple[object, ...], Line] = {}
        for record in costs:
            line = self._line(_as_requested(record))
            line.requests += record.requests
            line.lanes += record.lanes
            line.cost += record.cost
            line.ideal += record.ideal
        for record in branches:
            line = self._line(replace(record.site, space="none"))
            line.requests += record.executions
            line.cost += record.executions + record.divergent
            line.ideal += record.executions

    def add_samples(self, records: Iterable[Any]) -> None:
        """Adds the sampled requests of one process."""
        for _, group in groupby(records, lambda record: record.sample):
            lanes = list(group)
            first, line = lanes[0], self._line(_as_requested(lanes[0]))
            if first.rank > line.sample_rank:
                line.sample_rank = first.rank
                line.sample = {each.lane: _near(each.address, first.address) for each in lanes}

    def worst_first(self) -> list[Line]:
        executed = (line for line in self._lines.values() if line.requests)
        return sorted(executed, key=lambda line: (-line.excess, -line.cost, line.site.line))

    def _line(self, site: SiteInfo) -> Line:
        key = site.kernel, site.file, site.line, site.kind, site.space, site.size
        return self._lines.setdefault(key, Line(site))


def _near(address: int, other: int) -> int:
    """Returns the address with these low bits that is nearest to `other`.

    Only the low halves of addresses are kept, and a request may cross a multiple of 4 GiB.
    """
    return other + (address - other + (1 << 31)) % (1 << 32) - (1 << 31)


def _as_requested(record: Any) -> SiteInfo:
    site: SiteInfo = record.site
    return replace(site, space=get_args(sites.Space)[record.space], size=record.size or None)
