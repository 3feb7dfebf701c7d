"""Starts the commands that compile kernels at run time: the REPL, and `run` of a Python script."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from instrument.jit.script import environment
from instrument.platforms.cuda.gpu import find_gpu
from instrument.support.errors import InstrumentError


def repl(arguments: Namespace) -> int:
    from instrument.repl import terminal  # no other command should wait for its libraries

    return terminal.converse(arguments.tool, arguments.device)


def script_environment(script: Path, arguments: Namespace) -> dict[str, str]:
    """Returns the variables that make Python run the script with its kernels instrumented."""
    if not script.is_file():
        raise InstrumentError(f"there is no file {script}")
    if arguments.hooks or arguments.arch or arguments.keep or len(arguments.rest) > 1:
        raise InstrumentError(
            f"{script} compiles its own kernels, so build options have no effect",
            "put the script's own arguments after --",
        )
    if arguments.device == "gpu":
        find_gpu()
    arguments.tool = arguments.tool or ["count"]
    # The script may change its directory before it loads a tool from a file.
    tools = [os.path.join(os.getcwd(), t) if ".py" in t else t for t in arguments.tool]
    return environment(tools, arguments.device)
