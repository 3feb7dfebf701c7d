"""Finds where an array's memory is, whichever library it comes from."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from instrument.jit.types import Leaf

Place = Literal["host", "cpu", "gpu"]
"""The place of an array. `host` is always copied; the CPU device uses `cpu` where it lies."""

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_ALIGNMENT = 256


class Element(NamedTuple):
    name: str
    size: int
    leaves: tuple[Leaf, ...]


class View(NamedTuple):
    """An array's memory, described in the same way for every library."""

    address: int
    size: int
    """The distance from its first byte to its last, with any gaps."""
    element: Element
    place: Place
    is_dense: bool
    is_read_only: bool = False
    lead: int = 0
    """How far it would start past an aligned address, if its whole array were on the device."""
    stream: int | None = None
    """The stream where work on it was last queued, or would be."""
    owner: object = None
    """An object that keeps the memory alive."""
    layout: int = 0
    """The runtime's `Layout`, if writes are to be held to the elements."""


def view_of(value: Any, stream: int | None = None) -> View | None:
    """Returns an array's view, or None for other values. DLPack makes it ready for `stream`."""
    if isinstance(value, np.ndarray):
        return _from_numpy(value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _from_torch(value, torch)
    if interface := getattr(value, "__cuda_array_interface__", None):
        return _from_interface(interface)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value, stream)
    if isinstance(value, np.generic | ctypes._SimpleCData):
        return None
    try:
        return _from_numpy(np.asarray(memoryview(value)))
    except TypeError:
        return None


def _from_numpy(array: np.ndarray[Any, Any]) -> View:
    whole, flags, address = array, array.flags, array.ctypes.data
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    lead = (address - whole.ctypes.data) % _ALIGNMENT if whole is not array else 0
    element, is_dense = element_of(array.dtype), flags.c_contiguous or flags.f_contiguous
    size = array.nbytes if is_dense else _span(array.shape, array.strides, element.size)[0]
    return View(address, size, element, "host", is_dense, not flags.writeable, lead, None, array)


def _from_torch(tensor: Any, torch: Any) -> View:
    """Reads a tensor directly, since both its protocols take longer than the rest of a launch."""
    is_cuda = tensor.is_cuda
    if not (is_cuda or tensor.is_cpu) or tensor.layout is not torch.strided:
        raise ValueError(f"is a {tensor.layout} tensor on {tensor.device}")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("is a tensor whose sign is yet to be applied; use resolve_conj()")
    element = _torch_element(tensor.dtype)
    if tensor.is_contiguous():
        size, is_dense = tensor.nbytes, True
    else:
        strides = [each * element.size for each in tensor.stride()]
        size, is_dense = _span(tensor.shape, strides, element.size)
    if is_cuda:
        return View(tensor.data_ptr(), size, element, "gpu", is_dense, stream=_TORCH_STREAM)
    lead = tensor.storage_offset() * element.size % _ALIGNMENT
    return View(tensor.data_ptr(), size, element, "cpu", is_dense, lead=lead)


_TORCH_STREAM = -1


def resolve_stream(stream: int) -> int:
    """Returns a view's real stream. PyTorch is asked once for a launch, not for each tensor."""
    if stream != _TORCH_STREAM:
        return stream
    torch = sys.modules["torch"]
    if quick := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return int(quick(torch.cuda.current_device()))
    return int(torch.cuda.current_stream().cuda_stream)


