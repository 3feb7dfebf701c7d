"""Reads the tools, device and architectures from the environment."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from instrument.platforms.cuda import lowering as nvidia
from instrument.platforms.cuda.gpu import choose_device
from instrument.support import console
from instrument.support.errors import InstrumentError
from instrument.toolchain.options import split_words

_DEVICES = ("auto", "gpu", "cpu", "sycl")
_LINKS_CXX = {"gcc": "g++", "cc": "c++", "clang": "clang++"}


def with_standing_flags(words: Sequence[str]) -> list[str]:
    """Adds the flags that nvcc takes from the environment for every command."""
    before, after = (
        split_words(os.environ.get(name, ""), name)
        for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
    )
    return [*before, *words, *after]


def tool_specs(text: str) -> list[str]:
    """Splits a list of tools at spaces, and at commas that no option of a tool follows."""
    specs: list[str] = []
    for word in split_words(text, "INSTRUMENT_TOOLS", also_at=";"):
        for index, piece in enumerate(word.split(",")):
            if index and specs and "=" in piece.partition(":")[0]:
                specs[-1] += f",{piece}"
            elif piece:
                specs.append(piece)
    return specs


def _wanted_device() -> str:
    wanted = os.environ.get("INSTRUMENT_DEVICE", "").strip().lower() or "gpu"
    if wanted not in _DEVICES:
        mend = f"choose from {', '.join(_DEVICES)}"
        raise InstrumentError(f"INSTRUMENT_DEVICE is {wanted!r}", mend)
    return wanted


def is_all_sycl() -> bool:
    """Whether even a command with no -fsycl is for DPC++."""
    return _wanted_device() == "sycl"


def device() -> str:
    return choose_device(_wanted_device())


def archs(given: Sequence[str], device: str) -> list[str]:
    """Returns the architectures to build; none if the choice is left to the pipeline."""
    groups = {
        "native": [],
        "all": [f"sm_{number}" for number in nvidia.ARCHS],
        "all-major": [f"sm_{n}" for n in nvidia.ARCHS if n % 10 == 0 or n == nvidia.ARCHS[0]],
    }
    names = re.findall(r"[^\s,;]+", os.environ.get("INSTRUMENT_ARCH", "")) or given
    chosen = [each for name in names for each in groups.get(name, [name])]
    for arch in chosen:
        nvidia.check_arch(arch)
    chosen = sorted(dict.fromkeys(chosen), key=nvidia.arch_number)
    if device == "gpu":
        return chosen
    limit = nvidia.arch_number(nvidia.DEFAULT_ARCH)
    return [each for each in chosen if nvidia.arch_number(each) <= limit][-1:] or chosen[:1]


def use_host_compiler(ccbin: str) -> None:
    """Chooses the compiler that links, from `-ccbin`: a folder, or a compiler for C or C++."""
    path = Path(ccbin, "g++") if Path(ccbin).is_dir() else Path(ccbin)
    if path.name == "instrument-cc":
        return
    name = re.sub(r"\b(gcc|cc|clang)\b(?!\+)", lambda found: _LINKS_CXX[found[0]], path.name)
    found = shutil.which(path.with_name(name)) or shutil.which(path)
    if not found:
        raise InstrumentError(f"-ccbin is {ccbin}, which is not a compiler", "leave it out")
    os.environ["INSTRUMENT_CXX"] = found


def warn_if_no_tool_is_chosen() -> None:
    if not os.environ.get("INSTRUMENT_TOOLS", "").strip():
        console.say("warning: INSTRUMENT_TOOLS is not set, so nothing is inserted")
