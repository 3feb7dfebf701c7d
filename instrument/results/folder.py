"""Manages the files in a results folder: whose they are, and when they are replaced."""

from __future__ import annotations

import fcntl
import glob
import json
from collections.abc import Sequence
from pathlib import Path

from instrument.support.errors import InstrumentError

SUFFIX = ".instrument.jsonl"
_MAX_HEADER_BYTES = 1 << 16


def journals_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{SUFFIX}"))


def find_journals(paths: Sequence[Path]) -> list[Path]:
    """Returns the results files at these paths, which are folders or files. Each comes once."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InstrumentError(f"there are no results at {path}")
        files = journals_in(path) if path.is_dir() else [path]
        if not files:
            raise InstrumentError(
                f"there are no results in {path}",
                "run an instrumented program with --results first",
            )
        found.update((file.resolve(), file) for file in files)
    return list(found.values())


def side_file(journal: Path, extension: str) -> Path:
    """Returns the path of a file that a tool's host code writes beside its process's journal."""
    return journal.with_suffix(f".{extension}")


def is_being_written(journal: Path) -> bool:
    try:
        with journal.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def written_by(run: str, journals: Sequence[Path]) -> list[Path]:
    """Returns the files of this `instrument run`. A rank on another machine may name no run."""
    return [each for each in journals if _from_header(each, "run") in (run, "")]


def replace_earlier(earlier: Sequence[Path], own: Sequence[Path]) -> None:
    """Deletes earlier results, except those of the same `ctest` or `mpirun`, or still in use."""
    jobs = {_from_header(each, "job") for each in own} - {""}
    for journal in earlier:
        if _from_header(journal, "job") not in jobs and not is_being_written(journal):
            for file in journal.parent.glob(f"{glob.escape(journal.stem)}.*"):
                file.unlink(missing_ok=True)


def _from_header(journal: Path, member: str) -> str:
    try:
        with journal.open("rb") as file:
            header = json.loads(file.readline(_MAX_HEADER_BYTES).decode(errors="replace"))
        return str(header[member])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return ""
