"""Lets tools export their bulk data."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from instrument.plugin import loading
from instrument.plugin.tool import Pass
from instrument.results.merging import Recording
from instrument.results.raw import Results
from instrument.support.errors import InstrumentError


def write_parquet(recording: Recording, given: Iterable[Pass], folder: Path) -> None:
    known = {plugin.name: plugin for plugin in given}
    plugins = [known.get(name) or loading.restore(each) for name, each in recording.tools.items()]
    writers = [each for each in plugins if type(each).write_parquet is not Pass.write_parquet]
    if not writers:
        raise InstrumentError(
            "these results hold nothing to export as Parquet", "run the program with --tool trace"
        )
    for plugin in writers:
        with loading.blaming(f"the export of {plugin.name}"):
            plugin.write_parquet(Results(plugin.name, recording), folder)
