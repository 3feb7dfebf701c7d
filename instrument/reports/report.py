"""Defines the report that users hold, which can show itself."""

from __future__ import annotations

from typing import Any

from instrument.reports import notebook, text
from instrument.reports.model import ReportData


class Report(ReportData):
    """What the tools found in a run. It prints as text, and a notebook shows it as HTML."""

    def __str__(self) -> str:
        return text.render(self)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self).rstrip())

    def _repr_html_(self) -> str:
        return notebook.render(self)
