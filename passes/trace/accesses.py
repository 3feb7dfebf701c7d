"""Expands records into the accesses of their lanes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .file import LISTED, SPACES, Records, TraceFile

NOWHERE = -1
HOST = SPACES.index("host")
_GLOBAL = SPACES.index("global")
_NEVER = 1 << 32


@dataclass(frozen=True)
class Allocation:
    """An allocation in a trace."""

    made: dict[str, Any]
    freed: dict[str, Any] | None


class Timeline:
    """The allocations that were live at each launch."""

    def __init__(self, file: TraceFile) -> None:
        frees: dict[int, dict[str, Any]] = {}
        live: dict[int, int] = {}
        events = [*file.events["allocation"], *file.events["free"]]
        for event in sorted(events, key=lambda each: each["event"]):
            if event["type"] == "allocation":
                live[event["address"]] = event["event"]
            elif event["address"] in live:
                frees[live.pop(event["address"])] = event
        self.allocations: Sequence[Allocation] = [
            Allocation(each, frees.get(each["event"])) for each in file.events["allocation"]
        ]
        self._launch_events = {each["launch"]: each["event"] for each in file.events["launch"]}
        self.starts, self.sizes, self._born = (
            np.array([each.made[key] for each in self.allocations], np.uint64)
            for key in ("address", "size", "event")
        )
        self._died = np.array(
            [each.freed["event"] if each.freed else _NEVER for each in self.allocations], np.uint64
        )
        self._by_address = np.argsort(self.starts, kind="stable")

    def moments(self, shapes: NDArray[np.void]) -> NDArray[np.int64]:
        """Counts the events before each shape's accesses; NOWHERE is outside allocated memory."""
        numbers, places = np.unique(shapes["launch"], return_inverse=True)
        events = np.array([self._launch_events.get(int(n), NOWHERE) for n in numbers], np.int64)
        on_device = np.where(shapes["space"] == _GLOBAL, events[places], NOWHERE)
        return np.where(shapes["space"] == HOST, shapes["launch"], on_device)

    def find(self, moments: NDArray[np.int64], addresses: NDArray[np.uint64]) -> NDArray[np.int64]:
        found = np.full(len(addresses), NOWHERE, np.int64)
        order = np.argsort(moments, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(moments[order])) + 1):
            moment = int(moments[group[0]])
            is_live = (self._born < moment) & (self._died >= moment)
            live = self._by_address[is_live[self._by_address]]
            if len(live):
                own = addresses[group]
                nearest = live[np.searchsorted(self.starts[live], own, "right") - 1]
                is_inside = own - self.starts[nearest] < self.sizes[nearest]
                found[group] = np.where(is_inside, nearest, NOWHERE)
        return found


class Accesses:
    """Arrays with an item for each active lane of some records."""

    def __init__(self, records: Records) -> None:
        self._records = records
        masks = records.shapes["lanes"][records.shape]
        self.counts = np.bitwise_count(masks).astype(np.int64)
        """The lanes of each record."""
        bits = np.unpackbits(masks.view(np.uint8), bitorder="little")
        self.lane = (np.flatnonzero(bits) % 32).astype(np.uint8)
        self._rank = np.arange(len(self.lane)) - self.spread(self.counts.cumsum() - self.counts)

    def spread(self, of_records: NDArray[Any]) -> NDArray[Any]:
        return np.repeat(of_records, self.counts)

    def field(self, name: str) -> NDArray[Any]:
        return self.spread(self._records.shapes[name][self._records.shape])

    @cached_property
    def address(self) -> NDArray[np.uint64]:
        row, column = np.divmod(self._rank.astype(np.uint8), self.field("width"))
        offset = column.astype(np.int64) * self.field("stride")
        offset += row.astype(np.int64) * self.field("pitch")
        regular = self.spread(self._records.address) + offset.view(np.uint64)
        return self._listed(regular, self.field("form") == LISTED, 0)

    @property
    def size(self) -> NDArray[np.uint64]:
        is_listed = self.field("has_sizes") > 0
        return self._listed(self.field("size"), is_listed, self.field("form") == LISTED)

    def value(self, word: int) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
        """Returns one word of each value, and whether it was recorded."""
        is_recorded = self.field("value_words") > word
        earlier = (self.field("form") == LISTED) + self.field("has_sizes") + word
        return self._listed(np.zeros_like(self.lane), is_recorded, earlier), is_recorded

    def allocation(self, timeline: Timeline) -> NDArray[np.int64]:
        moments = timeline.moments(self._records.shapes)[self._records.shape]
        return timeline.find(self.spread(moments), self.address)

    def _listed(
        self, others: NDArray[Any], is_listed: NDArray[np.bool_], earlier_lists: NDArray[Any] | int
    ) -> NDArray[np.uint64]:
        result = others.astype(np.uint64)
        if is_listed.any():
            start = self.spread(self._records.list_start) + earlier_lists * self.spread(self.counts)
            result[is_listed] = self._records.lists[(start + self._rank)[is_listed]]
        return result
