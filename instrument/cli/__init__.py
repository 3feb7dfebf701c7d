"""This package is the `instrument` command."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

from instrument.cli.arguments import parse
from instrument.support import console, process


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        interrupts = [] if sys.argv[1:2] == ["repl"] else [signal.SIGINT]  # there it ends an input
        process.stop_on_signals(signal.SIGTERM, *interrupts)

    def command() -> int:
        arguments = parse(sys.argv[1:] if argv is None else list(argv))
        status: int = arguments.command(arguments)
        return status

    return console.report_errors(command)
