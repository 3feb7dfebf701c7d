"""Compares a report with an earlier one. Lines move as code is edited, so kernels are compared."""

from __future__ import annotations

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from instrument.reports.model import SCHEMA, STANDARD_FIGURES, Change, Comparison
from instrument.reports.report import Report
from instrument.results.model import Finding, Measurement, figure, figure_names
from instrument.support.damage import DAMAGE, must_be
from instrument.support.errors import InstrumentError
from instrument.support.files import read_bytes
from instrument.support.names import plain_name

TOOL = "baseline"
FINDINGS = "findings"
Limits = Mapping[str, Fraction]
"""The percentage by which each figure that is checked may rise."""
_ROW_KEYS = ("kernel", "file", "line", "access", "space", "size")


def parse_limits(settings: Sequence[str]) -> Limits:
    limits = {}
    for setting in (part.strip() for each in settings for part in each.split(",")):
        found = re.fullmatch(r"([^\s:]+)(?::\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*%)?", setting)
        if not found or (found[1] == FINDINGS and found[2]):
            raise InstrumentError(
                f"--fail-on cannot be {setting!r}",
                f"give a figure, as in sectors or sectors:5%, or {FINDINGS}",
            )
        limits[found[1]] = Fraction(found[2] or 0)
    return limits


def read_json_report(path: Path) -> Report:
    """Reads as much of a JSON report as a comparison needs."""
    content = read_bytes(path)
    try:
        data = json.loads(content)
        if data["schema"] > SCHEMA:
            raise InstrumentError(
                f"{path} has schema {data['schema']}, and this release reads {SCHEMA}",
                "upgrade gpu-instrument",
            )
        reasons = [*map(str, must_be(list, data["reasons"]))]
        findings = [*map(_finding, must_be(list, data["findings"]))]
        rows = must_be(list, data["sites"])
        # Every row has the standard figures, as zeros if no tool gave them.
        unmeasured = [name for name in STANDARD_FIGURES if not any(row[name] for row in rows)]
        sites = [_measurement(row, unmeasured) for row in rows]
        tools = [*map(str, must_be(list, data["tools"]))]
        return Report(must_be(str, data["device"]), 0, reasons, findings, sites, tools=tools)
    except DAMAGE as error:
        place = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InstrumentError(
            f"{path} is damaged{place}, or is not a report that --json wrote"
        ) from None


def _finding(entry: dict[str, Any]) -> Finding:
    keys = "tool", "kind", "severity", "message", "kernel", "file"
    texts: dict[str, Any] = {key: must_be(str, entry[key]) for key in keys}
    return Finding(**texts, line=must_be(int, entry["line"]))


def _measurement(row: dict[str, Any], ignored: Sequence[str]) -> Measurement:
    numbers = {name: row[name] for name in row if name not in (*_ROW_KEYS, *ignored)}
    figures = {n: figure(v) if type(v) is float else must_be(int, v) for n, v in numbers.items()}
    return Measurement(must_be(str, row["kernel"]), "", 0, "", "", None, figures)


def compare(report: Report, baseline: Report, limits: Limits) -> Report:
    """Returns the report with its comparison, and an error for each limit that is passed."""
    now, then = figure_names(report.sites), figure_names(baseline.sites)
    has_same_tools = set(report.tools) == set(baseline.tools)  # then an absent figure is zero
    either = dict.fromkeys(now + then)
    shared = [name for name in either if has_same_tools or (name in now and name in then)]
    renamed = _renamed_kernels(baseline, report)
    before, after = _totals(baseline, renamed), _totals(report, {})
    kernels, common = [*{**after, **before}], after.keys() & before.keys()
    changes = [
        Change(kernel, name, before[kernel][name], after[kernel][name])
        for kernel in kernels
        for name in shared
        if before[kernel][name] != after[kernel][name]
    ]
    changes.sort(key=lambda each: -each.percent if each.percent is not None else -float("inf"))
    new, gone = _match_findings(report.findings, baseline.findings, renamed)
    failures = [*_doubts(report, baseline, limits, shared)] if limits else []
    failures += _regressions(report, changes, limits, common)
    if FINDINGS in limits:
        warnings = [report.findings[n] for n in new if report.findings[n].severity == "warning"]
        failures += (
            _failure("new-finding", f"this {each.kind} warning is not in the baseline", each)
            for each in warnings
        )
    if len(kernels) == 2:  # with one kernel, the whole run says the same again
        changes = [each for each in changes if each.kernel is not None]
    findings = [*report.findings, *failures]
    comparison = Comparison(changes, new, gone, [*_remarks(report, baseline)])
    return replace(report, findings=findings, comparison=comparison)


