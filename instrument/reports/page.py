"""Lays out a report as one HTML file that needs nothing else."""

from __future__ import annotations

import base64
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib import resources
from importlib.metadata import version
from typing import Any

import jinja2

from instrument.reports import text
from instrument.reports.listing import Listing
from instrument.reports.model import ReportData
from instrument.reports.sources import Sources
from instrument.results.model import (
    SEVERITIES,
    Finding,
    Picture,
    SiteInfo,
    figure_names,
    worst_first,
)
from instrument.support.names import short_kernel_name

_SCRIPTS = ("elements.js", "tables.js", "pictures.js", "source.js", "main.js")
_LARGEST_EXACT_NUMBER = 1 << 53  # in JavaScript
_FINDINGS_AT_LINE = 5
_FINDINGS_WITHOUT_LINES = 100
Json = dict[str, Any]


def render(report: ReportData, sources: Sources) -> str:
    listing = Listing(report, sources)
    data = _Data(report, listing)
    script = "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["number"] = "{:,}".format
    environment.filters["kernel"] = short_kernel_name
    severities = Counter(finding.severity for finding in report.findings)
    return environment.from_string(_asset("page.html")).render(
        report=report,
        tables=data.tables,
        title=_title(report),
        listing=listing,
        severities=[(name, severities[name]) for name in SEVERITIES if severities[name]],
        findings_at_line=_FINDINGS_AT_LINE,
        without_lines=_without_lines(report),
        name_processes=text.name_processes,
        checked=text.coverage_summary(report),
        plain_text=text.render(report),
        version=version("gpu-instrument"),
        data=data.as_json(),
        style=_asset("page.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return (resources.files("instrument.reports") / "assets" / name).read_text(encoding="utf-8")


def _without_lines(report: ReportData) -> list[Finding]:
    """Returns the findings that no listing shows, and whose other places the table leaves out."""
    found = (each for each in report.findings if not each.line and (each.related or each.callers))
    return worst_first(found)[:_FINDINGS_WITHOUT_LINES]


def _title(report: ReportData) -> str:
    names = [*dict.fromkeys(os.path.basename(p.source) for p in report.processes if p.source)]
    return f"{len(names)} programs" if len(names) > 3 else ", ".join(names) or "Report"


class _Data:
    """The data that the page's scripts draw. A cell is text, a number, null, or has `text`."""

    def __init__(self, report: ReportData, listing: Listing) -> None:
        self._report = report
        self._listing = listing
        self.tables = [
            *([report.comparison.as_table()] if report.comparison else []),
            *report.tables,
        ]

    def as_json(self) -> Json:
        report = self._report
        figures = figure_names(report.sites)
        tables = {f"table-{n}": self._table(t.columns, t.rows) for n, t in enumerate(self.tables)}
        coverage = text.coverage_table(report)
        tables |= {
            "findings": self._findings(),
            "coverage": self._table(coverage.columns, coverage.rows),
            "sites": self._sites(figures),
            "processes": self._processes(),
        }
        pictures = [*map(self._picture, report.pictures)]
        return {"tables": tables, "figures": figures, "pictures": pictures}

    def _table(self, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Json:
        return {"columns": columns, "rows": [[*map(self._cell, row)] for row in rows]}

    def _cell(self, cell: object) -> object:
        if isinstance(cell, SiteInfo):
            return self._place(cell.file, cell.line)
        if isinstance(cell, int) and abs(cell) > _LARGEST_EXACT_NUMBER:
            return {"text": f"{cell:,}", "value": float(cell), "isNumber": True}
        return cell

    def _place(self, file: str, line: int) -> Json | None:
        title = f"{file}:{line}" if line else file
        label = {"text": os.path.basename(title), "title": title}
        return label | {"anchor": self._listing.anchor(file, line)} if file else None

    def _findings(self) -> Json:
        def row(finding: Finding) -> list[object]:
            order = SEVERITIES.index(finding.severity)
            return [
                {"text": finding.severity, "value": order, "style": f"badge {finding.severity}"},
                self._place(finding.file, finding.line),
                finding.message,
                finding.label,
                short_kernel_name(finding.kernel),
                finding.count,
            ]

        columns = ["severity", "line", "message", "kind", "kernel", "times"]
        return self._table(columns, map(row, worst_first(self._report.findings)))

    def _sites(self, figures: Sequence[str]) -> Json:
        rows = (
            [
                *(self._place(row.file, row.line), short_kernel_name(row.kernel)),
                *(row.access, row.space, row.size, *map(row.figures.get, figures)),
            ]
            for row in self._report.sites
        )
        return self._table(["line", "kernel", "access", "space", "size", *figures], rows)

    def _processes(self) -> Json:
        processes = self._report.processes
        found = Counter(n for finding in self._report.findings for n in finding.processes)
        rows = (
            [str(each.pid), each.rank, each.host, each.command, each.exit_code, found[n]]
            for n, each in enumerate(processes if len(processes) > 1 else ())
        )
        return self._table(["process", "rank", "host", "command", "exit status", "findings"], rows)

    def _picture(self, picture: Picture) -> Json:
        site = picture.site
        anchor = self._listing.anchor(site.file, site.line) if site else ""
        return {**picture.as_json(), "anchor": anchor}
