"""Reads the file that an instrumented process writes. The format is in docs/formats.md."""

from __future__ import annotations

import json
import os
import struct
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from instrument.ir import Frame
from instrument.results import folder
from instrument.results.model import SEVERITIES, Coverage, Finding, Process, Related, SiteInfo
from instrument.results.site_table import UNBUILT, frame_of, sites_of, tools_of
from instrument.support.damage import DAMAGE, must_be
from instrument.support.errors import InstrumentError

FORMAT = 1
MAX_LINE_BYTES = 1 << 28
_HEADER = struct.Struct("<IHBB")  # a message's site, type, words of payload and magic byte


@dataclass
class Journal:
    """The content of one results file: all that one process recorded."""

    file: Path
    process: Process = field(default_factory=Process)
    job: str = ""
    ranks: int = 0
    device: str = ""
    directories: set[str] = field(default_factory=set)
    """The folders in which its sources with relative paths were built."""
    tools: dict[str, dict[str, Any]] = field(default_factory=dict)
    sites: dict[int, SiteInfo] = field(default_factory=dict)
    counters: defaultdict[str, Counter[SiteInfo]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    records: defaultdict[int, list[tuple[SiteInfo, bytes]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    findings: dict[int, Finding] = field(default_factory=dict)
    access_kinds: dict[int, str] = field(default_factory=dict)
    """The kind of each finding's site, by the finding's number."""
    shown: list[Finding] = field(default_factory=list)
    """The findings that it printed on the stderr of `instrument run`."""
    suppressed: set[str] = field(default_factory=set)
    launches: list[tuple[Coverage, list[str]]] = field(default_factory=list)
    """The counts of launches, each with the tools that saw any of the kernel."""
    counts_launches: bool = True
    is_idle: bool = False
    """Whether it ended without having used a device."""
    reasons: list[str] = field(default_factory=list)
    kernels_without_lines: set[str] = field(default_factory=set)
    """The kernels of CUDA modules that have no line information."""


def _coverage(entry: dict[str, Any]) -> Coverage:
    launches, checked = must_be(int, entry["launches"]), must_be(int, entry["checked"])
    reason = must_be(str, entry["reason"]) or None
    kernel = must_be(str, entry["kernel"])
    return Coverage(kernel, launches, checked, reason, bool(entry["is_library"]))


@dataclass(frozen=True)
class _Module:
    table: dict[str, Any]
    device_sites: list[SiteInfo]
    by_number: dict[int, SiteInfo]


class Reader:
    """Reads results files into journals.

    With a `root`, relative source paths start there, and not where each was built.
    With `is_live`, the process has just written all that it has, and need not have ended.
    """

    def __init__(self, root: str = "", *, is_live: bool = False) -> None:
        self._root, self._is_live = root, is_live
        self._known_modules: dict[bytes, _Module] = {}  # the same in each of many ranks

    def read(self, file: Path, part: range | None = None) -> Journal:
        """Reads a file, or what happened while it grew by the bytes of `part`."""
        self._journal = journal = Journal(file)
        self._modules: list[_Module] = []
        self._has_header, self._write_error = False, ""
        is_running, number = folder.is_being_written(file), 0
        try:
            with file.open("rb") as lines:
                while not (part is not None and lines.tell() >= part.stop) and (
                    line := lines.readline(MAX_LINE_BYTES)
                ):
                    number += 1
                    if len(line) == MAX_LINE_BYTES:
                        raise InstrumentError(f"line {number} of {file} is longer than 256 MiB")
                    if line.strip() and not self._is_cut_short(line):
                        self._take(line)
                    if part is not None and lines.tell() == part.start:
                        self._forget_events()
        except OSError as error:
            raise InstrumentError(f"cannot read {file}: {error.strerror}") from None
        except DAMAGE:
            raise InstrumentError(
                f"{file} is damaged at line {number}, or is not a results file",
                "run the program again, or move this file away to report on any others",
            ) from None
        name = journal.process.name
        if not self._has_header:
            journal.reasons.append(f"{file.name} holds nothing; the disk may have been full")
        elif self._write_error:
            journal.reasons.append(f"{name} could not write all its results: {self._write_error}")
        elif journal.process.exit_code is None and not self._is_live:
            state = "is still running" if is_running else "did not end normally"
            journal.reasons.append(f"{name} {state}")
        return journal

    def _forget_events(self) -> None:
        """Keeps only what still holds: the modules, and the reasons that were no one kernel's."""
        journal = self._journal
        passing = {row.reason for row, _ in journal.launches}
        for module in self._modules:
            for facts in module.table.get("coverage", {}).values():
                passing.update(facts.get("gaps", ()))
        journal.reasons = [each for each in journal.reasons if each not in passing]
        events = journal.counters, journal.records, journal.findings, journal.suppressed
        for each in (*events, journal.launches, journal.shown):
            each.clear()

    def _is_cut_short(self, line: bytes) -> bool:
        """Whether this is half a line, as a killed process leaves, or zeros, as a crash does."""
        starts_well = line[:2] in (b'{"', b"{") or (self._has_header and not line.strip(b"\0"))
        return starts_well and not line.endswith(b"\n")

    def _take(self, line: bytes) -> None:
        journal = self._journal
        if self._has_header and line in self._known_modules:
            return self._take_module(self._known_modules[line])
        entry = json.loads(line.decode("utf-8-sig", errors="replace"))
        if "places" in entry:
            self._take_places(entry["places"])
        if not self._has_header:
            self._take_header(entry)
        elif "module" in entry:
            self._take_module(self._known_modules.setdefault(line, self._module(entry)))
        elif "counters" in entry:
            self._take_counters(self._modules[entry["counters"]], entry["values"], entry["indexed"])
        elif "host_counter" in entry:
            counter = journal.counters[entry["host_counter"]]
            for number, amount in entry["values"]:
                counter[journal.sites[number]] += must_be(int, amount)
        elif "records" in entry:
            self._take_records(bytes.fromhex(entry["records"]))
        elif "finding" in entry:
            journal.findings[entry["id"]] = finding = self._finding(entry["finding"])
            site = journal.sites.get(entry["finding"]["site"])
            journal.access_kinds[entry["id"]] = site.kind if site else ""
            if entry.get("is_shown"):
                journal.shown.append(finding)
        elif "suppressed" in entry:
            journal.suppressed.add(must_be(str, entry["suppressed"]))
        elif "launches" in entry:
            journal.launches.append((_coverage(entry), [*map(str, entry["seen_by"])]))
        elif "repeats" in entry:
            first = journal.findings[entry["repeats"]]
            journal.findings[entry["repeats"]] = replace(first, count=must_be(int, entry["count"]))
        elif "incomplete" in entry:
            journal.reasons.append(str(entry["incomplete"]))
        elif "signal" in entry:
            self._end(128 + must_be(int, entry["signal"]) % 128)
        else:
            self._end(must_be(int, entry["end"]) % 256)
            journal.is_idle = bool(entry.get("is_idle"))

    def _take_header(self, entry: dict[str, Any]) -> None:
        journal = self._journal
        if entry["format"] > FORMAT:
            raise InstrumentError(
                f"{journal.file} has format {entry['format']}, and this release reads {FORMAT}",
                "upgrade gpu-instrument",
            )
        journal.process = Process(
            pid=must_be(int, entry["pid"]),
            host=must_be(str, entry.get("host", "")),
            rank=must_be(int, entry["rank"]) if "rank" in entry else None,
            command=must_be(str, entry.get("command", "")),
            built=must_be(int, entry.get("built", 0)),
        )
        journal.job, journal.ranks = str(entry.get("job", "")), must_be(int, entry.get("ranks", 0))
        self._write_error = os.strerror(entry["write_error"]) if entry.get("write_error") else ""
        self._has_header = True

    def _end(self, status: int) -> None:
        process = self._journal.process
        self._journal.process = replace(process, exit_code=process.exit_code or status)

    def _rebased(self, file: object, table: dict[str, Any]) -> str:
        path = must_be(str, file)
        if not self._root or not path or os.path.isabs(path):
            return path
        return os.path.relpath(os.path.join(table.get("directory", ""), path), self._root)

    def _module(self, entry: dict[str, Any]) -> _Module:
        table = entry["module"]
        for frame in table["frames"]:
            frame[0] = self._rebased(frame[0], table)
        device_sites = sites_of(table, "device")
        by_number = dict(enumerate(device_sites, entry["device_base"]))
        by_number.update(enumerate(sites_of(table, "host"), entry["host_base"]))
        return _Module(table, device_sites, by_number)

    def _take_module(self, module: _Module) -> None:
        journal, table = self._journal, module.table
        self._modules.append(module)
        journal.sites.update(module.by_number)
        journal.device = str(table["device"])
        journal.counts_launches &= "coverage" in table and journal.device not in ("amd", "sycl")
        if journal.device in ("gpu", "cpu") and not any(s.line for s in module.device_sites):
            journal.kernels_without_lines.update(site.kernel for site in module.device_sites)
        journal.tools.update(tools_of(table))
        journal.reasons += map(str, table["incomplete"])
        source, directory = (must_be(str, table.get(key, "")) for key in ("source", "directory"))
        if os.path.isabs(directory) and not os.path.isabs(source):
            journal.directories.add(directory)
        if source == UNBUILT:
            source = journal.process.command.partition(" ")[0]
        if not journal.process.source and not table.get("is_hooks_file"):
            journal.process = replace(journal.process, source=self._rebased(source, table))

    @property
    def _first_built(self) -> dict[str, Any]:
        """This table says where relative paths start that are in no table themselves."""
        return next((each.table for each in self._modules if each.table.get("directory")), {})

    def _frames(self, frames: list[list[object]]) -> tuple[Frame, ...]:
        return tuple(
            frame_of(self._rebased(file, self._first_built), *rest) for file, *rest in frames
        )

    def _take_places(self, places: list[list[Any]]) -> None:
        """Takes the sites of calls from code that we did not build, which are in no table."""
        for number, kind, frames in places:
            stack = self._frames(frames)
            own = stack[0] if stack else Frame("", 0, 0, "")
            self._journal.sites[must_be(int, number)] = SiteInfo(
                must_be(str, kind), "host", 0, kind, own.function, own.file, own.line, stack
            )

    def _take_counters(self, module: _Module, values: list[int], indexed: list[list[int]]) -> None:
        counters, sites = self._journal.counters, module.device_sites
        fields = module.table["indexed_counters"]
        for uses, value in zip(module.table["counters"], values, strict=True):
            for name, site, weight in uses if value else ():
                counters[name][sites[site]] += must_be(int, weight) * must_be(int, value)
        for slot, value in indexed:
            counters[fields[slot % len(fields)]][sites[slot // len(fields)]] += must_be(int, value)

    def _take_records(self, data: bytes) -> None:
        journal, position = self._journal, 0
        while position < len(data):
            site, type, words, _ = _HEADER.unpack_from(data, position)
            start, position = position + 8, position + 8 + 8 * words
            if position > len(data):
                raise ValueError
            journal.records[type].append((journal.sites[site], data[start:position]))

    def _finding(self, entry: dict[str, Any]) -> Finding:
        if entry["severity"] not in SEVERITIES:
            raise ValueError
        sites = self._journal.sites
        site = sites.get(entry["site"])
        related = [(str(role), sites[n]) for role, n in entry["related"] if n in sites]
        callers = {role: self._frames(each) for role, each in entry.get("callers", {}).items()}
        return Finding(
            str(entry["tool"]),
            str(entry["kind"]),
            entry["severity"],
            str(entry["message"]),
            str(entry["kernel"]),
            site.file if site and self._root else self._rebased(entry["file"], self._first_built),
            must_be(int, entry["line"]),
            must_be(int, entry["count"]),
            site.stack if site else (),
            tuple(
                Related(role, s.file, s.line, s.stack, callers.get(role, ())) for role, s in related
            ),
            callers=self._frames(entry.get("own_callers", [])),
        )
