"""What every stage of one compilation needs to know."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from instrument.support import cache
from instrument.support.files import write_atomically
from instrument.toolchain import RUNTIME, Toolchain
from instrument.toolchain.flags import Flags

_SYSTEM_FOLDERS = ("/usr/include/", "/usr/lib/gcc/")
_SYSTEM_PARTS = ("/lib/clang/", "/include/c++/", "/include/cccl/", "/include/crt/")


@dataclass(frozen=True)
class Job:
    source: Path
    toolchain: Toolchain
    flags: Flags
    archs: tuple[str, ...]
    keep_directory: Path | None = None
    stem: str = ""
    """Starts the names of the files that are kept."""
    messages: list[str] = field(default_factory=list)
    """Warnings for the user, each with its final newline."""
    precompiles_headers: bool = False
    """Worth it for small sources that are compiled while someone waits."""
    precompiled_text: str = ""
    """`#include` lines that are precompiled too, and so come before the source."""

    @property
    def language(self) -> str:
        """As a suffix, such as `.cu`."""
        return self.flags.language or self.source.suffix

    @property
    def is_cuda(self) -> bool:
        return self.language == ".cu"

    @property
    def identity(self) -> str:
        """Tells apart the static kernels of two sources, or of one source compiled twice."""
        stem = "".join(c if c.isascii() and c.isalnum() else "_" for c in self.source.name)
        return f"{stem}_{cache.digest(self.source.absolute(), self.flags.compiler)[:12]}"

    def as_relocatable(self) -> Job:
        """With the flags that make clang leave device code for a later link."""
        flags = (*self.flags.compiler, "-fgpu-rdc", "-D__CUDACC_RDC__", f"-cuid={self.identity}")
        return replace(self, flags=replace(self.flags, compiler=flags))

    def keep(self, stage: str, content: bytes | str) -> None:
        """Save a stage's output, if `--keep` asks for that."""
        if self.keep_directory:
            name = f"{self.stem or self.source.stem}.{stage}"
            write_atomically(self.keep_directory / name, content)

    def warn(self, message: str) -> None:
        self.messages.append(f"instrument: {message}\n")

    def is_users(self, file: str) -> bool:
        """Whether a file is the user's own, and not a header of CUDA, clang or the system."""
        return not file.startswith(self._system_folders) and not any(
            part in file for part in _SYSTEM_PARTS
        )

    def display(self, file: str) -> str:
        """An absolute path as the user would write it: relative, if they named the source so."""
        if self.source.is_absolute() or not self.is_users(file):
            return file
        return os.path.relpath(file)

    @cached_property
    def _system_folders(self) -> tuple[str, ...]:
        ours = [*self.toolchain.cuda.include_directories, RUNTIME]
        folders = ours + self.flags.directories("-isystem")
        spellings = [os.path.normpath(f) for f in folders] + [str(f.resolve()) for f in folders]
        return (*_SYSTEM_FOLDERS, *(f"{folder}/" for folder in spellings))
