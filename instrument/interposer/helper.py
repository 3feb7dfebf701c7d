"""Serves a run's processes, which ask for instrumented code. See docs/no-rebuild.md.

The helper is a fork of `instrument run`, and forks again for each request. So a crash costs one
kernel its checks and no more, and the program's environment has no bearing on the tools'.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import os
import signal
import socket
import socketserver
import struct
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from instrument.interposer import libraries
from instrument.pipeline.recipe import Recipe
from instrument.plugin.tool import Pass
from instrument.support import process
from instrument.support.errors import InstrumentError

if TYPE_CHECKING:
    from instrument.interposer.lifting import Lifting

MAX_PART_BYTES = 1 << 30
MAX_SECONDS = 600
_CREDENTIALS = struct.Struct("3i")  # a process, a user and a group


@dataclass(frozen=True)
class Interposing:
    """This is what a command needs to run under the interposer."""

    environment: dict[str, str]
    gaps: Callable[[], list[str]]
    """This says, after the run, why any process went without the tools."""


@contextlib.contextmanager
def interposing(
    plugins: Sequence[Pass], device: str, *, needs_driver: bool = False, keep: Path | None = None
) -> Iterator[Interposing]:
    preloaded = [libraries.preloaded(device)]
    if needs_driver and device == "cpu":
        preloaded.append(libraries.driver_stand_in())
    name = f"instrument-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
        with _Server(name, Recipe(list(plugins), device), keep, log) as server:
            is_running = stack.enter_context(process.forked(server.serve_forever))

        def gaps() -> list[str]:
            log.seek(0)
            said = log.read().decode(errors="replace").splitlines()
            return said if is_running() else [*said, "the helper process ended early"]

        paths = [_without_separators(each, stack) for each in preloaded]
        environment = {
            "INSTRUMENT_HELPER": name,
            "LD_PRELOAD": " ".join([os.environ.get("LD_PRELOAD", ""), *paths]).strip(),
            # AddressSanitizer otherwise refuses to start behind any other library.
            "ASAN_OPTIONS": f"verify_asan_link_order=0:{os.environ.get('ASAN_OPTIONS', '')}",
        }
        yield Interposing(environment, gaps)


def _without_separators(path: Path, stack: contextlib.ExitStack) -> str:
    """Names a file for LD_PRELOAD, which cannot quote a space or a colon."""
    if not {" ", ":"} & {*str(path)}:
        return str(path)
    return f"/proc/{os.getpid()}/fd/{stack.enter_context(path.open('rb')).fileno()}"


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = socket.SOMAXCONN

    def __init__(self, name: str, recipe: Recipe, keep: Path | None, log: IO[bytes]) -> None:
        super().__init__(f"\0{name}", _Handler)
        self.recipe, self.keep, self.log = recipe, keep, log

    @functools.cached_property
    def tools(self) -> tuple[Path, Lifting] | InstrumentError:
        from instrument.interposer.lifting import Lifting  # many runs never ask

        try:
            library = libraries.interposer(self.recipe)
            return library, Lifting(self.recipe, library, self.keep)
        except InstrumentError as error:
            return error

    def verify_request(self, request: Any, _: Any) -> bool:
        peer = request.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        # The tools are made ready here, so that every fork has them.
        return _CREDENTIALS.unpack(peer)[1] in (0, os.geteuid()) and bool(self.tools)

    def handle_error(self, *_: Any) -> None:
        """The process that asked reports the failure, as its kernel's reason."""


class _Handler(socketserver.StreamRequestHandler):
    server: _Server

    def handle(self) -> None:
        signal.alarm(MAX_SECONDS)
        gc.disable()  # this fork ends with its answer
        line, *parts = iter(self._read_part, b"")
        tools = self.server.tools
        if line.startswith(b"gap "):
            self.server.log.write(b" ".join(line.split()[1:]) + b"\n")
        elif isinstance(tools, InstrumentError):
            self.wfile.write(tools.cause.encode(errors="replace"))
        elif line == b"library":
            self.wfile.write(os.fsencode(tools[0]))
        elif line.startswith((b"probe ", b"report ")):
            self.wfile.write(os.fsencode(self._answer_python(*os.fsdecode(line).split(" ", 1))))
        else:
            from instrument.interposer.lifting import Request

            self.wfile.write(tools[1].answer(Request(**json.loads(os.fsdecode(line)), parts=parts)))

    def _answer_python(self, question: str, request: str) -> str:
        from instrument.interposer import excerpts, probes

        try:
            if question == "probe":
                return str(probes.probe(**json.loads(request)))
            return excerpts.excerpt(self.server.recipe.plugins, **json.loads(request))
        except InstrumentError as error:
            return error.cause

    def _read_part(self) -> bytes:
        return self.rfile.read(min(int.from_bytes(self.rfile.read(8), "little"), MAX_PART_BYTES))
