"""Each folder here holds one platform's SDK, front end, lowering and packaging."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from instrument.pipeline.platform import Platform

_CLASSES = {
    "gpu": "cuda.platform:GpuPlatform",
    "cpu": "cpu.platform:CpuPlatform",
    "opencl": "opencl.platform:OpenClPlatform",
    "amd": "amd.platform:AmdPlatform",
    "sycl": "sycl.platform:SyclPlatform",
}


@functools.cache
def find(name: str) -> Platform:
    """Returns the platform of this name. Only now is its code loaded."""
    platform: Platform = pkgutil.resolve_name(f"{__name__}.{_CLASSES[name]}")()
    return platform


def implied_by(sources: Sequence[Path], archs: Sequence[str]) -> str | None:
    """Names the platform that a build's inputs call for; for CUDA, `--device` chooses."""
    suffixes = {source.suffix for source in sources}
    if ".hip" in suffixes or any(arch.startswith("gfx") for arch in archs):
        return "amd"
    return "opencl" if ".cl" in suffixes else None
