"""Finds which bytes of a copied object must have been written."""

from __future__ import annotations

import re
from dataclasses import dataclass

from instrument import Site, ir

from ..demand import Demand
from . import libraries
from .markers import Detail

_LARGEST_OBJECT = 1 << 16
_LARGEST_ELEMENT = 1 << 12
_NEARBY = 64
_ANY_HOLE = (1, 0, 0)  # see `Hole` in protocol.h
_STRUCT = re.compile(r'^(%[-\w.$]+|%"[^"]*") = type [<{]', re.MULTILINE)


@dataclass(frozen=True)
class Fields:
    """The bytes of a copied object that hold data, as opposed to padding."""

    pattern: bytes = b"\1"
    """It repeats, and is zero where a byte need not have been written."""
    listed: bytes = b"\1"
    """It repeats, and is zero where the compiler itself says that a byte is padding."""
    is_opaque: bool = False
    """A union, or a class whose layout the IR does not show: any one written byte will do."""


def mask(pattern: bytes, offset: int, size: int) -> int:
    """Returns a bit for each byte of a range that is not zero in a repeating pattern."""
    return sum(pattern[(offset + index) % len(pattern)] << index for index in range(size))


def fields_of(read: Site) -> Fields:
    call = read.instruction
    if read.transfer == "argument":
        types = [ir.Parameter(ir.PTR, "", tuple(a)).by_value for a in call.argument_attributes]
    elif read.transfer == "copy":
        types = [_pointee(call.function, each) for each in call.arguments[1::-1]]
    else:
        return Fields(is_opaque=read.alignment >= 4 and libraries.loads_class_as_words(read))
    layout = call.function.module.layout
    listed = _listed_fields(call, read.size)
    # The compiler's own copies of objects know their alignment; a call of `memcpy` does not.
    is_of_object = read.size is not None and (read.alignment > 1 or listed is not None)
    for type in filter(None, types):
        while isinstance(body := layout.resolve(type), ir.ArrayType):
            type = body.element
        size = layout.size(type)
        fits = 0 < size <= _LARGEST_OBJECT and (read.size is None or read.size % size == 0)
        if isinstance(body, ir.StructType) and (fits or _lacks_only_tail(layout, type, read.size)):
            pattern = _pattern(layout, type, trusts_tail=listed is not None)
            if listed:
                pattern = bytes(byte & pattern[at % size] for at, byte in enumerate(listed))
            if not any(pattern):
                return Fields(is_opaque=_is_union(type) or not listed, listed=listed or b"\1")
            return Fields(pattern, listed or b"\1")
    if listed:
        return Fields(listed, listed)
    return Fields(is_opaque=is_of_object and "tbaa" not in call.metadata)


def of_copy(read: Site, demand: Demand) -> Detail:
    """Returns how much padding a load may bring along, in code that has no types left.

    nvcc copies padding as integers: as bytes, in a wide load, or in a word beside other fields.
    """
    load = read.instruction
    element = load.type.element if isinstance(load.type, ir.VectorType) else load.type
    element = element.fields[0] if isinstance(element, ir.StructType) else element
    if not demand.copied or element in (ir.FLOAT, ir.DOUBLE):
        return Detail(0)
    others = {each.type for each in siblings(load)} if load.opcode == "load" else set()
    is_unrolled = load.function.module.was_optimised and others <= {load.type}
    if element == ir.I8 or (others and not is_unrolled) or libraries.loads_words(read):
        return Detail.AMID_PADDING
    return Detail.HOLDS_PADDING if others or (read.size or 0) > 4 else Detail(0)


def is_later_member(store: ir.Instruction) -> bool:
    """Returns whether a store is like a struct's, and is not its first.

    Stores of one type are more likely those of an unrolled loop, unless they are of bytes.
    """
    offset, type = ir.decompose(store.function, store.operands[1]).constant, store.operands[0].type
    may_be_unrolled = store.function.module.was_optimised and type != ir.I8
    return any(
        not (may_be_unrolled and each.operands[0].type == type)
        and ir.decompose(each.function, each.operands[1]).constant < offset
        for each in siblings(store)
    )