def _totals(report: Report, renamed: Mapping[str, str]) -> defaultdict[str | None, Counter[str]]:
    totals: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
    for row in report.sites:
        for key in (None, renamed.get(row.kernel, row.kernel)):
            totals[key].update(row.figures)
    return totals


def _renamed_kernels(baseline: Report, report: Report) -> dict[str, str]:
    """Maps old signatures to new where only parameters changed, and the name is unambiguous."""

    def kernels(of: Report) -> set[str]:
        return {each.kernel for each in of.sites} | {each.kernel for each in of.findings}

    by_name: defaultdict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    old, new = kernels(baseline), kernels(report)
    for kernel in old ^ new:
        by_name[plain_name(kernel)][kernel in new].append(kernel)
    return {was[0]: now[0] for was, now in by_name.values() if len(was) == len(now) == 1}


def _match_findings(
    current: Sequence[Finding], earlier: Sequence[Finding], renamed: Mapping[str, str]
) -> tuple[list[int], int]:
    """Returns the new findings' positions, and how many have gone. Closer likenesses pair first."""
    new = dict(enumerate(current))
    old = [replace(f, kernel=renamed.get(f.kernel, f.kernel)) for f in earlier if f.tool != TOOL]
    details: list[Callable[[Finding], Hashable]] = [
        lambda each: (each.line, each.message),
        lambda each: each.message,
        lambda each: each.line,
        lambda each: None,
    ]
    for detail in details:
        waiting = defaultdict(list)
        for each in old:
            waiting[_identity(each), detail(each)].append(each)
        for position, each in list(new.items()):
            if twins := waiting[_identity(each), detail(each)]:
                twins.pop()
                del new[position]
        old = [each for group in waiting.values() for each in group]
    return list(new), len(old)


def _identity(finding: Finding) -> Hashable:
    name = os.path.basename(finding.file)  # the baseline may come from another checkout
    return finding.tool, finding.kind, finding.severity, finding.kernel, name


def _failure(kind: str, message: str, at: Finding | Measurement | None = None) -> Finding:
    place = (at.kernel, at.file, at.line) if at else ("", "", 0)
    return Finding(TOOL, kind, "error", message, *place)


def _doubts(
    report: Report, baseline: Report, limits: Limits, shared: Sequence[str]
) -> Iterator[Finding]:
    """Yields an error wherever a limit might hold only because something went unmeasured."""
    for tool in baseline.tools:
        if tool not in report.tools:
            yield _failure("not-measured", f"the baseline used {tool}, and this run did not")
    for name in limits:
        if name not in (FINDINGS, *shared):
            choices = ", ".join([*shared, FINDINGS])
            yield _failure("not-measured", f"the runs share no figure {name}; they have {choices}")
    excused = {re.sub(r"\d+", "", reason) for reason in baseline.reasons}
    for reason in report.reasons:
        if re.sub(r"\d+", "", reason) not in excused:
            yield _failure("incomplete", f"the figures may be too low: {reason}")


def _regressions(
    report: Report, changes: Sequence[Change], limits: Limits, common: Collection[str | None]
) -> Iterator[Finding]:
    """Yields an error for each passed limit. A new kernel counts only towards the whole run."""
    for name, limit in limits.items():
        risen = [
            each
            for each in changes
            if each.figure == name and each.kernel in common
            if Fraction(each.after) * 100 > Fraction(each.before) * (100 + limit)
        ]
        for each in [each for each in risen if each.kernel is not None] or risen:
            rows = [row for row in report.sites if each.kernel in (None, row.kernel)]
            costliest = max(rows, key=lambda row: row.figures.get(name, 0))
            whose = "the whole run" if each.kernel is None else plain_name(each.kernel)
            rise = "" if each.percent is None else f", by {each.percent:,.1f}%"
            message = f"{name} of {whose} rose from {each.before:,} to {each.after:,}{rise}"
            yield _failure("regression", f"{message}; the limit is {float(limit):g}%", costliest)


def _remarks(report: Report, baseline: Report) -> Iterator[str]:
    if baseline.device != report.device:
        yield f"The baseline ran on the {baseline.device.upper()}."
    if set(baseline.tools) != set(report.tools):
        yield f"The baseline's tools were: {', '.join(baseline.tools) or 'none'}."
    if not baseline.complete:
        yield f"The baseline is incomplete: {baseline.reasons[0]}."
