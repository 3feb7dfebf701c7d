"""Defines what a module's names lead to: kernels, device functions and variables."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from instrument.jit import arguments, entries
from instrument.jit.arguments import ArgumentError
from instrument.jit.session import LoadedUnit, SessionHandle
from instrument.jit.types import Signature, Type
from instrument.support.errors import InstrumentError

Extent = int | Sequence[int]
_ONE_THREAD = (1,) * 6


class Member:
    """A kernel, function or variable. It keeps its module open, unless that is closed by hand."""

    def __init__(self, session_handle: SessionHandle, title: str) -> None:
        self._session_handle, self._title = session_handle, title

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._title}>"

    def launch(
        self,
        grid: Extent,
        block: Extent,
        *values: Any,
        shared: int = 0,
        stream: Any = None,
        cooperative: bool = False,
    ) -> None:
        """Starts a kernel, with `shared` bytes of dynamic shared memory."""
        raise self._is_not("a kernel")

    def __call__(self, *values: Any, stream: Any = None) -> Any:
        """Runs a device function in one thread, and returns its value."""
        raise self._is_not("a device function")

    def read(self) -> Any:
        """Returns a variable's value, once all kernels have ended."""
        raise self._is_not("a variable")

    def write(self, value: Any) -> None:
        """Sets a variable, once all kernels have ended."""
        raise self._is_not("a variable")

    def _is_not(self, what: str) -> InstrumentError:
        use = {Kernel: "use .launch(grid, block, ...)", Function: "call it"}
        mend = next(
            (use[each] for each in use if isinstance(self, each)), "use .read() or .write()"
        )
        return ArgumentError(f"{self._title} is not {what}", mend)


class _Runnable(Member):
    def __init__(
        self, session_handle: SessionHandle, unit: LoadedUnit, signature: Signature
    ) -> None:
        super().__init__(session_handle, signature.title)
        self._unit, self._result = unit, signature.result
        self._handle, self._packer = unit.kernel(signature), arguments.Packer(signature)


class Kernel(_Runnable):
    def launch(
        self,
        grid: Extent,
        block: Extent,
        *values: Any,
        shared: int = 0,
        stream: Any = None,
        cooperative: bool = False,
    ) -> None:
        self._session_handle.check()
        shape = _extent(grid, "grid") + _extent(block, "block")
        if shared.__class__ is not int or shared < 0 or shared >> 32:
            shared = _size(shared, "shared", 0)
        packed = self._packer.pack(values, _stream(stream))
        self._unit.session.launch(
            self._handle, self._title, shape, packed, shared=shared, cooperative=bool(cooperative)
        )


class Function(_Runnable):
    def __call__(self, *values: Any, stream: Any = None) -> Any:
        self._session_handle.check()
        packed, session = self._packer.pack(values, _stream(stream)), self._unit.session
        with session.engine.lock:
            session.launch(self._handle, self._title, _ONE_THREAD, packed, wait=True)
            if not self._result:
                return None
            data = self._unit.read(entries.RESULT, self._result.size)
        return arguments.from_bytes(self._result, data)


class Variable(Member):
    def __init__(
        self, session_handle: SessionHandle, name: str, unit: LoadedUnit, symbol: str, type: Type
    ) -> None:
        super().__init__(session_handle, name)
        self._unit, self._symbol, self._type = unit, symbol, type

    def read(self) -> Any:
        self._session_handle.check()
        return arguments.from_bytes(self._type, self._unit.read(self._symbol, self._type.size))

    def write(self, value: Any) -> None:
        self._session_handle.check()
        try:
            data = arguments.to_bytes(self._type, value)
        except ValueError as problem:
            raise ArgumentError(
                f"the value for {self._type.name} {self._title} {problem}"
            ) from None
        self._unit.write(self._symbol, data)


def _extent(given: Any, what: str) -> tuple[int, ...]:
    if given.__class__ is int and 0 < given < 1 << 32:
        return given, 1, 1
    sizes = list(given) if isinstance(given, tuple | list) else [given]
    if not 1 <= len(sizes) <= 3:
        raise ArgumentError(f"the {what} must have one to three sizes, not {len(sizes)}")
    return (*(_size(each, f"a size of the {what}", 1) for each in sizes), 1, 1)[:3]


def _size(given: Any, what: str, least: int) -> int:
    try:
        if least <= (size := operator.index(given)) < 1 << 32:
            return size
    except TypeError:
        pass
    raise ArgumentError(f"{what} must be an integer from {least} to 2**32 - 1, not {given!r}")


def _stream(given: Any) -> int | None:
    """Returns the handle of a stream from cuda-python, PyTorch or CuPy, or of a plain number."""
    if given is None:
        return None
    if protocol := getattr(given, "__cuda_stream__", None):
        return int((protocol() if callable(protocol) else protocol)[1])
    handle = getattr(given, "cuda_stream", getattr(given, "ptr", given))
    if hasattr(handle, "__int__") and not isinstance(handle, float) and 0 <= int(handle) < 1 << 64:
        return int(handle)
    raise ArgumentError(f"{given!r} is not a CUDA stream")
