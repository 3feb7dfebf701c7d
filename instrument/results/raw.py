"""What a tool's `report` method reads, and the report that all tools make together."""

from __future__ import annotations

from collections import Counter, namedtuple
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from instrument.plugin import loading
from instrument.plugin.state import Counters, Records, record_type
from instrument.plugin.tool import Pass
from instrument.results import coverage, folder, merging
from instrument.results.exhibits import Picture, Table, figure
from instrument.results.journal import Journal
from instrument.results.merging import Recording
from instrument.results.model import Finding, Measurement, Report, SiteInfo
from instrument.support.errors import InstrumentError


class Results:
    """One tool's state after a run, added up over all modules and processes."""

    def __init__(self, tool: str, recording: Recording) -> None:
        self._tool = tool
        self._recording = recording
        self._journals = recording.journals

    @staticmethod
    def open(path: str | Path, tool: str) -> Results:
        """The stored results of the tool of that name, for reading them outside a report."""
        recording = merging.read(Path(path))
        if tool not in recording.tools:
            raise InstrumentError(f"{path} has no results of the tool {tool}")
        return Results(tool, recording)

    @property
    def device(self) -> str:
        """`cpu` if any process used the CPU device, or else `gpu`, `opencl`, `amd` or `sycl`."""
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
        """Say, in a sentence, which figures come from a model and were not observed on a GPU."""
        self._recording.modelled.append(str(explanation))

    @overload
    def __getitem__(self, state: Counters) -> dict[SiteInfo, Any]: ...
    @overload
    def __getitem__(self, state: Records) -> list[Any]: ...
    def __getitem__(self, state: Counters | Records) -> dict[SiteInfo, Any] | list[Any]:
        """Named tuples: for Counters, one for each site that counted; for Records, all of them."""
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
    """The part of one process, within which addresses and site numbers have their meaning."""

    def __init__(self, tool: str, recording: Recording, journal: Journal) -> None:
        super().__init__(tool, recording)
        self._journals = [journal]
        self.pid = journal.process.pid
        self.sites: Mapping[int, SiteInfo] = journal.sites

    def file(self, extension: str) -> Path:
        """Where `instrument::results_file(extension)` was in this process. It may not exist."""
        return folder.side_file(self._journals[0].file, extension)


def _named_tuple(fields: Sequence[str]) -> Any:
    make: Any = namedtuple
    return make("Row", fields)


def require_tools(recording: Recording, asked: Iterable[Pass]) -> None:
    """Make a recording incomplete where a program was built without a tool that was asked for."""
    for plugin in asked:
        recording.reasons += coverage.require_tool(recording.journals, plugin.name)


def make_report(recording: Recording, given: Iterable[Pass] = ()) -> Report:
    """Tools that are not `given` are loaded again, as the program's site table describes them."""
    plugins = {plugin.name: plugin for plugin in given}
    journals, findings = recording.journals, recording.findings
    checkers = [name for name, each in recording.tools.items() if each["is_checker"]]
    if not recording.reasons:  # any other is nearer to the cause
        recording.reasons += coverage.idle_checkers(journals, checkers)
    tables: list[Table] = []
    pictures: list[Picture] = []
    rows: dict[tuple[object, ...], Measurement] = {}
    for name, description in recording.tools.items():
        if not description["reports"]:
            continue
        own: dict[tuple[object, ...], Measurement] = {}
        try:
            plugin = plugins.get(name) or loading.restore(description)
        except InstrumentError as error:
            recording.reasons.append(f"the tool {name} could not report: {error.cause}")
            continue
        with loading.blaming(f"the report of {name}"):
            for item in plugin.report(Results(name, recording)) or ():
                if isinstance(item, Finding):
                    findings.append(replace(item, tool=name))
                elif isinstance(item, Measurement):
                    _add_row(own, item)
                elif isinstance(item, Table):
                    tables.append(item)
                elif isinstance(item, Picture):
                    pictures.append(item)
                else:
                    raise InstrumentError(
                        f"it yielded a {type(item).__name__}",
                        "yield a Finding, Measurement, Table or Picture",
                    )
        for key, row in own.items():  # two tools may give the same figure; it is not added twice
            rows[key] = replace(row, figures={**row.figures, **rows.get(key, row).figures})
    return Report(
        recording.device,
        recording.exit_code,
        list(dict.fromkeys(recording.reasons)),
        _folded(findings),
        sorted(rows.values(), key=lambda row: (row.file, row.line, row.kernel, row.access)),
        tables,
        pictures,
        list(dict.fromkeys(recording.modelled)),
        list(recording.tools),
        [journal.process for journal in journals],
        recording.directory,
        coverage=coverage.by_kernel(journals),
        counts_launches=all(each.counts_launches for each in journals),
        suppressed=len({key for journal in journals for key in journal.suppressed}),
        has_checker=bool(checkers) or any(each.is_checker for each in plugins.values()),
    )


def _add_row(rows: dict[tuple[object, ...], Measurement], row: Measurement) -> None:
    key = row.kernel, row.file, row.line, row.access, row.space, row.size
    figures = dict(rows[key].figures) if key in rows else {}
    for name, value in row.figures.items():
        figures[name] = figures.get(name, 0) + figure(value)
    rows[key] = replace(row, figures=figures)


def _folded(findings: Iterable[Finding]) -> list[Finding]:
    folded: dict[Finding, int] = {}
    for finding in findings:
        key = replace(finding, count=0)
        folded[key] = folded.get(key, 0) + finding.count
    return [replace(finding, count=count) for finding, count in folded.items()]
