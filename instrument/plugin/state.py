"""Declares where hooks put what they find. A declaration gives both its C++ and its reader."""

from __future__ import annotations

import keyword
import struct
import zlib

from instrument.support.errors import InstrumentError

# For each field type: its C++ name, and its code for `struct`.
FIELD_TYPES = {
    "u8": ("uint8_t", "B"),
    "u16": ("uint16_t", "H"),
    "u32": ("uint32_t", "I"),
    "u64": ("uint64_t", "Q"),
    "i8": ("int8_t", "b"),
    "i16": ("int16_t", "h"),
    "i32": ("int32_t", "i"),
    "i64": ("int64_t", "q"),
    "f32": ("float", "f"),
    "f64": ("double", "d"),
    "pointer": ("const void*", "Q"),
}
MAX_FIELDS = 30


class State:
    """A member of a tool that its hooks write to, and its `report` reads."""

    def __init__(self, fields: tuple[str, ...]) -> None:
        if not 0 < len(fields) <= MAX_FIELDS or len(set(fields)) != len(fields):
            raise InstrumentError(f"{type(self).__name__} needs 1 to {MAX_FIELDS} distinct fields")
        for field in fields:
            if not field.isidentifier() or keyword.iskeyword(field) or field.startswith("_"):
                raise InstrumentError(f"{field!r} cannot be the name of a field")
        self.fields = fields
        self.name = ""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name


class Counters(State):
    """Exact 64-bit sums for each site. In a hook: `NAME.FIELD.add(site, amount);`."""

    def __init__(self, *fields: str) -> None:
        super().__init__(fields)


class Records(State):
    """A lossless log, as in `Records(address="pointer")`. In a hook: `NAME.push(site, ...);`."""

    def __init__(self, **fields: str) -> None:
        super().__init__(tuple(fields))
        if "site" in fields:
            raise InstrumentError("every record has its site already, so no field may be 'site'")
        for type in fields.values():
            if type not in FIELD_TYPES:
                known = ", ".join(FIELD_TYPES)
                raise InstrumentError(f"unknown field type {type!r}", f"choose from {known}")
        self.types = tuple(fields.values())
        self.layout = struct.Struct("@" + "".join(FIELD_TYPES[type][1] for type in self.types))


def record_type(tool: str, records: Records) -> int:
    """Returns the records' message type, which is the same in every object and results file."""
    return 0x8000 | zlib.crc32(f"{tool}.{records.name}".encode()) & 0x7FFF
