"""Reads the interface of device code from PTX, a cubin or another vendor's binary."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from instrument.binary import code_object
from instrument.binary.elf import Elf, Symbol, round_up
from instrument.support.damage import Damaged

Parameters = list[tuple[int, int]]
"""The offset and size of each of a kernel's parameters, in bytes."""


@dataclass
class Interface:
    """What a piece of device code offers to its host: its target, kernels and variables."""

    arch: str
    kernels: dict[str, Parameters | None] = field(default_factory=dict)
    functions: list[str] = field(default_factory=list)
    variables: dict[str, int] = field(default_factory=dict)
    is_relocatable: bool = False
    resources: dict[str, dict[str, int]] = field(default_factory=dict)
    """What each kernel of an AMD code object needs."""


# What compilers add for string literals, local statics and their own tables; no host can name it.
_PRIVATE_VARIABLE = re.compile(r"\$|_\$_|_ZZ|__unnamed|__const_\$|__cudart_|__nv_|\.nv")

_NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"?', re.DOTALL)
_TARGET = re.compile(r"\.target\s+(sm_[0-9]{2,3}[af]?)\b")
_FUNCTION = re.compile(
    r"\.(entry|func)\b\s*+(?:\.attribute\s*+\((?:[^()]|\([^()]*+\))*+\)\s*+)?(?:\([^()]*+\)\s*+)?"
    rf"({_NAME})\s*+(?:\(([^()]*+)\))?[^{{;()]*+([{{;]?)"
)
_VARIABLE = re.compile(
    r"^[ \t]*+(?:\.(?:visible|weak|common)[ \t]++)?\.(?:global|const)\b([^=;\n]*+)", re.MULTILINE
)


def of_ptx(code: bytes) -> Interface:
    text = _COMMENT_OR_STRING.sub(" ", code.decode(errors="replace"))
    if not (target := _TARGET.search(text)):
        raise Damaged("its PTX has no .target")
    interface = Interface(target[1])
    for found in _FUNCTION.finditer(text):
        if found[4] != "{":  # only a declaration
            continue
        if found[1] == "func":
            interface.functions.append(found[2])
        else:
            interface.kernels[found[2]] = list(_lay_out((found[3] or "").split(",")))
    for found in _VARIABLE.finditer(text):
        name, size, _ = _declared(found[1])
        if name and not _PRIVATE_VARIABLE.match(name):
            interface.variables[name] = size
    return interface


def _lay_out(parameters: list[str]) -> Iterator[tuple[int, int]]:
    end = 0
    for _, size, alignment in map(_declared, filter(str.strip, parameters)):
        yield round_up(end, alignment), size
        end = round_up(end, alignment) + size


def _declared(declaration: str) -> tuple[str, int, int]:
    """Returns the name, size and alignment in text such as `.align 8 .b8 name[16]`."""
    head, _, dimensions = declaration.partition("[")
    name = "".join(head.split()[-1:])
    own = declaration.partition(".ptr")[0]  # what follows that is about the pointer's target
    bits = re.search(r"\.(?:[bsuf]|bf)([0-9]{1,3})(x2)?\b", own)
    lanes = re.search(r"\.v([248])\b", own)
    scalar = int(bits[1]) // 8 * (2 if bits[2] else 1) if bits else 8
    element = scalar * int(lanes[1]) if lanes else scalar
    alignment = re.search(r"\.align\s+([0-9]{1,9})", own)
    lengths = re.findall(r"[0-9]{1,18}", dimensions)[:8]
    size = element * math.prod(map(int, lengths))
    return name, size, max(int(alignment[1]) if alignment else element, 1)


_IS_KERNEL = 0x10  # in a symbol's `st_other`
_HAS_PAYLOAD = 4  # an attribute's format; the others hold their value in 16 bits
_PARAMETER, _LARGE_PARAMETER = 0x17, 0x45  # in `.nv.info.KERNEL`
_IS_ARCH_SPECIFIC = 9  # in `.nv.compat`
_OLD_ARCH_SPECIFIC = 0x800  # in `e_flags`, before version 8 of the ABI
_VIRTUAL_ARCH = slice(26, 28)  # in `.note.nv.cuinfo`, after the note's header and version


