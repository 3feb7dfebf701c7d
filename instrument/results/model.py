"""A report, as data."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from instrument.ir import Frame

if TYPE_CHECKING:
    from instrument.results.comparison import Comparison
    from instrument.results.exhibits import Picture, Table

SCHEMA = 1
FINDINGS_EXIT_STATUS = 66
INCOMPLETE_EXIT_STATUS = 67
ALLOW_INCOMPLETE = "INSTRUMENT_ALLOW_INCOMPLETE"
STANDARD_FIGURES = ("count", "requests", "sectors", "wavefronts")
Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclass(frozen=True)
class SiteInfo:
    """A site, as the site table describes it. Copies of one source construct compare equal."""

    kind: str
    space: str
    size: int | None
    operation: str
    kernel: str
    file: str
    line: int
    stack: tuple[Frame, ...]

    def finding(
        self,
        kind: str,
        message: str,
        *,
        severity: Severity = "error",
        count: int = 1,
        related: Mapping[str, SiteInfo] | None = None,
    ) -> Finding:
        """`related` maps a role, such as `allocated`, to another site."""
        others = tuple(
            Related(role, s.file, s.line, s.stack) for role, s in (related or {}).items()
        )
        return Finding(
            "",
            kind,
            severity,
            message,
            self.kernel,
            self.file,
            self.line,
            count,
            self.stack,
            others,
        )

    def note(self, message: str) -> Finding:
        return self.finding("note", message, severity="note")

    def measurement(self, *, space: str | None = None, **figures: int | float) -> Measurement:
        """A row of the report's `sites`. Rows for the same access on one line are added up."""
        return Measurement(
            self.kernel, self.file, self.line, self.kind, space or self.space, self.size, figures
        )


@dataclass(frozen=True)
class Related:
    role: str
    file: str
    line: int
    stack: tuple[Frame, ...] = ()
    callers: tuple[Frame, ...] = ()
    """The host's calls that led there, innermost first."""


@dataclass(frozen=True)
class Finding:
    tool: str
    kind: str
    severity: Severity
    message: str
    kernel: str
    file: str
    line: int
    count: int = 1
    stack: tuple[Frame, ...] = ()
    related: tuple[Related, ...] = ()
    processes: tuple[int, ...] = ()
    """Positions in the report's processes, if it has several and they reported it themselves."""

    def __str__(self) -> str:
        from instrument.reports import text

        return "\n".join(map(text.printable, text.describe(self)))

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))


@dataclass(frozen=True)
class Measurement:
    kernel: str
    file: str
    line: int
    access: str
    space: str
    size: int | None
    figures: Mapping[str, int | float] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return int(self.figures.get("count", 0))


@dataclass(frozen=True)
class Coverage:
    """How many of one kernel's launches the tools checked."""

    kernel: str
    launches: int
    checked: int
    reason: str | None
    """Why the others were not."""
    is_library: bool = False
    """Whether it is in one of NVIDIA's libraries, which no tool is expected to see."""


@dataclass(frozen=True)
class Process:
    pid: int = 0
    host: str = ""
    rank: int | None = None
    command: str = ""
    exit_code: int | None = None
    """None if it left no record of its end."""
    source: str = ""
    """The first that its program was built from."""
    built: int = 0
    """When its executable was written, in seconds since 1970."""

    @property
    def name(self) -> str:
        return f"process {self.pid}" + ("" if self.rank is None else f" (rank {self.rank})")


@dataclass(frozen=True)
class Report:
    device: str
    exit_code: int
    """The program's own; 128 plus the signal's number if one killed it."""
    reasons: Sequence[str]
    """Why it is incomplete."""
    findings: Sequence[Finding]
    sites: Sequence[Measurement]
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    modelled: Sequence[str] = ()
    """Which figures were worked out from a model of a GPU, and not observed on one."""
    tools: Sequence[str] = ()
    processes: Sequence[Process] = ()
    directory: str = ""
    """What relative source paths start from."""
    comparison: Comparison | None = None
    coverage: Sequence[Coverage] = ()
    counts_launches: bool = True
    """False for a target, or for stored results, whose launches were not counted."""
    suppressed: int = 0
    """The number of findings that suppressions left out."""
    has_checker: bool = False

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

    def __str__(self) -> str:
        from instrument.reports import text

        return text.render(self)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self).rstrip())

    def _repr_html_(self) -> str:
        from instrument.reports.notebook import render

        return render(self)

    def as_json(self) -> dict[str, Any]:
        rows = [asdict(row) for row in self.sites]
        for row in rows:
            row.update(dict.fromkeys(STANDARD_FIGURES, 0), **row.pop("figures"))
        findings = [asdict(finding) for finding in self.findings]
        has_several = len(self.processes) > 1
        for finding in () if has_several else findings:
            del finding["processes"]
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
