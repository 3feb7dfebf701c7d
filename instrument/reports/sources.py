"""Finds the source files that a report names, which may have moved, changed or gone."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from instrument.reports.model import ReportData

MAX_SOURCE_BYTES = 4 << 20
# Results are data, and a page gets passed on: they must not be able to pull in just any file.
_SUFFIXES = (
    *(".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".c++", ".cl", ".hip", ".py"),
    *(".h", ".hh", ".hpp", ".hxx", ".inc", ".inl", ".ipp", ".tcc", ".tpp", ".def"),
)
_IS_NEWER = "This file is newer than the program, so its lines may have moved."


@dataclass(frozen=True)
class Source:
    """One source file's lines, and what keeps them from being shown or trusted."""

    path: Path | None
    lines: Sequence[str] = ()
    problem: str = ""


class Sources:
    """The source files of a report, by name. Each is read when it is first asked for."""

    def __init__(self, report: ReportData, root: Path | None = None) -> None:
        self._directory = report.directory
        self._root = root
        self._built = max((each.built for each in report.processes), default=0)
        self._known: dict[str, Source] = {}

    def __getitem__(self, file: str) -> Source:
        if file not in self._known:
            self._known[file] = self._read(file)
        return self._known[file]

    def _find(self, file: str) -> Path | None:
        parts = Path(file).parts
        tails = [Path(*parts[start:]) for start in range(Path(file).is_absolute(), len(parts))]
        moved = [self._root / tail for tail in tails] if self._root else []
        candidates = [*moved, Path(self._directory, file), Path(file)]
        return next((Path(os.path.abspath(c)) for c in candidates if os.path.isfile(c)), None)

    def _read(self, file: str) -> Source:
        path = self._find(file)
        if not path:
            return Source(None, (), "This file was not found. If it has moved, give --source-root.")
        if path.suffix.lower() not in _SUFFIXES:
            return Source(path, (), "This file is not shown: its name is not a source file's.")
        try:
            status = path.stat()
            if status.st_size > MAX_SOURCE_BYTES:
                return Source(path, (), "This file is not shown: it is larger than 4 MiB.")
            content = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            return Source(path, (), f"This file cannot be read: {error.strerror}.")
        lines = content.removesuffix("\n").split("\n")
        if 0 < self._built < int(status.st_mtime):
            return Source(path, lines, _IS_NEWER)
        return Source(path, lines)
