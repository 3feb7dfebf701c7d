"""Starts clang before the rest of the package is loaded. The build finds its work in the cache."""

from __future__ import annotations

import contextlib
import threading

from instrument import platforms
from instrument.cc import nvcc_emulation, settings
from instrument.cc.arguments import Command
from instrument.pipeline.job import Job
from instrument.platforms.cuda import frontend
from instrument.platforms.cuda import lowering as nvidia
from instrument.support.errors import InstrumentError


def start(command: Command) -> None:
    if command.phase not in ("-c", "-link") or not command.sources:
        return
    device = settings.device()
    archs = settings.archs(command.archs, device)
    if not archs and device == "cpu":
        archs = [nvidia.DEFAULT_ARCH]
    flags = nvcc_emulation.without_toolkit(command.flags)
    job = Job(command.sources[0], platforms.find(device), flags, tuple(archs))
    # Unoptimised, the front end's work depends on the tools, which are not loaded yet.
    if archs and frontend.is_cuda(job) and flags.device_level:
        ready = frontend.as_relocatable(job) if flags.relocatable else job
        threading.Thread(target=_translate, args=[ready]).start()


def _translate(job: Job) -> None:
    with contextlib.suppress(InstrumentError, OSError):  # the build meets it again, and reports it
        frontend.device_ir(job, job.archs[0], for_tools=False)
