"""Defines the things that a run gives: sites, findings, measurements, tables and pictures."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from instrument.ir import Frame
from instrument.support.console import printable
from instrument.support.errors import InstrumentError

MAX_PICTURE_CELLS = 1 << 16
MAX_TABLE_ROWS = 100_000
Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


def place_of(where: Frame | SiteInfo | Related | Finding | Measurement) -> str:
    """Returns `FILE:LINE`. With no line, the file is empty, or a host binary and an offset."""
    return f"{where.file}:{where.line}" if where.line else where.file


def _spelled(frame: Frame) -> str:
    return " at ".join(filter(None, (frame.function, place_of(frame))))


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
        """Returns a finding here. `related` maps a role, such as `allocated`, to another site."""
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
        """Returns a row of the report's `sites`. Rows for one access on one line are added up."""
        return Measurement(
            self.kernel, self.file, self.line, self.kind, space or self.space, self.size, figures
        )


@dataclass(frozen=True)
class Related:
    """Another place that has a role in a finding, such as the line that allocated the memory."""

    role: str
    file: str
    line: int
    stack: tuple[Frame, ...] = ()
    callers: tuple[Frame, ...] = ()
    """The host's calls that led there, innermost first."""

    @property
    def label(self) -> str:
        """Returns its role, with the function if there is no line to go by."""
        function = "" if self.line or not self.stack else self.stack[0].function
        return f"{self.role} in {function}" if function else self.role


@dataclass(frozen=True)
class Finding:
    """An error, warning or note that a tool reports at a source line."""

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
    """The positions in the report's processes, if it has several, of those that reported it."""
    callers: tuple[Frame, ...] = ()
    """The host's calls that led to it, if it is at a call in code that we did not build."""

    @property
    def label(self) -> str:
        return self.tool if self.kind == "note" else f"{self.tool}: {self.kind}"

    def lines(self) -> Iterator[str]:
        """Yields its text, as the terminal shows it."""
        place = f"{place_of(self)}: " if self.file else ""
        repeats = f" ({self.count:,} times)" if self.count > 1 else ""
        yield f"{place}{self.severity}: {self.message}{repeats} [{self.label}]"
        for frame in self.stack if len(self.stack) > 1 else ():
            yield f"    in {_spelled(frame)}"
        if self.kernel and not self.line and len(self.stack) <= 1:
            yield f"    in {self.kernel}"
        yield from (f"        called from {_spelled(frame)}" for frame in self.callers)
        for other in (each for each in self.related if each.file):
            yield f"    {other.label} at {place_of(other)}"
            yield from (f"        called from {_spelled(frame)}" for frame in other.callers)

    def __str__(self) -> str:
        return "\n".join(map(printable, self.lines()))

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))


@dataclass(frozen=True)
class Measurement:
    """A row of figures, such as counts, for one kind of access on one source line."""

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
    """Why the other launches were not checked."""
    is_library: bool = False
    """Whether it is in one of NVIDIA's libraries, which no tool is expected to see."""


@dataclass(frozen=True)
class Process:
    """One process of a run, as its results file describes it."""

    pid: int = 0
    host: str = ""
    rank: int | None = None
    command: str = ""
    exit_code: int | None = None
    """Its exit status; None if it left no record of its end."""
    source: str = ""
    """The first source that its program was built from."""
    built: int = 0
    """The time when its executable was written, in seconds since 1970."""

    @property
    def name(self) -> str:
        return f"process {self.pid}" + ("" if self.rank is None else f" (rank {self.rank})")


@dataclass(frozen=True)
class Picture:
    """A grid that is shaded by value: `values[row][column]`, where None leaves a cell empty."""

    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    values: Sequence[Sequence[int | float | None]]
    _: KW_ONLY
    row_title: str = ""
    column_title: str = ""
    unit: str = ""
    caption: str = ""
    site: SiteInfo | None = None
    """The line that it belongs to; None for the whole run."""

    def __post_init__(self) -> None:
        height, width = len(self.rows), len(self.columns)
        if not 0 < height * width <= MAX_PICTURE_CELLS:
            raise InstrumentError(f"a picture needs 1 to {MAX_PICTURE_CELLS:,} cells")
        if len(self.values) != height or any(len(row) != width for row in self.values):
            raise InstrumentError(
                f"the picture {self.title!r} needs {height} rows of {width} values"
            )
        values = [[None if each is None else figure(each) for each in row] for row in self.values]
        _set(self, rows=[*map(str, self.rows)], columns=[*map(str, self.columns)], values=values)

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "site": self.site and _place(self.site)}


@dataclass(frozen=True)
class Table:
    """A table whose rows are in order of importance. A cell that is a site stands for its line."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | int | float | SiteInfo | None]]
    _: KW_ONLY
    caption: str = ""

    def __post_init__(self) -> None:
        if not self.columns or any(len(row) != len(self.columns) for row in self.rows):
            raise InstrumentError(
                f"each row of the table {self.title!r} needs a cell for each column"
            )
        if len(self.rows) > MAX_TABLE_ROWS:
            raise InstrumentError(f"a table may have at most {MAX_TABLE_ROWS:,} rows")
        rows = [[*map(_cell, row)] for row in self.rows]
        _set(self, columns=[*map(str, self.columns)], rows=rows)

    def as_json(self) -> dict[str, Any]:
        rows = [
            [_place(each) if isinstance(each, SiteInfo) else each for each in row]
            for row in self.rows
        ]
        return {**vars(self), "rows": rows}


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: SEVERITIES.index(each.severity))


def figure_names(rows: Iterable[Measurement]) -> list[str]:
    """Returns the name of each figure that any row has, in the order first met."""
    return list(dict.fromkeys(name for row in rows for name in row.figures))


def figure(value: object) -> int | float:
    """Returns a plain, finite number, so that NumPy's are taken and JSON stays valid."""
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    raise InstrumentError(f"{value!r} is not a finite number")


def _cell(cell: object) -> object:
    return cell if isinstance(cell, str | SiteInfo | None) else figure(cell)


def _place(site: SiteInfo) -> dict[str, Any]:
    return {"kernel": site.kernel, "file": site.file, "line": site.line}


def _set(frozen: object, **fields: object) -> None:
    vars(frozen).update(fields)
