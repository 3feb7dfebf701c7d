"""Reads and writes fatbins, NVIDIA's unpublished container of code, as CUDA 13 lays them out."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cramjam

from instrument.support.damage import Damaged

MAGIC = struct.pack("<I", 0xBA55ED50)
MAX_IMAGE_BYTES = 1 << 29
_CONTAINER = struct.Struct("<4sHHQ")  # the magic, a version, its own size, and its images' size
_IMAGE = struct.Struct("<HHIQIIHHIIIQQQ")
_OPTIONS = struct.Struct("<II")  # their offset and size
_KINDS = {1: "ptx", 2: "cubin", 8: "lto"}
_DEBUG, _LZ4, _ZSTD, _ARCH_SPECIFIC, _FAMILY_SPECIFIC = 0x2, 0x2000, 0x8000, 1 << 20, 1 << 21


class _Header(NamedTuple):
    kind: int
    version: int
    size: int
    padded_payload_size: int
    compressed_size: int
    options_at: int
    minor: int
    major: int
    arch: int
    source_at: int
    source_size: int
    flags: int
    key: int
    uncompressed_size: int


@dataclass(frozen=True)
class Image:
    """One piece of code, for one architecture."""

    stored: bytes
    """Its header and payload, as in the file."""

    @property
    def _header(self) -> _Header:
        return _Header(*_IMAGE.unpack_from(self.stored))

    @property
    def kind(self) -> str:
        return _KINDS.get(self._header.kind, f"kind-{self._header.kind}")

    @property
    def arch(self) -> str:
        flags = self._header.flags
        suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
        return f"sm_{self._header.arch}{suffix}"

    @property
    def compression(self) -> str:
        flags = self._header.flags
        return "zstd" if flags & _ZSTD else "lz4" if flags & _LZ4 else ""

    @property
    def is_debug(self) -> bool:
        return bool(self._header.flags & _DEBUG)

    @property
    def is_readable(self) -> bool:
        """Whether it is plain PTX or a cubin. Other images, such as LTO IR, are scrambled."""
        return self.kind in ("ptx", "cubin") and not self._header.key

    @property
    def source(self) -> str:
        return self._text(self._header.source_at, self._header.source_size)

    @property
    def options(self) -> str:
        """The options for ptxas that a PTX image carries."""
        at = self._header.options_at
        has_options = self.kind == "ptx" and 0 < at <= self._header.size - _OPTIONS.size
        return self._text(*_OPTIONS.unpack_from(self.stored, at)).strip() if has_options else ""

    def _text(self, start: int, size: int) -> str:
        text = self.stored[start : min(start + size, self._header.size)]
        return text.partition(b"\0")[0].decode(errors="replace")

    def code(self) -> bytes:
        payload = self.stored[self._header.size :]
        code = self._decompress(payload) if self.compression else payload
        return code.partition(b"\0")[0] if self.kind == "ptx" else code

    def _decompress(self, payload: bytes) -> bytes:
        header = self._header
        if header.uncompressed_size > MAX_IMAGE_BYTES:
            raise Damaged("an image claims to be larger than the limit of 512 MiB")
        code = bytearray(header.uncompressed_size)
        lz4, zstd = cramjam.lz4.decompress_block_into, cramjam.zstd.decompress_into
        try:
            compressed = payload[: header.compressed_size]
            size = (
                zstd(compressed, code) if header.flags & _ZSTD else lz4(compressed, code, len(code))
            )
        except cramjam.DecompressionError:
            size = -1
        if size != len(code):
            raise Damaged(f"the {self.kind} for {self.arch} cannot be decompressed")
        return bytes(code)

    def padded(self, extra: int) -> Image:
        header = self._header
        header = header._replace(padded_payload_size=header.padded_payload_size + extra)
        return Image(_IMAGE.pack(*header) + self.stored[_IMAGE.size :] + bytes(extra))


@dataclass(frozen=True)
class Fatbin:
    """One container of images, with its extent in the data that it was read from."""

    start: int
    size: int
    images: Sequence[Image]


def split(data: bytes) -> Iterator[Fatbin]:
    """Yields the fatbins of a file or section, which follow each other with zeros between."""
    position = 0
    while position < len(data):
        if not data[position]:
            chunk = data[position : position + 4096]
            position += len(chunk) - len(chunk.lstrip(b"\0"))
            continue
        header = data[position : position + _CONTAINER.size]
        if len(header) < _CONTAINER.size or not header.startswith(MAGIC):
            raise Damaged(f"there is no fatbin at offset {position} of its device code")
        _, version, header_size, size = _CONTAINER.unpack(header)
        if (version, header_size) != (1, _CONTAINER.size):
            raise Damaged(f"a fatbin has the unknown version {version}.{header_size}")
        end = position + header_size + size
        if end > len(data):
            raise Damaged(f"a fatbin is cut short by {end - len(data):,} bytes")
        yield Fatbin(position, end - position, list(_images(data, position + header_size, end)))
        position = end


def _images(data: bytes, position: int, end: int) -> Iterator[Image]:
    while position < end:
        header = position + _IMAGE.size <= end and _Header(*_IMAGE.unpack_from(data, position))
        size = header.size + header.padded_payload_size if header else 0
        if not header or header.size < _IMAGE.size or position + size > end:
            raise Damaged("an image does not fit in its fatbin")
        yield Image(data[position : position + size])
        position += size


def join(images: Sequence[Image], least_size: int = 0) -> bytes:
    """Returns a fatbin. Any slack goes into its last image, so that readers find the next one."""
    slack = max(least_size - _CONTAINER.size - sum(len(each.stored) for each in images), 0)
    stored = b"".join(each.stored for each in [*images[:-1], images[-1].padded(slack)])
    return _CONTAINER.pack(MAGIC, 1, _CONTAINER.size, len(stored)) + stored
