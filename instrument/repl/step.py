"""Defines what running one input gives."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from instrument.repl.server import Stream
from instrument.reports.report import Report
from instrument.results.model import Finding
from instrument.support.errors import InstrumentError

MAX_KEPT_CHARACTERS = 1 << 24


@dataclass(frozen=True)
class Step:
    """The output, value and report of one input."""

    stdout: str
    stderr: str
    """The error stream, with warnings and findings, as the terminal shows them."""
    value: str | None
    """The value of a last expression with no semicolon, as text."""
    report: Report = field(repr=False)
    """What the tools saw of this input alone."""

    @property
    def findings(self) -> Sequence[Finding]:
        return self.report.findings


class Stopped(InstrumentError):
    """An input compiled, but crashed, threw, exited, or launched a kernel that failed."""

    def __init__(
        self, cause: str, step: Step, status: int, *, is_exit: bool = False, is_lost: bool = False
    ) -> None:
        super().__init__(cause)
        self.step = step
        self.status = status
        """The status that a program would have exited with."""
        self.is_exit = is_exit
        self.is_lost = is_lost
        """Whether the session has started anew."""


class Output:
    """Collects what one input prints."""

    def __init__(self, echo: bool) -> None:
        self._echo = echo
        self._parts: dict[Stream, list[str]] = {"stdout": [], "stderr": []}
        self._sizes = dict.fromkeys(self._parts, 0)

    def write(self, stream: Stream, text: str) -> None:
        if kept := text[: max(MAX_KEPT_CHARACTERS - self._sizes[stream], 0)]:
            self._parts[stream].append(kept)
        self._sizes[stream] += len(text)
        if self._echo and text:
            print(text, end="", file=getattr(sys, stream), flush=True)

    def say(self, message: str) -> None:
        self.write("stderr", f"instrument: {message}\n")

    def text(self, stream: Stream) -> str:
        excess = self._sizes[stream] - MAX_KEPT_CHARACTERS
        kept = "".join(self._parts[stream])
        return f"{kept}\n[and {excess:,} more characters]\n" if excess > 0 else kept
