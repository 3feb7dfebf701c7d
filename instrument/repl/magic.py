"""Defines `%%cuda` and `%cuda`, which `%load_ext instrument` gives to IPython."""

from __future__ import annotations

import argparse
import shlex
from typing import Any, NoReturn

from instrument.repl import commands
from instrument.repl.interpreter import Interpreter
from instrument.support.errors import InstrumentError


class CellFailed(Exception):
    """An error that stops a notebook as any other does, but with no traceback of our own code."""

    def _render_traceback_(self) -> list[str]:
        return [f"instrument: error: {self}"]


class _Options(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InstrumentError(f"%%cuda: {message}", "it takes --tool NAME and --device DEVICE")


class _Magic:
    def __init__(self) -> None:
        self._interpreter: Interpreter | None = None

    def __call__(self, line: str, cell: str | None = None) -> Interpreter | None:
        """Run CUDA in one session for the whole notebook. `%cuda :help` lists the commands.

        `%%cuda [--tool NAME]... [--device DEVICE]` runs a cell, `%cuda CODE` one line, and
        `%cuda` alone gives the session's `instrument.Interpreter`.
        """
        try:
            interpreter = self._configure("" if cell is None else line)
            if cell is None and not line.strip():
                return interpreter
            self._run(interpreter, line if cell is None else cell)
        except (InstrumentError, KeyboardInterrupt) as error:
            raise CellFailed(str(error) or "interrupted") from None
        except commands.Quit:
            interpreter.reset()
        return None

    def _configure(self, line: str) -> Interpreter:
        parser = _Options(add_help=False, allow_abbrev=False)
        parser.add_argument("--tool", action="append", default=[])
        parser.add_argument("--device", default="auto")
        try:
            options = parser.parse_args(shlex.split(line))
        except ValueError as error:
            parser.error(str(error).lower())
        interpreter = self._interpreter = self._interpreter or Interpreter(device=options.device)
        if options.device not in ("auto", interpreter.device):
            raise InstrumentError(
                f"this session runs on the {interpreter.device.upper()}, not on {options.device}",
                "start another with %reload_ext instrument",
            )
        for tool in options.tool:
            interpreter.switch_on(tool)
        return interpreter

    @staticmethod
    def _run(interpreter: Interpreter, source: str) -> None:
        lines = source.split("\n")
        for index, line in enumerate(lines):
            if commands.is_command(line):
                commands.obey(interpreter, line)
                lines[index] = ""  # the code keeps its line numbers
            elif line.strip():
                if (value := interpreter.run("\n".join(lines)).value) is not None:
                    print(value)
                return


def load_ipython_extension(shell: Any) -> None:
    magic = _Magic()

    def cuda(line: str, cell: str | None = None) -> Interpreter | None:
        return magic(line, cell)

    cuda.__doc__ = _Magic.__call__.__doc__
    # IPython would otherwise take the braces of a line of C++ for Python.
    vars(cuda)["_ipython_magic_no_var_expand"] = True
    shell.register_magic_function(cuda, "line_cell")
