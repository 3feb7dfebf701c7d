"""Pictures and tables, which a tool's `report` can yield beside findings and measurements."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from instrument.results.model import SiteInfo
from instrument.support.errors import InstrumentError

MAX_PICTURE_CELLS = 1 << 16
MAX_TABLE_ROWS = 100_000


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
    """Rows in order of importance. A cell that is a site stands for its source line."""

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


def figure(value: object) -> int | float:
    """A plain, finite number, so that NumPy's are taken and JSON stays valid."""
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