def _from_interface(interface: dict[str, Any]) -> View:
    if interface.get("mask") is not None:
        raise ValueError("has a mask")
    is_structured = interface["typestr"][1] == "V" and "descr" in interface
    element = element_of(
        np.lib.format.descr_to_dtype(interface["descr"])
        if is_structured
        else np.dtype(interface["typestr"])
    )
    size, is_dense = _span(interface["shape"], interface.get("strides"), element.size)
    address, is_read_only = interface["data"]
    stream = interface.get("stream")
    return View(address or 0, size, element, "gpu", is_dense, is_read_only, stream=stream)


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("shape", "strides")),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLPack's `DLManagedTensorVersioned`."""

    _fields_ = (("head", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _Tensor))


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _from_dlpack(value: Any, stream: int | None) -> View:
    """Reads a capsule without consuming it, so it still releases the array when it goes."""
    device = int(value.__dlpack_device__()[0])
    if device not in (_CPU, _CUDA, _PINNED, _MANAGED):
        raise ValueError(f"is on a device of DLPack type {device}, which is not CUDA's")
    is_on_gpu = device in (_CUDA, _MANAGED)
    ready_for = (stream or 1) if is_on_gpu else None  # DLPack calls the default stream 1
    try:
        capsule = value.__dlpack__(stream=ready_for, max_version=(1, 0), copy=False)
    except TypeError:
        capsule = value.__dlpack__(stream=ready_for)
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    versioned = _Versioned.from_address(address) if name == b"dltensor_versioned" else None
    tensor = versioned.tensor if versioned else _Tensor.from_address(address)
    kind = _DLPACK_KINDS.get(tensor.code, f"type{tensor.code}_")
    element = _simple_element(kind, -(-tensor.bits // 8), tensor.lanes)
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    size, is_dense = _span(
        tensor.shape[: tensor.ndim], strides and [s * element.size for s in strides], element.size
    )
    is_read_only = bool(versioned and versioned.flags & 1)
    place: Place = "gpu" if is_on_gpu else "cpu"
    start = tensor.data + tensor.byte_offset
    return View(start, size, element, place, is_dense, is_read_only, owner=capsule)


def _span(shape: Sequence[int], strides: Sequence[int] | None, item: int) -> tuple[int, bool]:
    """Returns an array's bytes from first to last, and whether it has each of them once."""
    if strides is None or 0 in shape:
        return item * int(np.prod(shape, dtype=np.int64)), True
    steps = sorted((stride, n) for stride, n in zip(strides, shape, strict=True) if n > 1)
    if steps and steps[0][0] < 0:
        raise ValueError("runs backwards in memory; make a contiguous copy")
    size, is_dense = item, True
    for stride, count in steps:
        is_dense &= stride == size
        size += stride * (count - 1)
    return size, is_dense


@functools.cache
def _simple_element(kind: str, size: int, lanes: int = 1) -> Element:
    name = (kind if kind == "bool" else f"{kind}{8 * size}") + (f"x{lanes}" if lanes > 1 else "")
    if kind == "complex":
        kind, size, lanes = "float", size // 2, 2 * lanes
    parts = tuple((lane * size, kind.removeprefix("u"), size) for lane in range(lanes))
    return Element(name, size * lanes, parts)


@functools.cache
def _torch_element(dtype: Any) -> Element:
    name = str(dtype).removeprefix("torch.")
    kind = name.rstrip("0123456789")
    known = kind if kind in _DLPACK_KINDS.values() else "int"  # the 8-bit floats are bytes to C++
    return _simple_element(known, dtype.itemsize)._replace(name=name)


@functools.cache
def element_of(dtype: np.dtype[Any]) -> Element:
    return Element(str(dtype), dtype.itemsize, tuple(_leaves(dtype, 0)))


def _leaves(dtype: np.dtype[Any], start: int) -> Iterator[Leaf]:
    if dtype.hasobject or not dtype.isnative:
        raise ValueError(f"has the type {dtype}, which a device cannot read")
    if dtype.fields:
        for name in dtype.names or ():
            field, offset = dtype.fields[name][:2]
            yield from _leaves(field, start + offset)
    elif dtype.subdtype:
        for offset in range(0, dtype.itemsize, dtype.base.itemsize):
            yield from _leaves(dtype.base, start + offset)
    else:
        kinds = {"f": "float", "c": "complex", "b": "bool"}
        kind = "bfloat" if dtype.name == "bfloat16" else kinds.get(dtype.kind, "int")
        for offset, part, size in _simple_element(kind, dtype.itemsize).leaves:
            yield start + offset, part, size
