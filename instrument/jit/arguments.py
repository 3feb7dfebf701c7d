"""Checks Python values against C types, and turns them into bytes and back."""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import functools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from instrument.jit import arrays
from instrument.jit.types import Pointer, Record, Row, Scalar, Signature, Type, leaves
from instrument.support.errors import InstrumentError
from instrument.support.wording import counted

_FLOATS = {2: struct.Struct("e"), 4: struct.Struct("f"), 8: struct.Struct("d")}
_ADDRESS = struct.Struct("Q")


class ArgumentError(InstrumentError, TypeError):
    """A value does not fit its parameter."""


def wrong_count(title: str, wanted: int, given: int) -> ArgumentError:
    return ArgumentError(f"{title} takes {counted(wanted, 'argument')}, and got {given}")


class Packed:
    """The bytes of a launch's parameters, in which the addresses of arrays are still blank."""

    __slots__ = ("arrays", "data", "stream")

    def __init__(self, size: int, stream: int | None = None) -> None:
        self.data = bytearray(size)
        self.stream = stream
        self.arrays: list[tuple[arrays.View, int, bool]] = []
        """The arrays, each with its offset in the data, and whether the kernel may write to it."""


Encoder = Callable[[Any, Packed, int], None]
"""A function that puts a value at an offset, or raises a ValueError that continues "it ..."."""


