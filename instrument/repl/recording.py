"""Makes reports from a session's results files."""

from __future__ import annotations

import json
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from instrument.plugin.tool import Pass
from instrument.reports.report import Report
from instrument.results import folder, merging
from instrument.results.model import Finding
from instrument.run.reporting import make_report

_EXCERPTS = shutil.ignore_patterns("*.step")


class Recorder:
    """The results of a session. It reports on the latest step, or on all of them."""

    def __init__(self, results: Path, device: str) -> None:
        self.results, self._device = results, device
        self._reasons: list[str] = []  # those that the interpreter found, and not the runtime
        self._offsets: dict[Path, int] = {}
        self._preambles: dict[Path, bytes] = {}  # a file's header and site tables

    def step_report(
        self, plugins: Collection[Pass], reasons: Sequence[str]
    ) -> tuple[Report, list[Finding]]:
        """Returns the report since the last call, and the findings that the process printed."""
        self._reasons += reasons
        excerpts = [*filter(None, map(self._excerpt, folder.journals_in(self.results)))]
        recording = merging.merge(excerpts)
        # A tool's own files cannot be cut into steps.
        names = [each.name for each in plugins if not each.keeps_files]
        for journal in recording.journals:
            journal.tools = {name: each for name, each in journal.tools.items() if name in names}
        return self._report(recording, plugins, reasons), recording.findings

    def whole_report(self, plugins: Collection[Pass]) -> Report:
        recording = merging.merge(folder.journals_in(self.results))
        return self._report(recording, plugins, self._reasons)

    def copy_to(self, destination: Path) -> None:
        """Copies the results to a folder, in place of an earlier session's."""
        earlier = folder.journals_in(destination)
        shutil.copytree(self.results, destination, ignore=_EXCERPTS, dirs_exist_ok=True)
        folder.replace_earlier(earlier, [])
        for journal in folder.journals_in(self.results)[:1]:
            with (destination / journal.name).open("a") as file:
                file.writelines(json.dumps({"incomplete": each}) + "\n" for each in self._reasons)

    def _report(
        self, recording: merging.Recording, plugins: Collection[Pass], reasons: Sequence[str]
    ) -> Report:
        recording.reasons = [*reasons, *filter(_is_news, recording.reasons)]
        for journal in recording.journals:
            journal.is_idle = False  # an input need not use the device
        return replace(make_report(recording, plugins), device=self._device, exit_code=0)

    def _excerpt(self, journal: Path) -> Path | None:
        """Writes a results file with the lines that are new; returns None if they say nothing."""
        with journal.open("rb") as file:
            file.seek(self._offsets.get(journal, 0))
            lines = [line for line in file if line.endswith(b"\n")]
        self._offsets[journal] = self._offsets.get(journal, 0) + sum(map(len, lines))
        earlier, has_news = self._preambles.get(journal, b""), False
        for line in lines:
            if line.startswith(b'{"module":'):
                entry = json.loads(line.decode(errors="replace"))
                has_news |= bool(entry["module"]["incomplete"])
                entry["module"]["incomplete"] = []
                line = json.dumps(entry).encode() + b"\n"
            elif journal in self._preambles:
                has_news = True
                continue
            self._preambles[journal] = self._preambles.get(journal, b"") + line
        if not has_news:
            return None
        excerpt = journal.with_suffix(".step")
        excerpt.write_bytes(b"".join([earlier, *lines, b'{"end":0}\n']))
        return excerpt


def _is_news(reason: str) -> bool:
    return not reason.endswith(" is still running")
