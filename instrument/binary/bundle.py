"""Reads and writes clang's offload bundles, where HIP keeps a code object for each architecture."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping

import cramjam

from instrument.binary.elf import round_up
from instrument.binary.fatbin import MAX_IMAGE_BYTES
from instrument.support.damage import Damaged

_PLAIN, _COMPRESSED = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
MAGICS = _PLAIN, _COMPRESSED
_HEADER = struct.Struct("<24sQ")  # the magic, and the number of entries
_ENTRY = struct.Struct("<QQQ")  # its offset and size, and the size of its name
_METHOD = struct.Struct("<4xHH")  # a version, and zlib or zstd
_SIZES = {2: struct.Struct("<8xII8x"), 3: struct.Struct("<8xQQ8x")}  # stored, and decompressed
_ALIGNMENT = 4096
_HOST, _DEVICE = "host-x86_64-unknown-linux-gnu-", "hipv4-amdgcn-amd-amdhsa--"


def make(code_objects: Mapping[str, bytes]) -> bytes:
    """Returns a bundle of a code object for each architecture, as `hipcc --genco` does."""
    entries = {_HOST: b"", **{_DEVICE + arch: code for arch, code in code_objects.items()}}
    start = round_up(_HEADER.size + sum(_ENTRY.size + len(name) for name in entries), _ALIGNMENT)
    head, body = _HEADER.pack(_PLAIN, len(entries)), b""
    for name, code in entries.items():
        body = body.ljust(round_up(len(body), _ALIGNMENT), b"\0")
        head += _ENTRY.pack(start + len(body), len(code), len(name)) + name.encode()
        body += code
    return head.ljust(start, b"\0") + body


def entries(data: bytes) -> Iterator[tuple[str, bytes]]:
    """Yields the names and contents in one bundle, or in the several that a linker has joined."""
    position = 0
    while position < len(data):
        if data.startswith(_COMPRESSED, position):
            plain, end = _decompress(data, position)
            found, _ = _read(plain, 0)
        else:
            found, end = _read(data, position)
        yield from found
        position = len(data) - len(data[end:].lstrip(b"\0"))


def _unpack(layout: struct.Struct, data: bytes, position: int) -> tuple[int, ...]:
    if position + layout.size > len(data):
        raise Damaged("an offload bundle is cut short")
    return layout.unpack_from(data, position)


def _read(data: bytes, start: int) -> tuple[list[tuple[str, bytes]], int]:
    """Returns the entries of the bundle at `start`, and the offset where it ends."""
    if not data.startswith(_PLAIN, start):
        raise Damaged(f"there is no offload bundle at offset {start}")
    found, position, end, total = [], start + _HEADER.size, start, 0
    for _ in range(_unpack(_HEADER, data, start)[1]):
        offset, size, name_size = _unpack(_ENTRY, data, position)
        name, position = position + _ENTRY.size, position + _ENTRY.size + name_size
        end, total = max(end, start + offset + size), total + size
        if max(end, position, total) > len(data):
            raise Damaged("an offload bundle is cut short")
        content = data[start + offset : start + offset + size]
        found.append((data[name:position].decode(errors="replace"), content))
    return found, max(end, position)


def _decompress(data: bytes, start: int) -> tuple[bytes, int]:
    version, method = _unpack(_METHOD, data, start)
    if version not in _SIZES or method > 1:
        raise Damaged(f"an offload bundle is compressed in an unknown way, of version {version}")
    stored, size = _unpack(_SIZES[version], data, start)
    if size > MAX_IMAGE_BYTES:
        raise Damaged("an offload bundle claims to be larger than the limit of 512 MiB")
    plain, codec = bytearray(size), cramjam.zstd if method else cramjam.zlib
    try:
        written = codec.decompress_into(data[start + _SIZES[version].size : start + stored], plain)
    except cramjam.DecompressionError:
        written = -1
    if written != size:
        raise Damaged("an offload bundle cannot be decompressed")
    return bytes(plain), start + stored