class Packer:
    """Checks and packs the arguments of each call of one kernel or function."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self._size = signature, signature.size
        self._steps = [(encoder_for(each.type), each.offset) for each in signature.parameters]

    def pack(self, values: Sequence[Any], stream: int | None) -> Packed:
        title, parameters = self._signature.title, self._signature.parameters
        if len(values) != len(parameters):
            raise wrong_count(title, len(parameters), len(values))
        packed = Packed(self._size, stream)
        for index, (encode, offset) in enumerate(self._steps):
            try:
                encode(values[index], packed, offset)
            except ValueError as problem:
                own = parameters[index]
                declared = f"{own.type.name} {own.name}".removesuffix(f" {index + 1}")
                raise ArgumentError(
                    f"argument {index + 1} of {title}, {declared}, {problem}"
                ) from None
        return packed


def encoder_for(type: Type) -> Encoder:
    if isinstance(type, Pointer):
        return _PointerEncoder(type)
    if isinstance(type, Scalar) and type.kind == "bits":
        return _bits_encoder(type)
    if isinstance(type, Scalar):
        return _float_encoder(type) if "float" in type.kind else _integer_encoder(type)
    return _AggregateEncoder(type)


def _what(value: Any) -> str:
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def _number(value: Any, convert: Callable[[Any], Any], wanted: str) -> Any:
    if isinstance(value, ctypes._SimpleCData):
        value = value.value
    # An array of one element converts too, but is nearly always an argument out of place.
    if not getattr(value, "ndim", 0) and not isinstance(value, str | bytes | np.complexfloating):
        try:
            return convert(bool(value) if isinstance(value, np.bool_) else value)
        except (TypeError, ValueError):
            pass
    raise ValueError(f"must be {wanted}, not {_what(value)}")


def _integer_encoder(type: Scalar) -> Encoder:
    size, half = type.size, 1 << 8 * type.size - 1
    low = -half if type.kind in ("int", "integer") else 0
    high = {"int": half, "bool": 2}.get(type.kind, 2 * half) - 1

    def encode(value: Any, packed: Packed, offset: int) -> None:
        if value.__class__ is not int:
            value = _number(value, operator.index, "an integer")
        if not low <= value <= high:
            raise ValueError(f"must be from {low} to {high}, not {value}")
        packed.data[offset : offset + size] = value.to_bytes(size, "little", signed=value < 0)

    return encode


def _bits_encoder(type: Scalar) -> Encoder:
    """Returns an encoder that goes by the type of each value."""
    integer = _integer_encoder(Scalar(type.name, type.size, "integer"))
    real = _float_encoder(type)
    other = _PointerEncoder(Pointer(type.name, None)) if type.size == _ADDRESS.size else integer

    def encode(value: Any, packed: Packed, offset: int) -> None:
        number = value.value if isinstance(value, ctypes._SimpleCData) else value
        is_integer = isinstance(number, int | np.integer | np.bool_)
        chosen = (
            integer if is_integer else real if isinstance(number, float | np.floating) else other
        )
        chosen(value, packed, offset)

    return encode


def _float_encoder(type: Scalar) -> Encoder:
    def put_bfloat(data: bytearray, offset: int, value: float) -> None:
        bits = int.from_bytes(_FLOATS[4].pack(value), "little")
        rounded = bits if value != value else bits + 0x7FFF + (bits >> 16 & 1)
        data[offset : offset + 2] = (rounded >> 16).to_bytes(2, "little")

    # With "<", struct refuses what would overflow.
    put = (
        put_bfloat
        if type.kind == "bfloat"
        else struct.Struct("<" + _FLOATS[type.size].format).pack_into
    )

    def encode(value: Any, packed: Packed, offset: int) -> None:
        try:
            number = value if value.__class__ is float else _number(value, float, "a number")
            put(packed.data, offset, number)
        except OverflowError:
            raise ValueError(f"cannot hold {value}") from None

    return encode


class _PointerEncoder:
    def __init__(self, type: Pointer) -> None:
        self._type = type
        self._multiples: dict[arrays.Element, int] = {}

    def __call__(self, value: Any, packed: Packed, offset: int) -> None:
        type = self._type
        view = arrays.view_of(value, packed.stream)
        if view is None:
            return self._put_other(value, packed, offset)
        if view.element not in self._multiples:
            self._multiples[view.element] = _bytes_in_each(type.target, view.element)
        if view.size % self._multiples[view.element] or (type.is_reference and not view.size):
            raise ValueError(f"has {view.size} bytes, which is no whole number of elements")
        if not view.is_dense:
            raise ValueError("has gaps between its elements; make a contiguous copy")
        if view.is_read_only and not type.is_const:
            raise ValueError("is read-only, and the parameter does not point to const")
        packed.arrays.append((view, offset, not type.is_const))

    def _put_other(self, value: Any, packed: Packed, offset: int) -> None:
        type = self._type
        if type.is_reference and type.is_const and type.target:
            copy = np.frombuffer(to_bytes(type.target, value), np.uint8)
            view = arrays.view_of(copy)
            assert view
            return packed.arrays.append((view, offset, False))
        if isinstance(value, ctypes.c_void_p):
            value = value.value or 0
        elif value.__class__.__name__ == "CUdeviceptr":
            value = int(value)
        elif value is not None or type.is_reference:
            hint = "; for an address, use ctypes.c_void_p" if isinstance(value, int) else ""
            raise ValueError(f"must be an array, not {_what(value)}{hint}")
        _ADDRESS.pack_into(packed.data, offset, value or 0)


def _bytes_in_each(target: Type | None, element: arrays.Element) -> int:
    """Returns the size that an array must be a multiple of. Floats will do for `float4`."""
    if not target or (isinstance(target, Scalar) and target.name == "char"):
        return 1
    wanted = tuple(leaves(target))
    repeats = range(0, target.size, element.size or 1)
    given = tuple((at + offset, *rest) for at in repeats for offset, *rest in element.leaves)
    is_bytes = target.size == element.size == 1 and {wanted[0][1], given[0][1]} <= {"int", "bool"}
    is_opaque = any(kind == "opaque" for _, kind, _ in wanted)
    is_alike = given == wanted or is_bytes or (is_opaque and element.size in (1, target.size))
    if is_alike and element.size and not target.size % element.size:
        return target.size
    raise ValueError(f"must be an array of {target.name}, not of {element.name}")


class _AggregateEncoder:
    def __init__(self, type: Type) -> None:
        self._type = type
        self._members = (
            [(each.name, each.offset, encoder_for(each.type)) for each in type.fields]
            if isinstance(type, Record)
            else []
        )
        self._element = encoder_for(type.element) if isinstance(type, Row) else None

    def __call__(self, value: Any, packed: Packed, offset: int) -> None:
        type = self._type
        if (raw := self._raw(value)) is not None:
            if len(raw) != type.size:
                raise ValueError(f"must have {type.size} bytes, not {len(raw)}")
            packed.data[offset : offset + type.size] = raw
        elif isinstance(type, Row) and self._element:
            for index, item in enumerate(_items(value, type.count)):
                self._element(item, packed, offset + index * type.element.size)
        elif isinstance(type, Record):
            for (name, at, encode), item in zip(self._members, self._fields(value), strict=True):
                try:
                    encode(item, packed, offset + at)
                except ValueError as problem:
                    raise ValueError(f"has the member {name}, which {problem}") from None
        else:
            raise ValueError(f"must be bytes or a ctypes object, not {_what(value)}")

    def _raw(self, value: Any) -> bytes | None:
        if isinstance(value, bytes | ctypes.Union):
            return bytes(value)
        if isinstance(value, ctypes.Structure):
            return None if isinstance(self._type, Record) else bytes(value)
        if isinstance(value, np.ndarray) and isinstance(self._type, Row):
            given = np.ascontiguousarray(value)
            try:
                _bytes_in_each(self._type.element, arrays.element_of(given.dtype))
            except ValueError:
                return None
            return given.tobytes()
        return None

    def _fields(self, value: Any) -> Sequence[Any]:
        names = [name for name, _, _ in self._members]
        if isinstance(value, ctypes.Structure):
            value = {each[0]: getattr(value, each[0]) for each in value._fields_}
        elif dataclasses.is_dataclass(value):
            value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        elif isinstance(value, np.ndarray | np.void) and value.dtype.names and value.size == 1:
            value = {name: value.reshape(())[name][()] for name in value.dtype.names}
        elif hasattr(value, "_asdict"):
            value = value._asdict()
        if not isinstance(value, Mapping):
            return _items(value, len(names))
        if names and names[0] == "field0":  # IR has no names
            return _items(list(value.values()), len(names))
        if sorted(value) != sorted(names):
            given = ", ".join(map(str, value)) or "none"
            raise ValueError(f"must have the members {', '.join(names)}, and has {given}")
        return [value[name] for name in names]


def _items(value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, np.ndarray):
        value = value.ravel()
    if not isinstance(value, tuple | list | np.ndarray | ctypes.Array):
        raise ValueError(f"must be a sequence of {count}, not {_what(value)}")
    if len(value) != count:
        raise ValueError(f"must have {count} items, not {len(value)}")
    return list(value)


def to_bytes(type: Type, value: Any) -> bytes:
    """Encodes a value that outlasts the call, and so can hold no array of the host."""
    packed = Packed(type.size)
    encoder_for(type)(value, packed, 0)
    for view, offset, _ in packed.arrays:
        if view.place == "host":
            raise ValueError(
                "cannot point to a NumPy array, which is on the device only for a call"
            )
        _ADDRESS.pack_into(packed.data, offset, view.address)
    return bytes(packed.data)


def from_bytes(type: Type, data: bytes) -> Any:
    """Decodes a value. Structs become named tuples, arrays lists, and pointers addresses."""
    if isinstance(type, Record):
        values = (from_bytes(f.type, data[f.offset : f.offset + f.type.size]) for f in type.fields)
        return _tuple_for(type)(*values)
    if isinstance(type, Row):
        step = type.element.size
        return [
            from_bytes(type.element, data[n * step : (n + 1) * step]) for n in range(type.count)
        ]
    if isinstance(type, Pointer):
        return int.from_bytes(data, "little")
    if not isinstance(type, Scalar):
        return data
    if "float" in type.kind:
        whole = bytes(2) + data if type.kind == "bfloat" else data
        return _FLOATS[len(whole)].unpack(whole)[0]
    number = int.from_bytes(data, "little", signed=type.kind != "uint")
    return bool(number & 1) if type.kind == "bool" else number


@functools.lru_cache
def _tuple_for(type: Record) -> Any:
    make: Any = collections.namedtuple
    name = type.name if type.name.isidentifier() else "struct"
    return make(name, [each.name for each in type.fields], rename=True)
