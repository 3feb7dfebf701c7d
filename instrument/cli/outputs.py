"""Handles the options that `run` and `report` share: what is done with a report."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path

from instrument.plugin import loading
from instrument.reports import comparison, sarif, text
from instrument.reports.model import ALLOW_INCOMPLETE
from instrument.reports.report import Report
from instrument.reports.sources import Sources
from instrument.results import folder, merging
from instrument.results.model import Finding
from instrument.run.reporting import make_report
from instrument.support import console
from instrument.support.errors import InstrumentError
from instrument.support.files import check_output, write_atomically


class Outputs:
    """The destinations of a report. They are checked first, so that a bad one wastes no run."""

    def __init__(self, arguments: Namespace, inputs: list[Path]) -> None:
        given = {form: getattr(arguments, form) for form in ("json", "html", "sarif")}
        self._files: dict[str, Path] = {form: path for form, path in given.items() if path}
        self._source_root: Path | None = arguments.source_root
        self._limits = comparison.parse_limits(arguments.fail_on)
        if self._limits and not arguments.baseline:
            raise InstrumentError("--fail-on has nothing to compare with", "add --baseline")
        if self._source_root and not self._source_root.is_dir():
            raise InstrumentError(f"there is no folder {self._source_root}")
        if len({path.resolve() for path in self._files.values()}) < len(self._files):
            raise InstrumentError("two reports would be written to the same file")
        for path in self._files.values():
            check_output(path, [*inputs, *filter(None, [arguments.baseline])])
        if arguments.allow_incomplete:
            os.environ[ALLOW_INCOMPLETE] = "1"
        self._baseline = _read_baseline(arguments) if arguments.baseline else None

    def deliver(self, report: Report, already_printed: Collection[Finding] = ()) -> int:
        """Prints the report, writes the files that were asked for, and returns the exit status."""
        if self._baseline:
            report = comparison.compare(report, self._baseline, self._limits)
        console.relay(text.render(report, already_printed))
        sources = Sources(report, self._source_root)
        for form, path in self._files.items():
            write_atomically(path, _render(form, report, sources).encode(errors="replace"))
        return report.exit_status


def _read_baseline(arguments: Namespace) -> Report:
    path: Path = arguments.baseline
    if path.is_dir() or path.name.endswith(folder.SUFFIX):
        return make_report(merging.read(path), loading.load_all(arguments.tool))
    return comparison.read_json_report(path)


def _render(form: str, report: Report, sources: Sources) -> str:
    if form == "html":
        from instrument.reports import page  # its libraries are slow to import

        return page.render(report, sources)
    data = sarif.render(report, sources) if form == "sarif" else report.as_json()
    return json.dumps(data, indent=1) + "\n"
