"""Lays out a report for a notebook, as short HTML with no script."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from instrument.reports import text
from instrument.reports.model import ReportData
from instrument.reports.sources import Sources
from instrument.results.model import Finding, figure_names, place_of, worst_first
from instrument.support.names import short_kernel_name

_MOST_ROWS = 25
_COLOURS = {"error": "#d1242f", "warning": "#bf8700", "note": "#0969da"}


def render(report: ReportData) -> str:
    parts = [f"<p><b>{escape(text.summary(report))}</b></p>"]
    parts += (f"<p><b>Incomplete:</b> {escape(reason)}</p>" for reason in report.reasons)
    sources = Sources(report)
    findings = worst_first(report.findings)
    parts += (_finding(each, sources) for each in findings[:_MOST_ROWS])
    parts += _rest(len(findings), "findings")
    for table in report.tables:
        parts += _table(table.title, table.columns, [map(text.cell_text, r) for r in table.rows])
    names = figure_names(report.sites)
    rows = [
        [
            *(short_kernel_name(row.kernel), place_of(row), row.access, row.space),
            *(text.cell_text(each) for each in (row.size, *map(row.figures.get, names))),
        ]
        for row in sorted(report.sites, key=lambda row: -row.count)
    ]
    parts += _table("Lines", ["kernel", "line", "access", "space", "size", *names], rows)
    if any(each.reason for each in report.coverage):
        table = text.coverage_table(report)
        parts += _table(table.title, table.columns, [map(text.cell_text, r) for r in table.rows])
    parts += (f"<p><i>Modelled: {escape(each)}</i></p>" for each in report.modelled)
    # The classes stop a notebook from taking dollar signs for mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _finding(finding: Finding, sources: Sources) -> str:
    lines = sources[finding.file].lines[finding.line - 1 : finding.line] if finding.line else []
    first, *rest = str(finding).split("\n")
    details = "\n".join([*(f"{finding.line:>5} | {each.strip()}" for each in lines), *rest])
    style = f"border-left:4px solid {_COLOURS[finding.severity]};padding-left:.6em;margin:.6em 0"
    return f'<div style="{style}">{escape(first)}<pre>{escape(details)}</pre></div>'


def _table(title: str, columns: Sequence[str], rows: Sequence[Iterable[str]]) -> Iterator[str]:
    if rows:
        yield f"<p><b>{escape(title)}</b></p><table><tr>"
        yield from (f"<th>{escape(each)}</th>" for each in columns)
        for row in rows[:_MOST_ROWS]:
            yield "</tr><tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row)
        yield "</tr></table>"
        yield from _rest(len(rows), "rows")


def _rest(count: int, what: str) -> list[str]:
    return [f"<p>and {count - _MOST_ROWS:,} more {what}</p>"] if count > _MOST_ROWS else []
