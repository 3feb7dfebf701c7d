"""One process's trace file, chunk by chunk. The format is in docs/trace.md."""

from __future__ import annotations

import json
import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from instrument import InstrumentError

FORMAT = 1
MAGIC = b"GPUTRACE"
KINDS = ("read", "write", "atomic")
SPACES = ("generic", "global", "shared", "local", "constant", "param", "host")
LISTED = 2
SHAPE = np.dtype(
    [
        *((name, "<u4") for name in ("site", "launch", "lanes")),
        *((name, "<i4") for name in ("stride", "pitch")),
        *((name, "u1") for name in ("width", "size", "space", "kind", "form", "has_sizes")),
        ("value_words", "u1"),
        ("unused", "V5"),
    ]
)
_HEADER = struct.Struct("<8sII")
_CHUNK = struct.Struct("<4Q")
_EVENTS, _ACCESSES = 1, 2
_MOST_WORDS = 1 << 27
_TEXTS = ("type", "file", "kernel", "memory", "operation", "reason")
_SMALL_NUMBERS = ("site", "launch", "event", "line")
_MEMBERS = {
    "site": ("site", "file", "line", "kernel"),
    "launch": (
        *("event", "site", "launch", "kernel", "shared_bytes", "stream"),
        *(f"{what}_{axis}" for what in ("grid", "block") for axis in "xyz"),
    ),
    "allocation": ("event", "site", "address", "size", "memory"),
    "free": ("event", "site", "address"),
    "copy": ("event", "site", "operation", "destination", "source", "size", "rows", "stream"),
    "dropped": ("reason", "count"),
    "incomplete": ("reason",),
}


@dataclass(frozen=True)
class Chunk:
    """The place of a run of records in a trace file."""

    offset: int
    words: int
    shapes: int
    rows: int
    checksum: int
    first_record: int


@dataclass(frozen=True)
class Records:
    """A chunk's contents. The first five arrays have an item for each record."""

    number: NDArray[np.uint64]
    shape: NDArray[np.intp]
    head: NDArray[np.uint64]
    address: NDArray[np.uint64]
    list_start: NDArray[np.int64]
    shapes: NDArray[np.void]
    lists: NDArray[np.uint64]

    def __getitem__(self, chosen: slice | NDArray[np.intp]) -> Records:
        own = ("number", "shape", "head", "address", "list_start")
        return replace(self, **{name: getattr(self, name)[chosen] for name in own})


class TraceFile:
    """A trace file. Opening it finds the events and chunks; `read` checks and decodes a chunk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pid = 0
        self.records = 0
        self._is_whole = False
        self.chunks: list[Chunk] = []
        self.events = defaultdict[str, list[dict[str, Any]]](list)
        with self._opened() as file:
            self.bytes = os.fstat(file.fileno()).st_size
            if self._read_header(file):
                self._find_chunks(file)

    @property
    def reasons(self) -> list[str]:
        reasons = [event["reason"] for event in self.events["incomplete"]]
        if not self._is_whole:
            reasons.append(f"the trace {self.path.name} is cut short")
        return reasons

    def read(self, chunk: Chunk) -> Records:
        with self._opened() as file:
            words = self._payload(file, chunk)
        rows_start = chunk.shapes * SHAPE.itemsize // 8
        lists_start = rows_start + 2 * chunk.rows
        shapes, lists = words[:rows_start].view(SHAPE), words[lists_start:]
        head, address = words[rows_start:lists_start].reshape(-1, 2).T
        shape = (head & np.uint64(0xFFFF)).astype(np.intp)
        lists_each = (shapes["form"] == LISTED) + shapes["has_sizes"] + shapes["value_words"]
        if (
            (shape >= chunk.shapes).any()
            or (shapes["space"] >= len(SPACES)).any()
            or (shapes["kind"] >= len(KINDS)).any()
            or (shapes["has_sizes"] > 1).any()
            or (shapes["value_words"] > 2).any()
            or not (shapes["width"].all() and shapes["lanes"].all())
        ):
            raise self._damage(chunk.offset)
        lengths = (np.bitwise_count(shapes["lanes"]).astype(np.int64) * lists_each)[shape]
        if lengths.sum() != len(lists):
            raise self._damage(chunk.offset)
        number = np.arange(chunk.first_record, chunk.first_record + chunk.rows, dtype=np.uint64)
        return Records(number, shape, head, address, lengths.cumsum() - lengths, shapes, lists)

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise InstrumentError(f"cannot read {self.path}: {error.strerror}") from None

    def _damage(self, offset: int) -> InstrumentError:
        return InstrumentError(f"the trace {self.path} is damaged in the chunk at byte {offset}")

    def _read_header(self, file: BinaryIO) -> bool:
        header = file.read(_HEADER.size)
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise InstrumentError(f"{self.path} is not a trace")
        if len(header) < _HEADER.size:
            return False
        _, version, self.pid = _HEADER.unpack(header)
        if version != FORMAT:
            raise InstrumentError(
                f"{self.path} has format {version}, and this release reads {FORMAT}",
                "upgrade gpu-instrument",
            )
        return True

    def _find_chunks(self, file: BinaryIO) -> None:
        """Finds the chunks, leaving out a last one that is not all there."""
        offset = _HEADER.size
        while offset + _CHUNK.size <= self.bytes:
            file.seek(offset)
            first, second, checksum, check = _CHUNK.unpack(file.read(_CHUNK.size))
            (words, type), (rows, shapes) = divmod(first, 1 << 32), divmod(second, 1 << 32)
            is_intact = (first + second + checksum + check + 1) % (1 << 64) == 0
            if not is_intact or not 4 * shapes + 2 * rows <= words <= _MOST_WORDS:
                raise self._damage(offset)
            chunk = Chunk(offset, words, shapes, rows, checksum, self.records)
            offset += _CHUNK.size + 8 * words
            if offset > self.bytes:
                return
            if type == _EVENTS:
                self._take_events(self._payload(file, chunk).tobytes(), chunk.offset)
            elif type == _ACCESSES and rows:
                self.chunks.append(chunk)
                self.records += rows

    def _payload(self, file: BinaryIO, chunk: Chunk) -> NDArray[np.uint64]:
        file.seek(chunk.offset + _CHUNK.size)
        data = file.read(8 * chunk.words)
        if len(data) != 8 * chunk.words:
            raise self._damage(chunk.offset)
        words: NDArray[np.uint64] = np.frombuffer(data, "<u8")
        if int(words.sum(dtype=np.uint64)) != chunk.checksum:
            raise self._damage(chunk.offset)
        return words

    def _take_events(self, text: bytes, offset: int) -> None:
        for line in filter(None, text.split(b"\n")):
            try:
                event = json.loads(line.decode(errors="replace"))
                own = {key: event[key] for key in ("type", *_MEMBERS.get(event["type"], ()))}
            except (ValueError, TypeError, KeyError, RecursionError):
                raise self._damage(offset) from None
            if not all(_is_valid(key, value) for key, value in own.items()):
                raise self._damage(offset)
            self.events[own["type"]].append(own)
            if own["type"] in ("launch", "end"):  # a process may go on after results were read
                self._is_whole = own["type"] == "end"


def _is_valid(key: str, value: object) -> bool:
    if key in _TEXTS:
        return isinstance(value, str) and not any("\ud800" <= each <= "\udfff" for each in value)
    return type(value) is int and 0 <= value < 1 << (32 if key in _SMALL_NUMBERS else 64)
