"""Defines the types in which a platform is asked for a whole build, and in which it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instrument.plugin.hooks import Hook
from instrument.plugin.tool import Pass, members
from instrument.support.errors import InstrumentError
from instrument.toolchain.flags import SOURCE_SUFFIXES, Flags


@dataclass(frozen=True)
class Request:
    """A request holds the options of `instrument build`."""

    sources: Sequence[Path]
    flags: Flags = field(default_factory=Flags)
    """Objects and libraries are among the linker's flags, in their order."""
    plugins: Sequence[Pass] = ()
    hooks: Path | None = None
    device: str = "gpu"
    archs: Sequence[str] = ()
    keep: Path | None = None
    results: Path | None = None
    """The executable puts its results here, unless INSTRUMENT_RESULTS says otherwise."""
    is_shared: bool = False
    precompiles_headers: bool = False
    device_name: str = ""
    """Part of a name chooses among the devices of a platform that compiles for just one."""


@dataclass(frozen=True)
class Built:
    """This describes a finished build."""

    tables: list[dict[str, Any]]
    messages: str
    dependencies: Sequence[Path] = ()
    """These files were read, or would have been if they existed."""
    target: str = ""
    """The output runs on this, which is put in words."""


def check_sources(sources: Sequence[Path], language: str = "") -> None:
    if not sources:
        raise InstrumentError("no source file is given")
    for source in sources:
        if not source.is_file():
            raise InstrumentError(
                f"{source} is not a file" if source.exists() else f"there is no file {source}"
            )
        if (language or source.suffix) not in SOURCE_SUFFIXES:
            raise InstrumentError(
                f"{source} is not a source file that we know",
                f"name it {', '.join(SOURCE_SUFFIXES)}; for bitcode, use `instrument opt`",
            )


def unused_tools(plugins: Sequence[Pass], tables: list[dict[str, Any]]) -> str:
    """Returns a warning for each tool that has hooks, and found no site for them."""
    used = {name for table in tables for name in table["hooked"]}
    return "".join(
        f"instrument: {plugin.name} found no sites to instrument\n"
        for plugin in plugins
        if members(plugin, Hook) and plugin.name not in used
    )
