"""Parses PTX's declarations of variables, registers and parameters."""

from __future__ import annotations

import math
import re
from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property

from instrument.ptx.instructions import TYPES, PtxType
from instrument.ptx.syntax import PTXSyntaxError

NAME = r"[A-Za-z_$%][\w$]*"
LINKAGES = ("extern", "visible", "weak", "common")
MAX_VARIABLE_BYTES = 1 << 40

_SPACES = ("global", "const", "shared", "local", "param", "reg", "tex")
_OPAQUE_TYPES = ("texref", "samplerref", "surfref")
_QUALIFIER = re.compile(r"\s*\.(?:align\s+(\d{1,9})\b|(attribute\s*\([^;=]*\)|\w+))", re.ASCII)
_DECLARATOR = re.compile(
    rf"\s*({NAME})\s*(?:<\s*(\d{{1,9}})\s*>)?((?:\s*\[\s*\w{{0,20}}\s*\])*)\s*(=|,|\Z)", re.ASCII
)
_SYMBOL = re.compile(rf"(?<![\w$.]){NAME}(?![\w$]|\s*\()", re.ASCII)


@dataclass(frozen=True, eq=False)
class Variable:
    """A variable in any state space, which may be a parameter or a register."""

    name: str
    space: str
    type: PtxType | None
    """A reference to a texture, a sampler or a surface has none."""
    dimensions: tuple[int, ...]
    """A vector's length is the last. That of an array declared with `[]` is zero."""
    alignment: int
    qualifiers: tuple[str, ...]
    initialiser: str = ""
    count: int | None = None
    """`%r<4>` stands for this many registers."""

    @property
    def size(self) -> int:
        return math.prod(self.dimensions) * (self.type.bits // 8 if self.type else 8)

    @property
    def linkage(self) -> str:
        """Returns one of `LINKAGES`, or nothing if other modules cannot name it."""
        return next((each for each in self.qualifiers if each in LINKAGES), "")

    @property
    def is_defined(self) -> bool:
        return self.linkage != "extern"

    @property
    def is_managed(self) -> bool:
        return any(".managed" in each for each in self.qualifiers)

    @cached_property
    def references(self) -> Set[str]:
        """These symbols are in its initialiser."""
        return frozenset(_SYMBOL.findall(self.initialiser))


def excerpt(text: str) -> str:
    """Quotes the start of some PTX, for a message."""
    return repr(" ".join(text[:400].split())[:60])


def parse_declaration(text: str) -> list[Variable]:
    """Parses `.reg .b32 a, b<2>` or `.global .u32 a[2] = {1, 2}`, without the semicolon."""
    qualifiers: list[str] = []
    position = alignment = 0
    while found := _QUALIFIER.match(text, position):
        position = found.end()
        if found[2]:
            qualifiers.append(found[2])
        elif "ptr" not in qualifiers:  # after which it is about what is pointed to
            alignment = int(found[1])
    space = next((each for each in qualifiers if each in _SPACES), None)
    type = next((TYPES[each] for each in qualifiers if each in TYPES), None)
    is_typed = type or any(each in _OPAQUE_TYPES for each in qualifiers)
    vector = [int(each[1]) for each in qualifiers if each in ("v2", "v4", "v8")]
    alignment = alignment or max(1, type.bits // 8 * math.prod(vector) if type else 8)
    variables = []
    while space and is_typed and (found := _DECLARATOR.match(text, position)):
        name, count, extents, end = found.groups()
        initialiser = text[found.end() :].strip() if end == "=" else ""
        dimensions = (*_dimensions(extents, initialiser), *vector)
        variable = Variable(
            *(name, space, type, dimensions, alignment, tuple(qualifiers), initialiser),
            count=int(count) if count else None,
        )
        if variable.size > MAX_VARIABLE_BYTES or alignment & alignment - 1:
            raise PTXSyntaxError(f"{name[:200]} has an impossible size or alignment")
        variables.append(variable)
        if end != ",":
            return variables
        position = found.end()
    raise PTXSyntaxError(f"{excerpt(text)} is not a declaration")


def _dimensions(extents: str, initialiser: str) -> list[int]:
    try:
        dimensions = [int(each.strip() or "0", 0) for each in re.findall(r"\[(.*?)\]", extents)]
    except ValueError:
        raise PTXSyntaxError(f"{excerpt(extents)} is not an array's size") from None
    if dimensions and not dimensions[0] and initialiser:
        rows = re.findall(r"[{},]", initialiser)
        depth, dimensions[0] = 0, 1
        for mark in rows:
            depth += (mark == "{") - (mark == "}")
            dimensions[0] += mark == "," and depth == 1
    return dimensions


def parse_parameters(text: str) -> tuple[Variable, ...]:
    """Parses what stands between the parentheses of a function or a prototype."""
    parts = text.split(",") if text.strip() else []
    return tuple(variable for part in parts for variable in parse_declaration(part))
