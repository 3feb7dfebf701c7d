"""Reads site tables, as binaries and results files hold them. See docs/formats.md."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from instrument.ir import Frame
from instrument.results.model import SiteInfo
from instrument.support.damage import DAMAGE, Damaged, must_be
from instrument.support.errors import InstrumentError

if TYPE_CHECKING:
    from instrument.binary.elf import Elf

FORMAT = 1
SECTION = ".instrument"
UNBUILT = "<no rebuild>"
"""This is the source of the unit that stands for the host code which we did not build."""
# Site tables did not always say which tools are checkers.
_FIRST_CHECKERS = ("memcheck", "initcheck", "racecheck", "synccheck")


@dataclass(frozen=True)
class EmbeddedTable:
    """The site table of one instrumented source, as it is read back from a binary."""

    source: str
    device: str
    tools: dict[str, dict[str, Any]]
    """The descriptions of the tools, by name."""
    sites: list[SiteInfo]


def tables_in(elf: Elf) -> Iterator[EmbeddedTable]:
    for section in elf.named(SECTION):
        for text in filter(None, elf.data(section).split(b"\0")):
            try:
                table = json.loads(text)
                sites = sites_of(table, "device") + sites_of(table, "host")
                source, device = must_be(str, table["source"]), must_be(str, table["device"])
                yield EmbeddedTable(source, device, tools_of(table), sites)
            except DAMAGE:
                raise Damaged("a site table is malformed") from None


def tools_of(table: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the tools' descriptions by name, in the form that `loading.restore` takes."""
    return {
        must_be(str, entry["name"]): {
            **{key: must_be(str, entry[key] or "") for key in ("name", "file", "digest")},
            "reports": entry["reports"],
            "keeps_files": bool(entry.get("keeps_files")),
            "is_checker": bool(entry.get("is_checker", entry["name"] in _FIRST_CHECKERS)),
            "options": {key: must_be(str, value) for key, value in entry["options"].items()},
        }
        for entry in table["tools"]
    }


def sites_of(table: dict[str, Any], side: str) -> list[SiteInfo]:
    if table["format"] > FORMAT:
        raise InstrumentError("the program was built by a newer gpu-instrument", "upgrade it here")
    frames = [frame_of(*frame) for frame in table["frames"]]
    sites = []
    for row in table[f"{side}_sites"]:
        stack = tuple(frames[index] for index in row["stack"])
        own = stack[row["own"]] if stack else Frame("", 0, 0, "")
        kind, space, operation = (must_be(str, row[key]) for key in ("kind", "space", "operation"))
        size = None if row["size"] is None else must_be(int, row["size"])
        kernel = must_be(str, table["kernels"][row["kernel"]])
        sites.append(SiteInfo(kind, space, size, operation, kernel, own.file, own.line, stack))
    return sites


def frame_of(file: object, line: object, column: object, function: object) -> Frame:
    position = must_be(int, line), must_be(int, column)
    return Frame(must_be(str, file), *position, must_be(str, function))
