"""LLVM's types. `str(type)` is the printed form."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Type:
    """The base of all types."""


@dataclass(frozen=True)
class PlainType(Type):
    """A type with no structure that we model: `void`, `label`, `metadata`, `token` and others."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


@dataclass(frozen=True)
class IntType(Type):
    """An integer of any width, with no sign."""

    bits: int

    def __str__(self) -> str:
        return f"i{self.bits}"


FLOAT_BITS = {
    "half": 16,
    "bfloat": 16,
    "float": 32,
    "double": 64,
    "x86_fp80": 80,
    "fp128": 128,
    "ppc_fp128": 128,
}


@dataclass(frozen=True)
class FloatType(Type):
    """A floating-point type, such as `half` or `double`."""

    spelling: str

    @property
    def bits(self) -> int:
        return FLOAT_BITS[self.spelling]

    def __str__(self) -> str:
        return self.spelling


@dataclass(frozen=True)
class PointerType(Type):
    address_space: int = 0

    def __str__(self) -> str:
        return f"ptr addrspace({self.address_space})" if self.address_space else "ptr"


@dataclass(frozen=True)
class VectorType(Type):
    count: int
    element: Type

    def __str__(self) -> str:
        return f"<{self.count} x {self.element}>"


@dataclass(frozen=True)
class ArrayType(Type):
    count: int
    element: Type

    def __str__(self) -> str:
        return f"[{self.count} x {self.element}]"


@dataclass(frozen=True)
class StructType(Type):
    """A struct's body. A packed one has no padding."""

    fields: tuple[Type, ...]
    packed: bool = False

    def __str__(self) -> str:
        body = f"{{ {', '.join(map(str, self.fields))} }}" if self.fields else "{}"
        return f"<{body}>" if self.packed else body


@dataclass(frozen=True)
class NamedType(Type):
    """A reference such as `%struct.Grid`; `Layout.resolve` gives its body."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


@dataclass(frozen=True)
class FunctionType(Type):
    result: Type
    parameters: tuple[Type, ...]
    variadic: bool = False

    def __str__(self) -> str:
        parameters = [*map(str, self.parameters), *(["..."] if self.variadic else [])]
        return f"{self.result} ({', '.join(parameters)})"


VOID = PlainType("void")
LABEL = PlainType("label")
METADATA = PlainType("metadata")
I1, I8, I16, I32, I64 = (IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT, DOUBLE = FloatType("float"), FloatType("double")
PTR = PointerType()
