"""This package is `instrument-cc`, which stands in for nvcc, clang++ or icpx (docs/projects.md)."""

from __future__ import annotations

import gc
import os
import signal
import sys

from instrument.support import cache, console, process


def main() -> int:
    process.stop_on_signals(signal.SIGTERM, signal.SIGINT)
    return console.report_errors(_run)


def _run() -> int:
    # Most of our start-up is imports. They make no garbage, and need be compiled only once.
    if sys.dont_write_bytecode and not os.path.exists(str(__spec__.cached)):
        sys.pycache_prefix, sys.dont_write_bytecode = str(cache.directory("bytecode")), False
    gc.disable()
    from instrument.cc import arguments, prefetch, settings

    if settings.is_all_sycl() or arguments.asks_for_sycl(sys.argv[1:]):
        from instrument.cc import sycl

        gc.enable()
        return sycl.run(sys.argv[1:])
    command = arguments.parse(settings.with_standing_flags(sys.argv[1:]))
    if command.has("-ccbin"):
        settings.use_host_compiler(command.value("-ccbin"))
    prefetch.start(command)
    from instrument.cc import phases

    gc.freeze()
    gc.enable()
    return phases.run(command)
