"""Defines a report as data, and its form in JSON. See docs/formats.md."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from instrument.results.model import Coverage, Finding, Measurement, Picture, Process, Table
from instrument.support.names import short_kernel_name
from instrument.support.wording import first_few

_MAX_KERNELS_NAMED = 3
SCHEMA = 1
FINDINGS_EXIT_STATUS = 66
INCOMPLETE_EXIT_STATUS = 67
ALLOW_INCOMPLETE = "INSTRUMENT_ALLOW_INCOMPLETE"
STANDARD_FIGURES = ("count", "requests", "sectors", "wavefronts")


@dataclass(frozen=True)
class Change:
    """One figure that differs from the baseline's."""

    kernel: str | None
    """The kernel's signature; None for the whole run."""
    figure: str
    before: int | float
    after: int | float

    @property
    def percent(self) -> float | None:
        return 100 * (self.after - self.before) / self.before if self.before else None


@dataclass(frozen=True)
class Comparison:
    changes: Sequence[Change]
    new_findings: Sequence[int]
    """The positions, in the report's findings, of those that the baseline lacks."""
    gone_findings: int
    remarks: Sequence[str]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def as_table(self) -> Table:
        rows = [
            [
                "the whole run" if each.kernel is None else short_kernel_name(each.kernel),
                each.figure,
                each.before,
                each.after,
                each.percent,
            ]
            for each in self.changes
        ]
        said = [] if rows else ["No figure changed."]
        said += [f"Findings: {len(self.new_findings)} new, {self.gone_findings} gone."]
        columns = ["kernel", "figure", "before", "after", "change %"]
        caption = " ".join([*said, *self.remarks])
        return Table("Compared with the baseline", columns, rows, caption=caption)


@dataclass(frozen=True)
class ReportData:
    """The content of a report, which each layout reads. `Report` adds the ways to show it."""

    device: str
    exit_code: int
    """The program's own status; 128 plus the signal's number if one killed it."""
    reasons: Sequence[str]
    """Why the report is incomplete."""
    findings: Sequence[Finding]
    sites: Sequence[Measurement]
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    modelled: Sequence[str] = ()
    """Sentences that say which figures come from a model of a GPU, and were not observed."""
    tools: Sequence[str] = ()
    processes: Sequence[Process] = ()
    directory: str = ""
    """The folder that relative source paths start from."""
    comparison: Comparison | None = None
    coverage: Sequence[Coverage] = ()
    counts_launches: bool = True
    """Whether launches were counted, which some targets and older results do not do."""
    suppressed: int = 0
    """The number of findings that suppressions left out."""
    has_checker: bool = False
    kernels_without_lines: Collection[str] = ()

    @property
    def advice_on_lines(self) -> str:
        """Says how to get source lines, if a finding or a figure lacks them."""
        shown: list[Finding | Measurement] = [*self.findings, *self.sites]
        lacking = (each.kernel for each in shown if each.kernel in self.kernels_without_lines)
        names = first_few([*map(short_kernel_name, dict.fromkeys(lacking))], _MAX_KERNELS_NAMED)
        return names and f"no source lines in {names}; nvcc's option -lineinfo gives them"

    @property
    def complete(self) -> bool:
        return not self.reasons

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def exit_status(self) -> int:
        if self.exit_code or self.errors:
            return self.exit_code or FINDINGS_EXIT_STATUS
        is_enough = self.complete or not self.has_checker or os.getenv(ALLOW_INCOMPLETE) == "1"
        return 0 if is_enough else INCOMPLETE_EXIT_STATUS

    def as_json(self) -> dict[str, Any]:
        rows = [asdict(row) for row in self.sites]
        for row in rows:
            row.update(dict.fromkeys(STANDARD_FIGURES, 0), **row.pop("figures"))
        findings = [asdict(finding) for finding in self.findings]
        has_several = len(self.processes) > 1
        for finding in () if has_several else findings:
            del finding["processes"]
        for finding in findings:
            if not finding["callers"]:
                del finding["callers"]
        coverage = [asdict(row) for row in self.coverage]
        for row in coverage:
            if not row["is_library"]:
                del row["is_library"]
        optional = {
            "modelled": list(self.modelled),
            "tables": [each.as_json() for each in self.tables],
            "pictures": [each.as_json() for each in self.pictures],
            "processes": has_several and [asdict(each) for each in self.processes],
            "comparison": self.comparison and self.comparison.as_json(),
        }
        return {
            "schema": SCHEMA,
            "device": self.device,
            "complete": self.complete,
            "reasons": list(self.reasons),
            "exit_code": self.exit_code,
            "tools": list(self.tools),
            "findings": findings,
            "suppressed": self.suppressed,
            "coverage": coverage,
            "sites": rows,
            **{name: value for name, value in optional.items() if value},
        }
