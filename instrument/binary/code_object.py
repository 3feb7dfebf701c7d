"""Reads the metadata and kernel descriptors of AMD code objects, by LLVM's AMDGPUUsage."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgpack

from instrument.binary.elf import Elf, Symbol, round_up
from instrument.support.damage import DAMAGE, Damaged, must_be

_NOTE = struct.Struct("<III")  # the sizes of its name and of its content, and its type
_METADATA = b"AMDGPU\0", 32
_DESCRIPTOR = struct.Struct("<III4xq32xH6x")
_HAS_32_LANES = 1 << 10  # among a descriptor's properties
_FIGURES = {
    "lanes": ".wavefront_size",
    "scalar_registers": ".sgpr_count",
    "vector_registers": ".vgpr_count",
    "shared_bytes": ".group_segment_fixed_size",
    "local_bytes": ".private_segment_fixed_size",
    "parameter_bytes": ".kernarg_segment_size",
    "max_threads": ".max_flat_workgroup_size",
}


@dataclass(frozen=True)
class Kernel:
    name: str
    descriptor: str
    """The symbol of its kernel descriptor."""
    parameters: list[tuple[int, int]]
    """The offset and size of each parameter that the caller gives."""
    resources: dict[str, int]


@dataclass(frozen=True)
class Metadata:
    arch: str
    kernels: list[Kernel]


def read_metadata(elf: Elf) -> Metadata | None:
    """Returns an AMD code object's metadata; None for other files, and before version 3."""
    notes = [content for kind, content in _notes(elf) if kind == _METADATA]
    if elf.machine != "EM_AMDGPU" or not notes:
        return None
    try:  # `ld.lld` leaves a note for each object that it linked
        documents = [msgpack.unpackb(each) for each in notes]
        kernels = [_kernel(each) for document in documents for each in document["amdhsa.kernels"]]
        return Metadata(documents[0].get("amdhsa.target", "").split("-", 4)[-1], kernels)
    except DAMAGE:
        raise Damaged("its AMDGPU metadata is malformed") from None


def _notes(elf: Elf) -> Iterator[tuple[tuple[bytes, int], bytes]]:
    for data in (elf.data(each) for each in elf.sections if each["sh_type"] == "SHT_NOTE"):
        position = 0
        while position + _NOTE.size <= len(data):
            name_size, size, type = _NOTE.unpack_from(data, position)
            name = position + _NOTE.size
            start = name + round_up(name_size, 4)
            yield (data[name : name + name_size], type), data[start : start + size]
            position = start + round_up(size, 4)


def _kernel(entry: Any) -> Kernel:
    given = [a for a in entry.get(".args", ()) if not a[".value_kind"].startswith("hidden_")]
    return Kernel(
        must_be(str, entry[".name"]),
        must_be(str, entry[".symbol"]),
        [(must_be(int, each[".offset"]), must_be(int, each[".size"])) for each in given],
        {name: must_be(int, entry[key]) for name, key in _FIGURES.items()},
    )


def faults(elf: Elf) -> Iterator[str]:
    """Yields each way in which a kernel's descriptor disagrees with its code or its metadata."""
    metadata = read_metadata(elf)
    symbols = {each.name: each for each in elf.symbols if each.section}
    for kernel in metadata.kernels if metadata else ():
        symbol = symbols.get(kernel.descriptor)
        if not symbol or len(data := _content(elf, symbol)) != _DESCRIPTOR.size:
            yield f"the kernel {kernel.name} has no descriptor {kernel.descriptor}"
            continue
        shared, local, parameters, entry, properties = _DESCRIPTOR.unpack(data)
        code = symbols.get(kernel.descriptor.removesuffix(".kd"))
        if code and not elf.is_relocatable and symbol["st_value"] + entry != code["st_value"]:
            yield (
                f"{kernel.descriptor} starts its kernel at {symbol['st_value'] + entry:#x}, "
                f"but the code is at {code['st_value']:#x}"
            )
        described = {
            "shared_bytes": shared,
            "local_bytes": local,
            # Zero means that the descriptor does not say.
            "parameter_bytes": parameters or kernel.resources["parameter_bytes"],
            "lanes": 32 if properties & _HAS_32_LANES else 64,
        }
        for name, value in described.items():
            if value != kernel.resources[name]:
                yield (
                    f"{kernel.descriptor} gives {value:,} {name.replace('_', ' ')}, "
                    f"but the metadata gives {kernel.resources[name]:,}"
                )


def _content(elf: Elf, symbol: Symbol) -> bytes:
    assert symbol.section
    return elf.data(symbol.section)[symbol.offset : symbol.offset + symbol.size]
