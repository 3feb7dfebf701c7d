"""Prepares `instrument run` for what it does not build: an executable, or a Python script."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from instrument.jit.script import environment
from instrument.platforms.cuda.gpu import find_gpu
from instrument.plugin import loading
from instrument.results.site_table import EmbeddedTable, tables_in
from instrument.support.damage import reading
from instrument.support.errors import InstrumentError
from instrument.support.files import read_bytes
from instrument.toolchain.flags import SOURCE_SUFFIXES


def script_environment(script: Path, arguments: Namespace) -> dict[str, str]:
    """Returns the variables that make Python run the script with its kernels instrumented."""
    if not script.is_file():
        raise InstrumentError(f"there is no file {script}")
    if _has_build_options(arguments):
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


def check(path: Path, arguments: Namespace) -> bool:
    """Refuses options that it does not match. Returns whether one of its tools keeps files."""
    if not path.exists():
        raise InstrumentError(f"there is no file {path}")
    if not path.is_file() or not os.access(path, os.X_OK):
        raise InstrumentError(
            f"{path} is neither an executable nor a source file",
            f"sources end in {', '.join(SOURCE_SUFFIXES)}",
        )
    if _has_build_options(arguments):
        raise InstrumentError(
            f"{path} is already built, so build options have no effect",
            "give them to `instrument build`; put the program's own arguments after --",
        )
    tables = _site_tables(path)
    if tables is None:
        return False
    built_for = [device for device in ("gpu", "cpu") if any(t.device == device for t in tables)]
    if built_for and arguments.device not in ("auto", *built_for):
        raise InstrumentError(
            f"{path} was built for the {built_for[0].upper()}",
            f"build it again with --device {arguments.device}",
        )
    if built_for == ["gpu"]:
        find_gpu()
    for plugin in loading.load_all(arguments.tool):
        if not any(plugin.name in table.tools for table in tables):
            raise InstrumentError(
                f"{path} was not built with the tool {plugin.name}",
                "tools are inserted from source: give --tool to `instrument build`",
            )
    return any(tool["keeps_files"] for table in tables for tool in table.tools.values())


def _has_build_options(arguments: Namespace) -> bool:
    return bool(arguments.hooks or arguments.arch or arguments.keep or len(arguments.rest) > 1)


def _site_tables(path: Path) -> list[EmbeddedTable] | None:
    """Returns None if the file cannot say: it is a script, or has no section headers."""
    from instrument.binary import elf  # no other command should wait for its library

    content = read_bytes(path)
    if not content.startswith(elf.MAGIC):
        return None
    with reading(path):
        program = elf.Elf(content)
        return list(tables_in(program)) if program.sections else None
