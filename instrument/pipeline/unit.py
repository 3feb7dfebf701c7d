"""Defines the types in which `compile_device` gives its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from instrument.pipeline.job import Job
    from instrument.pipeline.table import Table


@dataclass(frozen=True)
class Foreign:
    """Foreign code is what the vendor's compiler built. It has no IR, and is linked last."""

    compiler: str = ""
    defined: Set[str] = frozenset()
    needed: Set[str] = frozenset()
    """These are the symbols that it takes from our code."""


@dataclass(frozen=True)
class DeviceCode:
    """This is the IR for one architecture: instrumented, linked and optimised."""

    arch: str
    text: str
    uninstrumented: Callable[[], str] | None = None
    """This makes the same code with nothing inserted. It is None if nothing was."""
    foreign: Sequence[Path] = ()
    """These objects and archives hold foreign code that is to be linked in."""


@dataclass(frozen=True)
class Unit:
    """A unit is device code that is loaded as one, with the site table that describes it."""

    job: Job
    table: Table
    code: Sequence[DeviceCode]

    def lower(self) -> bytes:
        return self.job.platform.lower(self.code, self.job)
