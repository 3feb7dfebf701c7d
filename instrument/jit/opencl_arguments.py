"""Checks Python values against an OpenCL kernel's parameters, and makes PyOpenCL's of them."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from instrument import ir
from instrument.jit.arguments import ArgumentError, Packed, encoder_for, to_bytes, wrong_count
from instrument.jit.types import Kind, Opaque, Pointer, Row, Scalar, Type
from instrument.platforms.opencl.frontend import Argument, arguments_of

_LOCAL, _CONSTANT = ir.PointerType(3), ir.PointerType(2)
_INTEGERS = {"char": 1, "short": 2, "int": 4, "long": 8}
_NUMBERS: dict[str, tuple[int, Kind]] = {
    **{name: (size, "int") for name, size in _INTEGERS.items()},
    **{f"u{name}": (size, "uint") for name, size in _INTEGERS.items()},
    "half": (2, "float"),
    "float": (4, "float"),
    "double": (8, "float"),
}


@dataclass
class Bound:
    """The arguments of one launch, as PyOpenCL takes them."""

    values: list[Any] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """The number of bytes behind each value."""
    events: list[Any] = field(default_factory=list)
    """The events that the launch must wait for."""
    outputs: list[tuple[Any, Any]] = field(default_factory=list)
    """Pairs of host memory and the buffer to copy back into it."""
    copies: dict[range, tuple[Any, bool]] = field(default_factory=dict)
    """The buffer for each range of host addresses, and whether the kernel may write to it."""


class Parameters:
    """The parameters of an OpenCL kernel, to which it binds Python values."""

    def __init__(self, kernel: ir.Function) -> None:
        self._declared = list(zip(arguments_of(kernel), kernel.parameters, strict=True))
        self._layout = kernel.module.layout
        self.title = f"{kernel.name}({', '.join(str(each) for each, _ in self._declared)})"

    @staticmethod
    def is_device_array(value: object) -> bool:
        arrays = sys.modules.get("pyopencl.array")
        return bool(arrays) and isinstance(value, getattr(arrays, "Array", ()))

    def bind(self, values: Sequence[Any], queue: Any) -> Bound:
        if len(values) != len(self._declared):
            raise wrong_count(self.title, len(self._declared), len(values))
        bound = Bound()
        for number, ((argument, parameter), value) in enumerate(
            zip(self._declared, values, strict=True), 1
        ):
            try:
                taken, size = self._take(argument, parameter, value, queue, bound)
            except ValueError as problem:
                raise ArgumentError(
                    f"argument {number} of {self.title}, {argument}, {problem}"
                ) from None
            bound.values.append(taken)
            bound.sizes.append(size)
        return bound

    def _take(
        self, argument: Argument, parameter: ir.Parameter, value: Any, queue: Any, bound: Bound
    ) -> tuple[Any, int]:
        import pyopencl as cl

        type = _number_type(argument.base_type)
        if parameter.by_value:
            raw = value.tobytes() if isinstance(value, np.void | np.ndarray) else value
            return to_bytes(Opaque(argument.type, self._layout.size(parameter.by_value)), raw), 0
        if parameter.type == _LOCAL:
            size = value.size if isinstance(value, cl.LocalMemory) else value
            if not isinstance(size, int | np.integer) or size <= 0:
                raise ValueError("must be a positive number of bytes, or a pyopencl.LocalMemory")
            return cl.LocalMemory(int(size)), int(size)
        if isinstance(parameter.type, ir.PointerType):
            is_const = argument.is_const or parameter.type == _CONSTANT
            return _buffer(Pointer(argument.type, type, is_const), value, queue, bound)
        if isinstance(parameter.type, ir.IntType | ir.FloatType | ir.VectorType):
            type = type or Scalar(argument.type, self._layout.size(parameter.type), "integer")
            if isinstance(type, Row) and isinstance(parameter.type, ir.VectorType):
                type = Row(type.name, type.size, type.element, parameter.type.count)
            return to_bytes(type, value.tobytes() if isinstance(value, np.void) else value), 0
        if not isinstance(value, cl.Sampler | cl.MemoryObjectHolder):
            raise ValueError("must be one of PyOpenCL's objects")
        return value, 0


def _number_type(spelled: str) -> Type | None:
    """Returns the number in `uint*` or `float __attribute__((ext_vector_type(4)))`, or None."""
    name, _, vector = spelled.removesuffix("*").partition(" __attribute__((ext_vector_type(")
    if name not in _NUMBERS:
        return None
    scalar = Scalar(name, *_NUMBERS[name])
    if not vector:
        return scalar
    count = int(vector.rstrip(")"))
    room = 4 if count == 3 else count
    return Row(f"{name}{count}", room * scalar.size, scalar, room)


def _buffer(type: Pointer, value: Any, queue: Any, bound: Bound) -> tuple[Any, int]:
    import pyopencl as cl

    if value is None:
        return None, 0
    if Parameters.is_device_array(value):
        encoder_for(type)(np.empty(0, value.dtype), Packed(type.size), 0)  # checks the element
        if value.offset or not value.flags.forc:
            raise ValueError("must be contiguous, and start where its buffer does")
        bound.events += value.events
        return _in_context(value.base_data, queue), value.nbytes
    if isinstance(value, cl.MemoryObjectHolder):
        return _in_context(value, queue), value.size
    encoder_for(type)(value, packed := Packed(type.size), 0)
    view = packed.arrays[0][0] if packed.arrays else None
    if not view or view.place == "gpu":
        raise ValueError("must be an array of the host's or of PyOpenCL's, or a pyopencl.Buffer")
    if not view.size:
        return None, 0
    span = range(view.address, view.address + view.size)
    for other, (_, is_written) in bound.copies.items():
        overlaps = other != span and other.start < span.stop and span.start < other.stop
        if overlaps and (is_written or not type.is_const):
            raise ValueError("overlaps an earlier argument, though each is copied to the device")
    host = (ctypes.c_uint8 * view.size).from_address(view.address)
    buffer, is_written = bound.copies.get(span, (None, False))
    if buffer is None:
        buffer = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=host)
    if not type.is_const and not is_written:
        bound.outputs.append((host, buffer))
    bound.copies[span] = buffer, is_written or not type.is_const
    return buffer, view.size


def _in_context(buffer: Any, queue: Any) -> Any:
    if buffer is not None and buffer.context != queue.context:
        raise ValueError("belongs to another context; pass stream= with one of its queues")
    return buffer
