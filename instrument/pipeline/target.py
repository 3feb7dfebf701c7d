"""The seam between the pipeline and a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from instrument.pipeline.job import Job
from instrument.toolchain import Toolchain


@dataclass(frozen=True)
class DeviceCode:
    """NVPTX IR for one architecture: instrumented, linked and optimised."""

    arch: str
    text: str
    uninstrumented: Callable[[], str] | None = None
    """Makes the same code with nothing inserted; None if nothing was."""
    foreign: Sequence[Path] = ()
    """Objects and archives whose relocatable device code, built by nvcc, is to be linked in."""


@dataclass(frozen=True)
class Package:
    object: bytes
    foreign_modules: Sequence[str] = ()
    """nvcc's names for the modules that were linked in."""


class Target(ABC):
    device: ClassVar[str]
    """Its name for `--device`."""

    @abstractmethod
    def package(self, code: Sequence[DeviceCode], symbol: str, job: Job) -> Package:
        """A native object that defines the hidden `symbol`, which the host code registers."""

    @abstractmethod
    def cuda_runtime(self, toolchain: Toolchain) -> Path:
        """The static library that defines the CUDA runtime API."""
