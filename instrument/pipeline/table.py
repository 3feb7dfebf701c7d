"""The site table: what an object says about itself, embedded in it as JSON."""

from __future__ import annotations

import json
import os
from typing import Any

from instrument import ir
from instrument.job import Job
from instrument.names import demangle
from instrument.sites import Side, Site

FORMAT = 1


class Table:
    """The format is described in docs/formats.md."""

    def __init__(self, job: Job, device: str, tools: list[dict[str, Any]]) -> None:
        self._job = job
        self._device = device
        self._tools = tools
        self.sites: dict[Side, list[dict[str, Any]]] = {"device": [], "host": []}
        self.counters: list[list[tuple[str, int, int]]] = []
        """For each physical counter, what it adds to: a field, a site and a weight."""
        self.indexed_counters: list[str] = []
        """Fields for which every site has a counter, when the site is not known statically."""
        self.added_variables: dict[str, int] = {}
        self.added_kernels: list[str] = []
        self.recursive_kernels: set[str] = set()
        self.imports: list[str] = []
        """Variables of the hooks file that this module reaches through pointers."""
        self.is_hooks_file = False
        self.sends_messages = False
        self.hooked: set[str] = set()
        """The tools that found a site."""
        self.incomplete: list[str] = []
        self.data: dict[str, dict[str, Any]] = {}

    def add(self, site: Site) -> int:
        kernels = site.kernels if site.side == "device" else ()
        kernel = kernels[0] if len(kernels) == 1 else demangle(site.function.name)
        self.sites[site.side].append(
            {
                "kind": site.kind,
                "space": site.space,
                "size": site.size,
                "operation": site.operation,
                "kernel": kernel,
                "stack": site.stack,
                "own": site.stack.index(site.location) if site.location else 0,
            }
        )
        return len(self.sites[site.side]) - 1

    def place(self, site: Site) -> str:
        where = site.location
        if not where:
            return demangle(site.function.name)
        return f"{self._job.display(where.file)}:{where.line}"

    def encode(self) -> bytes:
        # Numbered here, and not in `add`, which the two sides' threads call at the same time.
        kernels: dict[str, int] = {}
        frames: dict[ir.Frame, int] = {}

        def numbered(site: dict[str, Any]) -> dict[str, Any]:
            return site | {
                "kernel": kernels.setdefault(site["kernel"], len(kernels)),
                "stack": [frames.setdefault(each, len(frames)) for each in site["stack"]],
            }

        sites = {side: list(map(numbered, added)) for side, added in self.sites.items()}
        content = {
            "format": FORMAT,
            "source": str(self._job.source),
            "directory": os.getcwd(),
            "device": self._device,
            "tools": self._tools,
            "kernels": list(kernels),
            "frames": [
                [self._job.display(f.file), f.line, f.column, demangle(f.function)] for f in frames
            ],
            "device_sites": sites["device"],
            "host_sites": sites["host"],
            "counters": self.counters,
            "indexed_counters": self.indexed_counters,
            "added_variables": self.added_variables,
            "added_kernels": self.added_kernels,
            "recursive_kernels": sorted(self.recursive_kernels),
            "imports": self.imports,
            "is_hooks_file": self.is_hooks_file,
            "sends_messages": self.sends_messages,
            "hooked": sorted(self.hooked),
            "incomplete": list(dict.fromkeys(self.incomplete)),
            "data": self.data,
        }
        return json.dumps(content, separators=(",", ":")).encode()
