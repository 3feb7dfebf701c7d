"""What a report says of a trace: its files, and a heat map of addresses over time."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from instrument import Picture, Results, Table

from .accesses import NOWHERE, Accesses, Timeline
from .file import SPACES, TraceFile
from .reader import find_files

_MOST_PICTURES = 4
_MOST_CHUNKS, _MOST_RECORDS = 192, 1 << 15  # so that a report takes a second at any size
_COLUMNS, _ROWS, _MOST_ALLOCATIONS = 96, 64, 16


def tables_and_pictures(results: Results) -> Iterator[Table | Picture]:
    files, missing = find_files(results)
    for reason in (*missing, *(reason for file in files for reason in file.reasons)):
        results.mark_incomplete(reason)
    rows = [
        (_shown(file.path), file.records, len(file.events["launch"]), file.bytes) for file in files
    ]
    yield Table(
        "Traces",
        ["file", "records", "launches", "bytes"],
        rows,
        caption="To export them: instrument report RESULTS --parquet FOLDER",
    )
    for file in sorted(files, key=lambda each: -each.records)[:_MOST_PICTURES]:
        if file.records:
            yield _heat_map(file, f" in process {file.pid}" * (len(files) > 1))


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _heat_map(file: TraceFile, suffix: str) -> Picture:
    timeline, columns = Timeline(file), min(_COLUMNS, file.records)
    column, space, allocation, address, seen = _sample(file, timeline, columns)
    numbers, counts = np.unique(allocation[allocation != NOWHERE], return_counts=True)
    busiest = sorted(numbers[np.argsort(-counts, kind="stable")[:_MOST_ALLOCATIONS]])
    sites = {each["site"]: each for each in file.events["site"]}

    labels: list[str] = []
    row = np.full(len(address), NOWHERE)
    for number in busiest:
        made, is_own = timeline.allocations[number].made, allocation == number
        band = -(-made["size"] // (_ROWS // len(busiest)))
        row[is_own] = len(labels) + (address[is_own] - np.uint64(made["address"])) // np.uint64(
            band
        )
        site = sites.get(made["site"])
        place = f" {Path(site['file']).name}:{site['line']}" if site else ""
        labels += (f"#{number}{place} +{offset:,}" for offset in range(0, made["size"], band))
    for number in np.unique(space[row == NOWHERE]):
        row[(row == NOWHERE) & (space == number)] = len(labels)
        label = f"{SPACES[number]} memory"
        labels.append(f"other {label}" if SPACES[number] in ("global", "host") else label)

    cells = np.zeros((len(labels), columns))
    np.add.at(cells, (row, column), 1)
    firsts = [-(-index * file.records // columns) for index in range(columns + 1)]
    cells *= np.diff(firsts) / np.maximum(seen, 1)
    is_estimate = seen.sum() < file.records
    return Picture(
        f"Addresses over time{suffix}",
        labels,
        [f"{first:,}" for first in firsts[:-1]],
        [[round(cell) or None for cell in cells_of_row] for cells_of_row in cells],
        row_title="allocation and offset",
        column_title="record",
        unit="accesses",
        caption=f"Estimated from {seen.sum():,} of {file.records:,} records."
        if is_estimate
        else "",
    )


def _sample(file: TraceFile, timeline: Timeline, columns: int) -> tuple[NDArray[np.int64], ...]:
    """Returns accesses' columns, spaces, allocations and addresses, and each column's records."""
    firsts = [chunk.first_record for chunk in file.chunks]
    spaced = np.searchsorted(firsts, np.linspace(0, file.records - 1, _MOST_CHUNKS), "right") - 1
    is_small = len(firsts) <= _MOST_CHUNKS or file.records <= _MOST_RECORDS
    chunks = file.chunks if is_small else [file.chunks[index] for index in np.unique(spaced)]
    share = _MOST_RECORDS / sum(chunk.rows for chunk in chunks)
    random, seen, parts = np.random.default_rng(0), np.zeros(columns, np.int64), []
    for records in map(file.read, chunks):
        # At random, since every Nth record might always be of the same site.
        count = len(records.number)
        some = records[np.sort(random.permutation(count)[: int(np.ceil(share * count))])]
        lanes, column = Accesses(some), some.number.astype(np.int64) * columns // file.records
        seen += np.bincount(column, minlength=columns)
        where = lanes.field("space"), lanes.allocation(timeline), lanes.address
        parts.append((lanes.spread(column), *where))
    return (*(np.concatenate(each) for each in zip(*parts, strict=True)), seen)
