"""What initcheck knows of CUB and Thrust, which read past their valid items by design."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePath

from instrument import Site, ir

_TILED_ALGORITHMS = ("cub/agent", "cub/block", "cub/warp", "thrust/system/cuda")
_CCCL = (
    *(*_TILED_ALGORITHMS, "cub/thread", "cub/detail", "cub/device", "cub/iterator"),
    *("thrust/detail", "thrust/iterator", "thrust/system", "cuda/std", "include/cccl"),
)
_WORD_LOADS = ("ThreadLoad<", "InternalLoadDirectBlockedVectorized<")
# Of a template's arguments, all that does not name a class of the caller's.
_NO_CLASS = re.compile(
    r"\([\w:]+\)|[\w:]*CubVector|\b(?:const|volatile|unsigned|signed|bool|__int128|_*(?:nv_)?half2?"
    r"|__nv_bfloat162?|u?(?:char|short|int|long|longlong|float|double)(?:[1-4](?:_\d+a)?)?|\d+\w*)\b"
)


@functools.cache
def _is_in(file: str, folders: tuple[str, ...]) -> bool:
    return any(f"/{folder}/" in file for folder in folders)


def is_libdevice(stack: Sequence[ir.Frame]) -> bool:
    """Returns whether the code is libdevice's, which takes the lines of clang's headers."""
    return bool(stack) and "/__clang_cuda_" in stack[0].file


def is_library_code(stack: Sequence[ir.Frame]) -> bool:
    return bool(stack) and (_is_in(stack[0].file, _CCCL) or is_libdevice(stack))


def is_under_tiled_algorithm(stack: Sequence[ir.Frame]) -> bool:
    """Returns whether the code runs on a whole tile, valid or not, as the caller's functors do."""
    return any(_is_in(frame.file, _TILED_ALGORITHMS) for frame in stack)


def is_under_warp_algorithm(stack: Sequence[ir.Frame]) -> bool:
    """Returns whether the code runs under one of CUB's warp algorithms.

    There an invalid item may cancel out: an exclusive sum is the inclusive, less the item.
    """
    return any(_is_in(frame.file, ("cub/warp",)) for frame in stack)


def stack_of(instruction: ir.Instruction) -> Sequence[ir.Frame]:
    """Returns its frames. Where there are no lines, the libraries' kernels are known by name."""
    is_theirs = instruction.function.name.startswith(("_ZN3cub", "_ZN6thrust"))
    return instruction.stack or [ir.Frame("/cub/agent/", 0, 0, "")] * is_theirs


def _library_frames(site: Site) -> list[ir.Frame]:
    stack = site.stack or stack_of(site.instruction)
    return list(takewhile(lambda frame: _is_in(frame.file, _CCCL), stack))


def is_speculative(read: Site) -> bool:
    """Returns whether CUB or Thrust makes the read, other than to load its caller's input.

    They fetch past the valid part of their own shared tiles, and drop what they get.
    """
    inner = _library_frames(read)
    return is_under_tiled_algorithm(inner) and not any(
        "load" in PurePath(frame.file).stem for frame in inner
    )


def loads_words(read: Site) -> bool:
    """Returns whether CUB loads an object as words. Lifted code does not show of what type."""
    return any(f"{frame.function}<" in _WORD_LOADS for frame in _library_frames(read))


def loads_class_as_words(read: Site) -> bool:
    """Returns whether CUB loads a part of an object as a word, which may hold padding."""
    return any(
        re.search(r"\w", _NO_CLASS.sub("", frame.function.partition("<")[2]))
        for frame in _library_frames(read)
        if frame.function.startswith(_WORD_LOADS)
    )


def is_reduced(stack: Sequence[ir.Frame]) -> bool:
    """Returns whether the code reads a user's array for `BlockReduce`, which needs every item."""
    if not is_library_code(stack):
        return False
    names = {PurePath(frame.file).name for frame in stack}
    return {"block_reduce.cuh", "thread_reduce.cuh"} <= names and not any(
        _is_in(frame.file, ("cub/agent", "thrust/system")) for frame in stack
    )
