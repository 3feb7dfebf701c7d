"""Talks to the process that runs a session's code. runtime/repl/driver.cpp is the other half."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import selectors
import signal
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from instrument.support import process

Stream = Literal["stdout", "stderr"]
Writer = Callable[[Stream, str], None]
_INTERRUPTION = signal.SIGURG  # unlike SIGINT, it never kills, and `system` does not ignore it
_PATIENCE_SECONDS = 3
_SIGNAL_EVERY_SECONDS = 0.001
_CHUNK_BYTES = 1 << 16


class Lost(Exception):
    """The process has ended; `status` is as a shell would give it."""

    def __init__(self, cause: str, status: int) -> None:
        self.cause, self.status = cause, status


class Server:
    """The child process that holds the runtime, and loads a library for each step."""

    def __init__(self, driver: Path, results: Path) -> None:
        """Starts the process, which loads libraries from the driver's folder."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            environment = {"INSTRUMENT_RESULTS": str(results), "INSTRUMENT_RUN": "repl"}
            command = [driver, driver.parent]
            self._child = process.start_server(command, theirs.fileno(), environment)
        assert self._child.stdout and self._child.stderr
        self.kill = weakref.finalize(self, _kill, self._child, self._socket)
        self.pid = self._child.pid
        self.was_interrupted = False
        """Whether Ctrl-C came during the latest request."""
        self._reply = b""
        self._selector = selectors.PollSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        for stream, pipe in (("stdout", self._child.stdout), ("stderr", self._child.stderr)):
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            self._selector.register(pipe, selectors.EVENT_READ, (stream, decoder))

    def request(self, words: str, write: Writer) -> dict[str, Any]:
        """Sends a request, and returns the reply. What is printed meanwhile goes to `write`."""
        self._reply = b""
        try:
            with contextlib.suppress(OSError):  # waiting finds out why
                self._socket.sendall(f"{words}\n".encode(), socket.MSG_NOSIGNAL)
            if not self._wait(write, lambda: self._reply.endswith(b"\n")):
                raise self._loss()
        finally:
            if not self._reply.endswith(b"\n"):  # it would be taken for the next request's
                self._child.kill()
        reply: dict[str, Any] = json.loads(self._reply.decode(errors="replace"))
        return reply

    def finish(self, write: Writer) -> Lost | None:
        """Lets the process end as a program does, with destructors. Returns what went wrong."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._wait(write, lambda: False)
        loss = self._loss()
        return loss if loss.status else None

    def _wait(self, write: Writer, is_done: Callable[[], bool]) -> bool:
        """Waits for `is_done`. False if the process ended or outlasted Ctrl-C, or on a second."""
        with _noting_interruptions() as times:
            while not is_done() and self._child.poll() is None:
                if times:
                    if len(times) > 1 or time.monotonic() > times[0] + _PATIENCE_SECONDS:
                        break
                    self._child.send_signal(_INTERRUPTION)
                    time.sleep(_SIGNAL_EVERY_SECONDS)
                self._take(write, 0 if times else 0.1)
            for _ in range(16):  # more than a pipe holds; a thread of the session may never stop
                if not self._take(write, 0):
                    break
        self.was_interrupted = bool(times)
        return is_done()

    def _take(self, write: Writer, seconds: float) -> bool:
        ready = self._selector.select(seconds)
        for key, _ in ready:
            try:
                data = os.read(key.fd, _CHUNK_BYTES)
            except ConnectionError:
                data = b""
            if not data:
                self._selector.unregister(key.fileobj)
            elif key.data:
                stream, decoder = key.data
                write(stream, decoder.decode(data))
            else:
                self._reply += data
        return bool(ready)

    def _loss(self) -> Lost:
        status = self._child.poll()
        self.kill()
        if status is None:
            return Lost("could not be interrupted safely", 128 + signal.SIGINT)
        if status < 0:
            return Lost(f"ended the process: {signal.strsignal(-status)}", 128 - status)
        return Lost(f"ended the process with status {status}", status)


@contextlib.contextmanager
def _noting_interruptions() -> Iterator[list[float]]:
    """Collects the times of Ctrl-C, which as an exception could come halfway through a reply."""
    times: list[float] = []
    is_main = threading.current_thread() is threading.main_thread()
    is_ours = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, lambda *_: times.append(time.monotonic()))
    try:
        yield times
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _kill(child: process.Child, connection: socket.socket) -> None:
    child.kill()
    child.wait()
    connection.close()
    for pipe in filter(None, (child.stdout, child.stderr)):
        pipe.close()
