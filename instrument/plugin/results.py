"""Defines what a tool's `report` method reads."""

from __future__ import annotations

from collections import Counter, namedtuple
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from instrument.plugin.state import Counters, Records, record_type
from instrument.results import folder, merging
from instrument.results.journal import Journal
from instrument.results.merging import Recording
from instrument.results.model import SiteInfo
from instrument.support.errors import InstrumentError


class Results:
    """One tool's state after a run, added up over all modules and processes."""

    def __init__(self, tool: str, recording: Recording) -> None:
        self._tool = tool
        self._recording = recording
        self._journals = recording.journals

    @staticmethod
    def open(path: str | Path, tool: str) -> Results:
        """Opens the stored results of the tool of that name, to read them outside a report."""
        recording = merging.read(Path(path))
        if tool not in recording.tools:
            raise InstrumentError(f"{path} has no results of the tool {tool}")
        return Results(tool, recording)

    @property
    def device(self) -> str:
        """The device: `cpu` if any process used it, or else `gpu`, `opencl`, `amd` or `sycl`."""
        used = [each.device for each in self._journals if each.device]
        return "cpu" if "cpu" in used else next(iter(used), "gpu")

    @property
    def tools(self) -> frozenset[str]:
        """The names of all the tools that the program was built with."""
        return frozenset(self._recording.tools)

    @property
    def processes(self) -> list[ProcessResults]:
        own = [each for each in self._journals if self._tool in each.tools]
        return [ProcessResults(self._tool, self._recording, each) for each in own]

    @property
    def reasons(self) -> list[str]:
        """Why the run is incomplete, as far as is known yet."""
        return list(dict.fromkeys(self._recording.reasons))

    def mark_incomplete(self, reason: str) -> None:
        self._recording.reasons.append(str(reason))

    def mark_modelled(self, explanation: str) -> None:
        """Says, in a sentence, which figures come from a model and were not observed on a GPU."""
        self._recording.modelled.append(str(explanation))

    @overload
    def __getitem__(self, state: Counters) -> dict[SiteInfo, Any]: ...
    @overload
    def __getitem__(self, state: Records) -> list[Any]: ...
    def __getitem__(self, state: Counters | Records) -> dict[SiteInfo, Any] | list[Any]:
        """Returns named tuples: of Counters, one for each site that counted; of Records, all."""
        if isinstance(state, Records):
            record = _named_tuple(["site", *state.fields])
            return [
                record(site, *state.layout.unpack_from(data))
                for journal in self._journals
                for site, data in journal.records[record_type(self._tool, state)]
            ]
        columns = [self._sums(f"{self._tool}.{state.name}.{field}") for field in state.fields]
        sites = {site: None for column in columns for site in column}
        row = _named_tuple(state.fields)
        return {
            site: row(*(column[site] % (1 << 64) for column in columns))
            for site in sorted(sites, key=lambda site: (site.file, site.line))
        }

    def _sums(self, field: str) -> Counter[SiteInfo]:
        sums = Counter[SiteInfo]()
        for journal in self._journals:
            sums.update(journal.counters[field])
        return sums


class ProcessResults(Results):
    """One process's part of the results, in which addresses and site numbers have meaning."""

    def __init__(self, tool: str, recording: Recording, journal: Journal) -> None:
        super().__init__(tool, recording)
        self._journals = [journal]
        self.pid = journal.process.pid
        self.sites: Mapping[int, SiteInfo] = journal.sites

    def file(self, extension: str) -> Path:
        """Returns what `instrument::results_file(extension)` gave there. It may not exist."""
        return folder.side_file(self._journals[0].file, extension)


def _named_tuple(fields: Sequence[str]) -> Any:
    make: Any = namedtuple
    return make("Row", fields)
