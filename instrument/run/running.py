"""Runs an instrumented executable and collects its report."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from instrument.plugin.tool import Pass
from instrument.reports.report import Report
from instrument.results import folder, merging
from instrument.results.model import Finding
from instrument.run.reporting import make_report, require_tools
from instrument.support import process
from instrument.support.errors import InstrumentError

TIMEOUT_STATUS = 124
_INTERRUPTED_STATUS = 128 + signal.SIGINT
_SECONDS_FOR_STRAGGLERS = 10
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "TORCHELASTIC_RUN_ID")


@dataclass(frozen=True)
class Outcome:
    """A finished run of a program, with its report."""

    report: Report
    finished: process.Finished
    printed: Sequence[Finding]
    """The findings that the program has shown on our stderr."""


def run(
    executable: Path,
    arguments: Sequence[str] = (),
    *,
    plugins: Sequence[Pass] = (),
    results: Path | None = None,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = None,
    capture: bool = False,
    if_empty: str = "",
    gaps: Callable[[], list[str]] = list,
) -> Outcome:
    """Runs a program. Leaving no results is an error, or incomplete for the reason `if_empty`.

    `gaps` gives, once the program has ended, reasons for incompleteness that it could not store.
    """
    is_rank = any(map(os.getenv, _RANK_VARIABLES)) or os.getenv("SLURM_STEP_NUM_TASKS", "1") != "1"
    with tempfile.TemporaryDirectory() as scratch:
        place, name = (results or Path(scratch)).absolute(), uuid.uuid4().hex
        earlier = folder.journals_in(place)
        ours = {"INSTRUMENT_RESULTS": str(place), "INSTRUMENT_RUN": name}
        with contextlib.suppress(OSError):  # ours may be closed
            ours["INSTRUMENT_STDERR"] = f"{os.fstat(2).st_dev}:{os.fstat(2).st_ino}"
        finished = process.run_program(
            [executable.absolute(), *arguments],
            environment={**(environment or {}), **ours},
            timeout=timeout,
            capture=capture,
        )
        stragglers = _await_stragglers(name)
        own = folder.written_by(name, sorted({*folder.journals_in(place)} - {*earlier}))
        if not own:
            if finished.interrupted:
                raise KeyboardInterrupt
            if finished.timed_out:
                reason = f"{executable} ran past the timeout before any instrumented code started"
                return Outcome(Report("", TIMEOUT_STATUS, [reason], [], []), finished, [])
            if if_empty:
                status = finished.status if finished.status >= 0 else 128 - finished.status
                has_checker = any(each.is_checker for each in plugins)
                report = Report("", status, gaps() or [if_empty], [], [], has_checker=has_checker)
                return Outcome(report, finished, [])
            raise InstrumentError(
                f"{executable} left no results (exit status {finished.status})",
                "if it is not instrumented, name a tool with --tool",
            )
        folder.replace_earlier(earlier, own)
        # Under `mpirun instrument run`, each rank has a report of its own.
        recording = merging.merge(own, expect_all_ranks=not is_rank)
        require_tools(recording, plugins)
        recording.reasons += gaps()
        recording.reasons += (
            f"process {pid} is still running"
            for pid in stragglers.difference(each.process.pid for each in recording.journals)
        )
        report = make_report(recording, plugins)  # tools may read their own files there
    status, reasons = finished.status, list(report.reasons)
    if finished.timed_out:
        status, reasons = (
            TIMEOUT_STATUS,
            [f"the program ran past the timeout of {timeout:g} s", *reasons],
        )
    elif finished.interrupted:
        status, reasons = _INTERRUPTED_STATUS, ["the program was interrupted", *reasons]
    elif status < 0:
        status, reason = 128 - status, f"the program was killed by signal {-status}"
        reasons += [] if any(each.startswith(reason) for each in reasons) else [reason]
    report = dataclasses.replace(report, exit_code=status, reasons=reasons)
    return Outcome(report, finished, [f for each in recording.journals for f in each.shown])


def _await_stragglers(run: str) -> set[int]:
    """Waits for processes that outlive the program and may yet launch; returns those left."""
    deadline = time.monotonic() + _SECONDS_FOR_STRAGGLERS
    while (found := _stragglers(run)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def _stragglers(run: str) -> set[int]:
    """Returns the run's live processes, less daemons with no instrumented code, such as servers."""
    found = set()
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"INSTRUMENT_RUN={run}".encode() in (entry / "environ").read_bytes() and (
                os.getsid(int(entry.name)) == os.getsid(0)
                or folder.SUFFIX.encode() in (entry / "maps").read_bytes()
            ):
                found.add(int(entry.name))
    return found