def siblings(access: ir.Instruction) -> list[ir.Instruction]:
    """Returns the like accesses nearby that may be to other members of the same object."""

    def place(each: ir.Instruction) -> object:
        address = ir.decompose(each.function, each.operands[-1])
        return address.base, address.terms

    found, own = [], place(access)
    for way in ("previous", "next"):
        each = access
        for _ in range(_NEARBY):
            if not (each := getattr(each, way)):
                break
            found += [each] * (each.opcode == access.opcode and place(each) == own)
    return found


def field_bits(layout: ir.Layout, type: ir.Type) -> int:
    """Returns a bit for each byte of a type that is neither padding nor in a union."""
    pattern = _pattern(layout, type, trusts_tail=False)
    return int(b"0" + pattern[::-1].translate(bytes.maketrans(b"\0\1", b"01")), 2)


def holes(module: ir.Module) -> set[tuple[int, int, int]]:
    """Returns each run of what may be padding in a module's structs, as (size, start, end)."""
    found = {_ANY_HOLE} if module.is_lifted else set()
    for type in map(ir.parse_type, _STRUCT.findall(str(module))):
        if (size := module.layout.size(type)) <= _LARGEST_ELEMENT:
            pattern = b"\1" + _pattern(module.layout, type, trusts_tail=False, doubts=True)[1:]
            found |= {(size, *run.span()) for run in re.finditer(b"\0+", pattern)}
    return found


def _listed_fields(call: ir.Instruction, size: int | None) -> bytes | None:
    """Returns the pattern in `!tbaa.struct`, which clang leaves out for classes with bases."""
    reference = call.metadata.get("tbaa.struct")
    if not reference or not size or size > _LARGEST_OBJECT:
        return None
    items = call.function.module.metadata[reference].items
    pattern = bytearray(size)
    for offset, length in zip(items[::3], items[1::3], strict=True):
        start = int(offset.split()[1])
        for at in range(start, min(size, start + int(length.split()[1]))):
            pattern[at] = 1
    return bytes(pattern)


def _pointee(function: ir.Function, pointer: ir.Value) -> ir.Type | None:
    """Returns the type of what a pointer points to, where the instruction that made it tells."""
    source = function.definition(pointer)
    if not source:
        variable = function.module.variable(pointer.name) if pointer.is_global else None
        return variable.type if variable else None
    if source.opcode == "addrspacecast":
        return _pointee(function, source.operands[0])
    type = source.element_type if source.opcode in ("alloca", "getelementptr") else None
    for index in source.operands[2:] if source.opcode == "getelementptr" else ():
        assert type
        type = function.module.layout.member(type, index.as_int or 0)[0]
    return type


def _is_union(type: ir.Type) -> bool:
    return isinstance(type, ir.NamedType) and type.spelling.lstrip('%"').startswith("union.")


def _tail_padding(layout: ir.Layout, type: ir.Type) -> int:
    """Returns a class's tail padding, which clang spells as bytes that end a packed struct."""
    body = layout.resolve(type)
    last = body.fields[-1] if isinstance(body, ir.StructType) and body.packed else None
    is_padding = isinstance(last, ir.ArrayType) and last.element == ir.I8 and last.count < 16
    return layout.size(last) if last and is_padding else 0


def _lacks_only_tail(layout: ir.Layout, type: ir.Type, size: int | None) -> bool:
    return bool(size) and size == layout.size(type) - _tail_padding(layout, type)


def _pattern(layout: ir.Layout, type: ir.Type, *, trusts_tail: bool, doubts: bool = False) -> bytes:
    """Returns a byte for each of the type's, which is zero for padding and in unions.

    With `doubts`, arrays of bytes are zero too, since that is how clang spells `alignas`.
    """
    body, size = layout.resolve(type), layout.size(type)
    if _is_union(type) or (doubts and isinstance(body, ir.ArrayType) and body.element == ir.I8):
        return bytes(size)
    if isinstance(body, ir.ArrayType):
        return _pattern(layout, body.element, trusts_tail=False, doubts=doubts) * body.count
    if not isinstance(body, ir.StructType):
        return (b"\1" * layout.store_size(type)).ljust(size, b"\0")
    pattern = bytearray(size)
    has_tail = not trusts_tail and _tail_padding(layout, type) > 0
    for index in range(len(body.fields) - has_tail):
        member, offset = layout.member(body, index)
        inner = _pattern(layout, member, trusts_tail=trusts_tail, doubts=doubts)
        pattern[offset : offset + len(inner)] = inner
    return bytes(pattern)
