"""Describes the arrays that a call is given, so that the runtime can match its launches to them."""

from __future__ import annotations

import enum
import functools
import itertools
import struct
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from . import bridge, settings

_IS_ON_CPU = settings.device() == "cpu"


class Outside(enum.IntEnum):
    """This is what a write outside a view means; see `Layout::Outside`."""

    ALLOWED, DOUBTFUL, FAULTY = range(3)


class Shape(NamedTuple):
    """How an array's elements lie. The strides count in `unit` bytes."""

    type: Any
    item: int
    extents: Sequence[int]
    strides: Sequence[int]
    unit: int


def rows_of(item: int, steps: Iterable[tuple[int, int]]) -> tuple[int, list[tuple[int, int]]]:
    """Returns an array's bytes from first to last, and the pitch and width of each level of gaps.

    Each step is a stride in bytes and a count. The outermost level comes first.
    """
    size = whole = item
    rows: list[tuple[int, int]] = []
    for stride, count in sorted(each for each in steps if each[0] and each[1] > 1):
        if stride < size:  # the rows overlap or interleave, and may fill each other's gaps
            rows = []
        elif stride != whole:
            rows.insert(0, (stride, size))
        size, whole = size + stride * (count - 1), stride * count
    return size, rows


@functools.cache
def layout_of(make: Callable[..., int], name: str, shape: Shape, outside: Outside) -> int:
    """Returns a runtime's `Layout`, or 0 if the array does not start at its lowest byte."""
    if 0 in shape.extents or any(each < 0 for each in shape.strides):
        return 0
    size, rows = rows_of(shape.item, zip([n * shape.unit for n in shape.strides], shape.extents))
    if size == shape.item:  # one element is a way to pass a pointer
        outside = Outside.ALLOWED
    strides = tuple(each * shape.unit // shape.item for each in shape.strides)
    facts = f"{str(shape.type).removeprefix('torch.')}, shape {tuple(shape.extents)}"
    description = f"'{name}' ({facts}{f', strides {strides}' if rows else ''})"
    packed = struct.pack(f"{2 * len(rows)}Q", *itertools.chain(*rows))
    outside = Outside.FAULTY if rows and outside else outside
    return make(name.encode(), description.encode(), size, packed, len(rows), outside)


def shape_of(tensor: Any) -> Shape:
    item = tensor.itemsize
    return Shape(tensor.dtype, item, tensor.shape, tensor.stride(), item)


def _make_layout(*description: Any) -> int:
    return int(bridge.layout(*description))


def _flattened(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, value in named:
        if isinstance(value, (tuple, list)):
            yield from _flattened((f"{name}[{at}]", each) for at, each in enumerate(value))
        else:
            yield name, value


def _of_tensor(tensor: Any) -> tuple[int, Shape] | None:
    if not (tensor.is_cpu if _IS_ON_CPU and not tensor.is_cuda else tensor.is_cuda):
        return None
    try:
        address, shape = tensor.data_ptr(), shape_of(tensor)
    except RuntimeError:  # it has no storage, or no strides
        return None
    if _IS_ON_CPU and not tensor.is_cuda:  # the CPU device uses it where it lies
        storage = tensor.untyped_storage()
        bridge.change(bridge.Change.ADOPT, storage.data_ptr(), storage.nbytes(), None)
    return address, shape


def _of_cupy(array: Any) -> tuple[int, Shape]:
    return array.data.ptr, Shape(array.dtype, array.itemsize, array.shape, array.strides, 1)


def _of_interface(array: Any) -> tuple[int, Shape]:
    import numpy

    interface = array.__cuda_array_interface__
    type, extents = numpy.dtype(interface["typestr"]), tuple(interface["shape"])
    dense = itertools.accumulate(extents[:0:-1], int.__mul__, initial=type.itemsize)
    strides = interface.get("strides") or [*dense][::-1][: len(extents)]
    return interface["data"][0] or 0, Shape(type, type.itemsize, extents, tuple(strides), 1)


@functools.cache
def _reader_for(kind: type) -> Callable[[Any], tuple[int, Shape] | None] | None:
    """Subclasses of a tensor are left out, since they may hold no memory."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and issubclass(kind, torch.Tensor):
        return _of_tensor if kind in (torch.Tensor, torch.nn.Parameter) else None
    if cupy and issubclass(kind, cupy.ndarray):
        return _of_cupy
    return _of_interface if hasattr(kind, "__cuda_array_interface__") else None


def _knows_base(view: Any, numbers: Collection[Any]) -> bool:
    """Returns whether a call is told an extent of a view's base, and so may mean all of that."""
    base = getattr(view, "_base", getattr(view, "base", None))
    if not hasattr(base, "shape"):
        return False
    wider = _extents(base) - _extents(view) - {1}
    return any(type(each) is int and each in wider for each in numbers)


def _extents(array: Any) -> set[int]:
    return {*array.shape, functools.reduce(int.__mul__, array.shape, 1)}


class Given:
    """A context for a call that may launch kernels, and is given these arguments by name.

    With `is_in_order`, they are one kernel's parameters. Otherwise two views that start alike
    cannot be told apart. `holds_writes` says that kernels should write only to the views.
    """

    __slots__ = ("_words",)

    def __init__(
        self,
        named: Iterable[tuple[str, Any]],
        grid: Sequence[int] = (),
        *,
        is_in_order: bool = True,
        holds_writes: bool = True,
    ) -> None:
        arguments = list(_flattened(named))
        self._words: list[int] = []
        for name, value in arguments:
            read = _reader_for(type(value))  # type: ignore[arg-type]
            if not read or not (found := read(value)):
                continue
            address, shape = found
            outside = Outside.FAULTY if holds_writes else Outside.ALLOWED
            if outside and _knows_base(value, (*grid, *(each for _, each in arguments))):
                outside = Outside.DOUBTFUL
            layout = layout_of(_make_layout, name, shape, outside)
            if not is_in_order and address in self._words[::2]:
                self._words[2 * self._words[::2].index(address) + 1] = 0
            else:
                self._words += address, layout

    def __enter__(self) -> None:
        bridge.enter(struct.pack(f"{len(self._words)}Q", *self._words), len(self._words) // 2)

    def __exit__(self, *_: object) -> None:
        bridge.leave()


def numbered(values: Iterable[Any], names: Sequence[str] = ()) -> Iterator[tuple[str, Any]]:
    """Pairs positional arguments with their names, as far as those are known."""
    for at, value in enumerate(values):
        yield names[at] if at < len(names) else f"argument {at + 1}", value
