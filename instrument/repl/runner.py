"""Builds steps and runs them, for as long as one process lives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.repl import building, device_side
from instrument.repl.host_side import HostSide
from instrument.repl.server import Server
from instrument.repl.step import Output
from instrument.repl.storage import Home
from instrument.support.errors import InstrumentError
from instrument.support.names import demangle

_GRAPH_MAKERS = ("cudaStreamBeginCapture", "cudaGraphAdd")
_A_GRAPH = ""  # among the libraries whose kernels were launched


@dataclass(frozen=True)
class Ending:
    """How the run of one step ended, as the server says."""

    cause: str = ""
    """Why the step stopped early, if it did."""
    status: int = 0
    is_exit: bool = False
    value: str = ""
    kernel_failure: str = ""
    last_error: str = ""
    was_interrupted: bool = False
    gaps: Sequence[str] = field(default_factory=list)
    """Descriptions of what ran without a tool that is on."""


@dataclass(frozen=True, eq=False)
class _Library:
    origin: Path
    tools: list[str]
    may_be_in_graph: bool
    makes_pointers: bool
    """Whether it makes pointers to device functions."""
    calls_pointers: bool


class Runner:
    """Builds each step into a library, and has one server process load and run it."""

    def __init__(self, job: Job, device: str, folder: Path, results: Path) -> None:
        self._folder, self._stored = folder, 0
        building.build_driver(device, folder / "driver")
        self.server = Server(folder / "driver", results)
        self._joined: set[str] = set()  # the tools whose host code the process has
        self._libraries: dict[str, _Library] = {}
        self._has_graphs = False

    def join_tools(self, job: Job, recipe: Recipe, output: Output) -> None:
        if new := [each for each in recipe.plugins if each.name not in self._joined]:
            library = self._store(building.build_tools(job, Recipe(new, recipe.device)))
            self._joined.update(each.name for each in new)
            self._ask(f"join {library}", output)

    def run(
        self, job: Job, recipe: Recipe, host: HostSide, device_ir: str, output: Output
    ) -> Ending:
        homes: dict[str, Home] = {}
        if device_ir:
            device_ir, homes = device_side.prepare(device_ir, host)
        if homes and host.calls("cudaDeviceReset"):
            raise InstrumentError(
                "cudaDeviceReset would move device variables that this input's kernels use",
                "give it an input of its own",
            )
        addresses = {
            name: self._ask(f"address {home.symbol}", output)["address"]
            for name, home in homes.items()
        }
        host_ir = host.finish(self._stored)
        library = self._store(building.build_step(job, recipe, host_ir, device_ir, addresses))
        output.write("stderr", "".join(dict.fromkeys(job.messages)))
        self._has_graphs |= host.calls(*_GRAPH_MAKERS)
        self._libraries[library] = own = _Library(
            job.source,
            [each.name for each in recipe.plugins],
            self._has_graphs and bool(host.kernels),
            *device_side.function_pointers(device_ir),
        )
        reads_last_error = host.calls("cudaGetLastError", "cudaPeekAtLastError")
        reply = self.server.request(f"run {library} {reads_last_error:d}", output.write)
        if error := reply.get("error"):
            symbol = error.partition("undefined symbol: ")[2]
            cause = f"{demangle(symbol)} is used but not defined" if symbol else error
            raise InstrumentError(f"{job.source}: {cause}")
        gaps = list(self._gaps(reply.pop("launched"), own.tools))
        return Ending(**reply, was_interrupted=self.server.was_interrupted, gaps=gaps)

    def _gaps(self, launched: Sequence[str], tools: Sequence[str]) -> Iterator[str]:
        """Yields what ran without a tool: a pointer or graph keeps a kernel as it was built."""
        ran = [self._libraries[name] for name in launched if name in self._libraries]
        for each in self._libraries.values():
            if each in ran:
                what = "launched a kernel"
            elif each.may_be_in_graph and _A_GRAPH in launched:
                what = "launched a graph that may hold a kernel"
            elif each.makes_pointers and any(other.calls_pointers for other in ran):
                what = "may have called a device function"
            else:
                continue
            for tool in (name for name in tools if name not in each.tools):
                yield f"{what} which {each.origin} built without {tool}"

    def _store(self, library: bytes) -> str:
        self._stored += 1
        name = f"{self.server.pid}-{self._stored}.so"
        (self._folder / name).write_bytes(library)
        return name

    def _ask(self, words: str, output: Output) -> dict[str, Any]:
        reply = self.server.request(words, output.write)
        if self.server.was_interrupted:
            raise KeyboardInterrupt
        if "error" in reply:
            raise InstrumentError(f"the session could not prepare for this input: {reply['error']}")
        return reply