def of_cubin(elf: Elf) -> Interface:
    interface = Interface(cubin_arch(elf), is_relocatable=elf.is_relocatable)
    sections = {each.name: each for each in elf.sections}
    for symbol in elf.symbols:
        other = elf.content[symbol.position + (5 if elf.bits == 64 else 13)]
        if not symbol.section:
            continue
        if symbol.type == "STT_FUNC" and other & _IS_KERNEL:
            info = sections.get(f".nv.info.{symbol.name}")
            interface.kernels[symbol.name] = _parameters(elf.data(info)) if info else []
        elif symbol.type == "STT_FUNC":  # a kernel's own copy is named `$KERNEL$FUNCTION`
            name = symbol.name.rpartition("$")[2] if symbol.name[:1] == "$" else symbol.name
            interface.functions.append(name)
        elif (
            symbol.size
            and symbol.section.name.startswith((".nv.global", ".nv.constant3"))
            and not _PRIVATE_VARIABLE.match(symbol.name)
        ):
            interface.variables[symbol.name] = symbol.size
    interface.functions = list(dict.fromkeys(interface.functions))
    return interface


def cubin_arch(elf: Elf) -> str:
    flags = elf.header["e_flags"]
    if elf.header["e_ident"]["EI_ABIVERSION"] < 8:
        return f"sm_{flags & 0xFF}{'a' if flags & _OLD_ARCH_SPECIFIC else ''}"
    traits = dict(_attributes(b"".join(map(elf.data, elf.named(".nv.compat")))))
    return f"sm_{flags >> 8 & 0xFF}{'a' if any(traits.get(_IS_ARCH_SPECIFIC, b'')) else ''}"


def virtual_arch(elf: Elf) -> int:
    """Returns the number of the architecture whose PTX a cubin was assembled from."""
    if elf.header["e_ident"]["EI_ABIVERSION"] < 8:
        return int(elf.header["e_flags"] >> 16 & 0xFF)
    note = b"".join(map(elf.data, elf.named(".note.nv.cuinfo", ".note.nv.cuver")))
    return int.from_bytes(note[_VIRTUAL_ARCH], "little")


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position + 4 <= len(data):
        format, attribute, size = struct.unpack_from("<BBH", data, position)
        start = position + (4 if format == _HAS_PAYLOAD else 2)
        position += 4 + (size if format == _HAS_PAYLOAD else 0)
        yield attribute, data[start:position]


def _parameters(info: bytes) -> Parameters:
    found = {}
    for attribute, value in _attributes(info):
        if attribute in (_PARAMETER, _LARGE_PARAMETER) and len(value) == 12:
            _, ordinal, offset, bits = struct.unpack("<IHHI", value)
            found[ordinal] = offset, bits >> 18 if attribute == _PARAMETER else bits & 0xFFFF
    return [found[ordinal] for ordinal in sorted(found)]


def of_other(elf: Elf) -> Interface:
    """Returns the interface of an AMD code object, or of a binary from an OpenCL runtime."""
    metadata = code_object.read_metadata(elf)
    interface = Interface(metadata.arch if metadata else "")
    for symbol in elf.symbols:
        legacy = re.fullmatch(r"__OpenCL_(.+)_(?:amdil|kernel|metadata|header)", symbol.name)
        if legacy or symbol.name.endswith(".kd"):
            interface.kernels[legacy[1] if legacy else symbol.name.removesuffix(".kd")] = None
        elif metadata and symbol.section and _is_for_the_host(symbol):
            interface.variables[symbol.name] = symbol.size
    for kernel in metadata.kernels if metadata else ():
        interface.kernels[kernel.name] = kernel.parameters
        interface.resources[kernel.name] = kernel.resources
    defined = (each.name for each in elf.symbols if each.section and each.type == "STT_FUNC")
    interface.functions = [
        name
        for name in dict.fromkeys(defined)
        if name not in interface.kernels and not name.startswith("__OpenCL_")
    ]
    return interface


def _is_for_the_host(symbol: Symbol) -> bool:
    is_visible = symbol["st_info"]["bind"] != "STB_LOCAL"
    return is_visible and symbol.type == "STT_OBJECT" and not symbol.name.startswith("__hip_cuid")
