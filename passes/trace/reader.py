"""Reads traces as Arrow batches, and exports them to Parquet. See docs/trace.md."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as parquet

from instrument import InstrumentError, Results

from . import tables
from .file import FORMAT, TraceFile

__all__ = ["Traces", "open_trace"]

# `warps` holds what `accesses` does, in another shape.
_EXPORTED = [name for name in tables.SCHEMAS if name != "warps"]
_RISING = ("record", "block", "address")


def open_trace(path: str | os.PathLike[str]) -> Traces:
    """Opens a results folder, with a trace for each process, or one `.trace` file."""
    if Path(path).is_file():
        return Traces([TraceFile(Path(path))])
    return Traces.of(Results.open(Path(path), "trace"))


class Traces:
    """The traces of all the processes of a run, as tables."""

    def __init__(self, files: Sequence[TraceFile], reasons: Sequence[str] = ()) -> None:
        self._files = files
        self.reasons = list(dict.fromkeys([*reasons, *(r for f in files for r in f.reasons)]))
        """Why it is incomplete."""
        self.dropped = Counter[str]()
        """The accesses that were left out, by cause."""
        for event in (event for file in files for event in file.events["dropped"]):
            self.dropped[event["reason"]] += event["count"]

    @staticmethod
    def of(results: Results) -> Traces:
        files, missing = find_files(results)
        return Traces(files, [*results.reasons, *missing])

    @property
    def complete(self) -> bool:
        return not self.reasons

    def batches(self, table: str = "accesses") -> pa.RecordBatchReader:
        """Returns a stream that holds one batch in memory at a time, and can be read once."""
        if table not in tables.SCHEMAS:
            known = ", ".join(tables.SCHEMAS)
            raise InstrumentError(f"a trace has no table {table!r}", f"choose from {known}")
        about = {"format": FORMAT, "complete": self.complete, "reasons": self.reasons}
        schema = tables.SCHEMAS[table].with_metadata({"instrument.trace": json.dumps(about)})
        return pa.RecordBatchReader.from_batches(schema, self._batches(table))

    def _batches(self, table: str) -> Iterator[pa.RecordBatch]:
        for process, file in enumerate(self._files):
            yield from tables.batches(table, file, process)

    def write_parquet(self, folder: str | os.PathLike[str]) -> None:
        """Writes `TABLE.parquet` for each table. No file is replaced until all are written."""
        folder = Path(folder)
        drafts = {name: folder / f".{name}.{os.getpid()}.tmp" for name in _EXPORTED}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                for name, draft in drafts.items():
                    self._write(name, draft)
                for name, draft in drafts.items():
                    draft.replace(folder / f"{name}.parquet")
            finally:
                for draft in drafts.values():
                    draft.unlink(missing_ok=True)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise InstrumentError(f"cannot write Parquet files in {folder}: {cause}") from None

    def _write(self, table: str, path: Path) -> None:
        schema = self.batches(table).schema
        rising = [name for name in schema.names if name in _RISING]
        with parquet.ParquetWriter(
            path,
            schema,
            compression="zstd",
            use_dictionary=[name for name in schema.names if name not in rising],
            column_encoding=dict.fromkeys(rising, "DELTA_BINARY_PACKED"),
        ) as writer:
            for batch in self._batches(table):
                writer.write_batch(batch)


def find_files(results: Results) -> tuple[list[TraceFile], list[str]]:
    """Returns the files that are there, and a reason for each that is not."""
    paths = {each.file("trace"): each.pid for each in results.processes}
    missing = [f"process {pid} left no trace" for path, pid in paths.items() if not path.exists()]
    return [TraceFile(path) for path in paths if path.exists()], missing
