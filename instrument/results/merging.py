"""Makes one recording from the files of any number of processes."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from instrument.results import folder
from instrument.results.journal import Journal, Reader
from instrument.results.model import Finding

_MAX_RANKS_NAMED = 8


@dataclass
class Recording:
    """The journals of all the processes of a run, from which its report is made."""

    journals: list[Journal]
    directory: str
    """The folder that relative source paths start from."""
    reasons: list[str]
    modelled: list[str] = field(default_factory=list)

    @property
    def device(self) -> str:
        return "+".join(sorted({each.device for each in self.journals} - {""}))

    @property
    def exit_code(self) -> int:
        return next(filter(None, (each.process.exit_code for each in self.journals)), 0)

    @property
    def tools(self) -> dict[str, dict[str, Any]]:
        return {name: tool for each in self.journals for name, tool in each.tools.items()}

    @property
    def findings(self) -> list[Finding]:
        """The findings of all processes. One fault is one, though its addresses differ in each."""
        if len(self.journals) == 1:
            return list(self.journals[0].findings.values())
        groups: defaultdict[tuple[Finding, str], list[tuple[int, Finding]]] = defaultdict(list)
        for index, journal in enumerate(self.journals):
            for number, finding in journal.findings.items():
                key = replace(finding, message="", count=0), journal.access_kinds[number]
                groups[key].append((index, finding))
        return [
            replace(
                group[0][1],
                count=sum(finding.count for _, finding in group),
                processes=tuple(dict.fromkeys(index for index, _ in group)),
            )
            for group in groups.values()
        ]


def read(*paths: Path) -> Recording:
    """Returns the recording at these paths. Each is a results folder, or one process's file."""
    files = folder.find_journals(paths)
    return merge(files, expect_all_ranks=any(path.is_dir() for path in paths))


def merge(files: Sequence[Path], *, expect_all_ranks: bool = True) -> Recording:
    journals = list(map(Reader().read, files))
    directories = set().union(*(each.directories for each in journals))
    root = os.path.commonpath(directories) if directories else ""
    if len(directories) > 1:  # `main.cu` may be a different file in each
        journals = list(map(Reader(root).read, files))
    journals.sort(key=lambda each: (each.process.rank or 0, each.process.host, each.process.pid))
    reasons = [reason for each in journals for reason in each.reasons]
    if expect_all_ranks:
        reasons += _missing_ranks(journals)
    return Recording(journals, root, reasons)


def read_live(file: Path, part: range | None = None) -> Recording:
    """Returns the recording of a process that goes on, and has just written all it has."""
    journal = Reader(is_live=True).read(file, part)
    return Recording([journal], min(journal.directories, default=""), journal.reasons)


def _missing_ranks(journals: Sequence[Journal]) -> Iterator[str]:
    present: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    for each in journals:
        if each.process.rank in range(each.ranks):
            present[each.job, each.ranks].add(each.process.rank or 0)
    for (_, size), ranks in present.items():
        if count := size - len(ranks):
            candidates = range(min(size, len(ranks) + _MAX_RANKS_NAMED))
            named = [str(rank) for rank in candidates if rank not in ranks]
            listed = ", ".join([*named, "..."] if count > len(named) else named)
            yield f"{count} of {size} ranks left no results here: {listed}"
