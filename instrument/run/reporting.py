"""Makes the report of a recording, or exports its bulk data, by calling its tools."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from instrument.plugin import loading
from instrument.plugin.results import Results
from instrument.plugin.tool import Pass
from instrument.reports.report import Report
from instrument.results import coverage
from instrument.results.merging import Recording
from instrument.results.model import Finding, Measurement, Picture, Table, figure
from instrument.support.errors import InstrumentError


def require_tools(recording: Recording, asked: Iterable[Pass]) -> None:
    """Makes a recording incomplete where a program was built without a tool that was asked for."""
    for plugin in asked:
        recording.reasons += coverage.require_tool(recording.journals, plugin.name)


def make_report(recording: Recording, given: Iterable[Pass] = ()) -> Report:
    """Returns the tools' report. Those not `given` are loaded as the site table describes them."""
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
        kernels_without_lines={name for each in journals for name in each.kernels_without_lines},
    )


def write_parquet(recording: Recording, given: Iterable[Pass], folder: Path) -> None:
    known = {plugin.name: plugin for plugin in given}
    plugins = [known.get(name) or loading.restore(each) for name, each in recording.tools.items()]
    writers = [each for each in plugins if type(each).write_parquet is not Pass.write_parquet]
    if not writers:
        raise InstrumentError(
            "these results hold nothing to export as Parquet", "run the program with --tool trace"
        )
    for plugin in writers:
        with loading.blaming(f"the export of {plugin.name}"):
            plugin.write_parquet(Results(plugin.name, recording), folder)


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
