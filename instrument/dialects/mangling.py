"""The little that we need of the Itanium names of OpenCL's and SPIR-V's builtins."""

from __future__ import annotations

from instrument import ir

_SCALARS: dict[str, ir.Type] = {
    **dict.fromkeys("cah", ir.I8),
    **dict.fromkeys("st", ir.I16),
    **dict.fromkeys("ij", ir.I32),
    **dict.fromkeys("lmxy", ir.I64),
    "f": ir.FLOAT,
    "d": ir.DOUBLE,
    **dict.fromkeys(("Dh", "DF16_"), ir.FloatType("half")),
}
_VECTOR_LENGTHS = (2, 3, 4, 8, 16)


def split(symbol: str) -> tuple[str, str]:
    """Splits `_Z6vload4mPKf` into `vload4` and `mPKf`. Any other kind of name is left whole."""
    parts = _counted(symbol[2:]) if symbol.startswith("_Z") else None
    return parts or (symbol, "")


def first_pointee(parameters: str) -> ir.Type | None:
    """Returns what the first parameter points to, if that is a number or a vector of numbers."""
    if not parameters.startswith("P"):
        return None
    rest = parameters[1:]
    while rest.startswith("U") and (qualified := _counted(rest[1:])):
        rest = qualified[1]
    rest = rest.lstrip("rVK")
    for length in _VECTOR_LENGTHS:
        if rest.startswith(prefix := f"Dv{length}_"):
            element = _scalar(rest.removeprefix(prefix))
            return ir.VectorType(length, element) if element else None
    return _scalar(rest)


def is_unsigned(parameters: str) -> bool:
    """Returns whether the first parameter, a number or a vector of numbers, is unsigned."""
    rest = parameters.partition("_")[2] if parameters.startswith("Dv") else parameters
    return rest.startswith(tuple("htjmy"))


def code_of(type: ir.Type) -> str:
    """Returns a type's code. Integers are taken to be signed, and pointers to lead to `char`."""
    if isinstance(type, ir.PointerType):
        return f"PU3AS{type.address_space}c" if type.address_space else "Pc"
    if isinstance(type, ir.VectorType):
        return f"Dv{type.count}_{code_of(type.element)}"
    return next(code for code, each in _SCALARS.items() if each == type)


def _scalar(text: str) -> ir.Type | None:
    return next((type for code, type in _SCALARS.items() if text.startswith(code)), None)


def _counted(text: str) -> tuple[str, str] | None:
    """Returns a name that follows its length, and what is left."""
    rest = text.lstrip("0123456789")
    digits = text[: len(text) - len(rest)]
    if not 0 < len(digits) < 6 or not 0 < int(digits) <= len(rest):
        return None
    return rest[: int(digits)], rest[int(digits) :]
