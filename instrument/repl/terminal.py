"""Carries out `instrument repl`: a prompt on a terminal, or a script on stdin."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import replace
from pathlib import Path

from instrument.repl import commands, history, script
from instrument.repl.interpreter import Interpreter
from instrument.repl.step import Step, Stopped
from instrument.reports import text
from instrument.support import console
from instrument.support.errors import InstrumentError

PROMPT, CONTINUATION = "cuda> ", " ...> "
MAX_SCRIPT_BYTES = 1 << 20
_KEPT_RESULTS = Path("repl.results")


def converse(tools: list[str], device: str) -> int:
    with Interpreter(tools, device) as interpreter:
        is_typed = bool(sys.stdin) and sys.stdin.isatty()
        if is_typed or device == "auto":
            where = "the GPU" if interpreter.device == "gpu" else "the CPU device"
            console.say(f"running on {where}" + ("; :help lists the commands" if is_typed else ""))
        status = _prompt(interpreter) if is_typed else _run_script(interpreter, _read_script())
    if interpreter._keep_files(_KEPT_RESULTS):
        console.say(f"to see the results, run: instrument report {_KEPT_RESULTS}")
    return status


def _prompt(interpreter: Interpreter) -> int:
    history.load()
    with contextlib.suppress(commands.Quit, EOFError):
        while True:
            _take_turn(interpreter)
    return 0


def _read_script() -> str:
    data = sys.stdin.buffer.read(MAX_SCRIPT_BYTES + 1) if sys.stdin else b""
    if len(data) > MAX_SCRIPT_BYTES:
        raise InstrumentError(
            "the script is larger than the limit of 1 MiB", "move code to a file, and #include that"
        )
    if b"\0" in data:
        raise InstrumentError("the script holds zero bytes, so it is not text", "save it as UTF-8")
    return data.decode(errors="surrogateescape")


def _run_script(interpreter: Interpreter, source: str) -> int:
    """Runs a script, on past failures as a person would. The first decides the status."""
    failures: list[int] = []
    verdicts: list[int] = []  # a reset forgets the results, but not that there was an error
    has_skipped = False
    for line, entry in script.inputs(source, interpreter._is_unfinished):
        try:
            if commands.is_command(entry):
                verdicts.append(commands.obey(interpreter, entry))
            else:
                verdicts.append(_show(interpreter._run(entry, line)).report.exit_status)
        except commands.Quit:
            break
        except Stopped as stopped:
            failures.append(stopped.status)
            verdicts.append(stopped.step.report.exit_status)
            if stopped.is_exit:
                break
            console.say(f"error: {stopped}")
        except InstrumentError as error:
            failures.append(console.USAGE_STATUS)
            has_skipped = True
            console.say(f"error: {error}")
    verdicts.append(interpreter.close().report.exit_status)
    report = interpreter.report()
    if has_skipped:
        report = replace(report, reasons=[*report.reasons, "an input was refused"])
    if report.tools or report.findings or report.reasons:
        console.say(f"in all: {text.summary(report)}")
    return next(filter(None, [*failures, *sorted([*verdicts, report.exit_status])]), 0)


def _take_turn(interpreter: Interpreter) -> None:
    try:
        entry = _read_entry(interpreter)
        if commands.is_command(entry):
            commands.obey(interpreter, entry)
        elif entry.strip():
            _show(interpreter.run(entry))
    except InstrumentError as error:
        console.say(f"error: {error}")
    except KeyboardInterrupt as interruption:
        console.relay("\n")
        if interruption.args:
            console.say(str(interruption))


def _read_entry(interpreter: Interpreter) -> str:
    try:
        lines = [input(PROMPT)]
        while not commands.is_command(lines[0]) and interpreter._is_unfinished("\n".join(lines)):
            lines.append(input(CONTINUATION))
    except EOFError:
        console.relay("\n")
        raise
    history.remember("\n".join(lines))
    return "\n".join(lines)


def _show(step: Step) -> Step:
    if step.value is not None:
        print(step.value, flush=True)
    return step
