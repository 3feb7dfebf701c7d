"""Writes our messages. They go to stderr, because stdout is the program's."""

import os
import signal
import sys
from collections.abc import Callable

from instrument.support.errors import InstrumentError

USAGE_STATUS = 2


def say(message: str) -> None:
    print(f"instrument: {message}", file=sys.stderr, flush=True)


def relay(output: str) -> None:
    """Passes on what a compiler printed."""
    print(output, end="", file=sys.stderr, flush=True)


def printable(line: str) -> str:
    """Escapes control characters, so that no file name or message can drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)


def report_errors(command: Callable[[], int]) -> int:
    """Returns a command's exit status, with a message in place of a traceback."""
    try:
        return command()
    except InstrumentError as error:
        if os.environ.get("INSTRUMENT_TRACEBACK"):
            raise
        say(f"error: {error}")
        return USAGE_STATUS
    except KeyboardInterrupt:
        say("interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        say(f"error: {error}")
        return USAGE_STATUS
