"""Carries out the lines that start with a colon, in the terminal and in IPython."""

from __future__ import annotations

import re

from instrument.repl.interpreter import Interpreter
from instrument.reports import text
from instrument.support import console
from instrument.support.console import printable
from instrument.support.errors import InstrumentError

HELP = """\
Type CUDA C++: definitions, statements, or an expression with no semicolon to see its value.
  :tool NAME[:key=value,...]   switch a tool on; FILE.py is a tool of your own
  :tool off [NAME]             switch one off, or all
  :tool                        list those that are on
  :report                      show the results of the whole session
  :reset                       forget all definitions, memory and results
  :help                        show this
  :quit                        leave, as Ctrl-D does
"""
_COMMAND = re.compile(r"\s*:([A-Za-z]+)(?:\s+(.*?))?\s*", re.DOTALL)


class Quit(Exception):
    """The user has asked to leave."""


def is_command(line: str) -> bool:
    return bool(_COMMAND.fullmatch(line))


def obey(interpreter: Interpreter, line: str) -> int:
    """Carries out a command, and returns the exit status of any code that it ran."""
    found = _COMMAND.fullmatch(line)
    name, argument = (found[1], found[2] or "") if found else (line.strip(), "")
    if name in ("tool", "tools"):
        _switch(interpreter, argument)
        return 0
    if name not in ("report", "reset", "help", "quit"):
        raise InstrumentError(f"there is no command :{printable(name)}", "see :help")
    if argument:
        raise InstrumentError(f":{name} takes no argument")
    if name == "report":
        console.relay(text.render(interpreter.report()))
    elif name == "reset":
        return interpreter.reset().report.exit_status
    elif name == "help":
        console.relay(HELP)
    else:
        raise Quit
    return 0


def _switch(interpreter: Interpreter, argument: str) -> None:
    first, *rest = argument.split() or [""]
    if first in ("off", "none"):
        for name in rest or interpreter.tools:
            interpreter.switch_off(name)
    elif argument:
        interpreter.switch_on(argument)
    console.say(f"tools: {', '.join(interpreter.tools) or 'none'}")
