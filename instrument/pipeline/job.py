"""A job holds what every stage of one compilation needs to know."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from instrument.support import cache
from instrument.support.files import write_atomically
from instrument.toolchain import RUNTIME
from instrument.toolchain.flags import Flags

if TYPE_CHECKING:
    from instrument.pipeline.platform import Platform

_SYSTEM_FOLDERS = ("/usr/include/", "/usr/lib/gcc/")
_SYSTEM_PARTS = ("/lib/clang/", "/include/c++/")


@dataclass(frozen=True)
class Translation:
    """A translation is what a front end makes of a source."""

    text: str
    """This is unoptimised IR, with at least line tables."""
    dependencies: Collection[Path]
    messages: str


@dataclass(frozen=True)
class Job:
    """A job is one source on its way to one platform. It gathers warnings and dependencies."""

    source: Path
    platform: Platform
    flags: Flags
    archs: tuple[str, ...]
    keep_directory: Path | None = None
    stem: str = ""
    """The names of the files that are kept start with this."""
    messages: list[str] = field(default_factory=list)
    """Each warning for the user has its final newline."""
    dependencies: list[Path] = field(default_factory=list)
    """These files were read, or would have been if they existed."""
    precompiles_headers: bool = False
    """This pays for small sources that are compiled while someone waits."""
    precompiled_text: str = ""
    """These `#include` lines are precompiled too, and so come before the source."""
    has_tool_kernels: bool | None = None
    """This says whether tools add their own kernels. By default they do where there is code."""

    @property
    def language(self) -> str:
        """The language is given as a suffix, such as `.c`."""
        return self.flags.language or self.source.suffix

    @property
    def identity(self) -> str:
        """This tells apart the static kernels of two sources, or of one source compiled twice."""
        stem = "".join(c if c.isascii() and c.isalnum() else "_" for c in self.source.name)
        return f"{stem}_{cache.digest(self.source.absolute(), self.flags.compiler)[:12]}"

    @property
    def warnings(self) -> str:
        return "".join(dict.fromkeys(self.messages))

    def take(self, translation: Translation) -> str:
        """Returns its text, and notes its warnings and dependencies."""
        self.messages.append(translation.messages)
        self.dependencies.extend(translation.dependencies)
        return translation.text

    def keep(self, stage: str, content: bytes | str) -> None:
        """Saves a stage's output, if `--keep` asks for that."""
        if self.keep_directory:
            name = f"{self.stem or self.source.stem}.{stage}"
            write_atomically(self.keep_directory / name, content)

    def warn(self, message: str) -> None:
        self.messages.append(f"instrument: {message}\n")

    def is_users(self, file: str) -> bool:
        """Says whether a file is the user's own, and no header of the SDK, clang or the system."""
        parts = (*_SYSTEM_PARTS, *self.platform.header_parts)
        if file.startswith(self._system_folders) or any(part in file for part in parts):
            return False
        mark = self.platform.header_mark
        return not (mark and _is_below(os.path.dirname(file), mark))

    def display(self, file: str) -> str:
        """Writes an absolute path as the user would: relative, if they named the source so."""
        if self.source.is_absolute() or not self.is_users(file):
            return file
        return os.path.relpath(file)

    @cached_property
    def _system_folders(self) -> tuple[str, ...]:
        folders = [*self.platform.header_folders(), RUNTIME, *self.flags.directories("-isystem")]
        spellings = [os.path.normpath(f) for f in folders] + [str(f.resolve()) for f in folders]
        return (*_SYSTEM_FOLDERS, *(f"{folder}/" for folder in spellings))


@lru_cache(4096)
def _is_below(folder: str, mark: str) -> bool:
    """Returns whether it is, or is in, a folder of headers that has this one."""
    root, include, _ = f"{folder}/".rpartition("/include/")
    while include and not os.path.exists(f"{root}/include/{mark}"):
        root, include, _ = f"{root}/".rpartition("/include/")
    return bool(include)
