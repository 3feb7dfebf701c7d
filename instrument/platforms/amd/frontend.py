"""Translates HIP device code and OpenCL C for AMD GPUs, through clang."""

from __future__ import annotations

import os
from dataclasses import replace

from instrument.pipeline.job import Job, Translation
from instrument.platforms.amd import lowering, sdk
from instrument.platforms.opencl import frontend as opencl
from instrument.support import process
from instrument.support.errors import InstrumentError
from instrument.toolchain import RUNTIME
from instrument.toolchain.clang import find_clang

HIP_SUFFIX = ".hip"
_INCLUDE = RUNTIME / "amd" / "include"


def with_headers(job: Job) -> Job:
    """Names HIP's headers as the system's, so that their lines are not taken for the user's."""
    folders = [_INCLUDE, sdk.hip_headers()] if job.language == HIP_SUFFIX else []
    flags = (*job.flags.compiler, *(f"-isystem{folder}" for folder in folders))
    return replace(job, flags=replace(job.flags, compiler=flags))


def device_ir(job: Job, arch: str) -> Translation:
    """Translates the source of a job from `with_headers`."""
    if job.language == opencl.SUFFIX:
        target = [f"--target={lowering.TRIPLE}", f"-mcpu={arch}", *lowering.CLANG_OPTIONS]
        return opencl.device_ir(job, target)
    command = [*find_clang().command, "-xhip", "--offload-device-only", "-nogpuinc"]
    command += hip_options(arch)
    # Above -O0, clang marks as noinline only what the user did.
    command += ["-O2", "-Xclang", "-disable-llvm-passes", "-gline-tables-only"]
    command += ["-include", _INCLUDE / "hip" / "hip_runtime.h", *job.flags.compiler]
    command += [*job.flags.device, f"-fdebug-compilation-dir={os.getcwd()}"]
    try:
        command += ["-S", "-emit-llvm", job.source, "-o", "-"]
        finished = process.run_tool(command, f"compiling {job.source}")
    except process.ToolFailed as error:
        if any(each in error.output for each in ("identifier 'hip", "name 'hip", "'hip/")):
            raise InstrumentError(
                error.cause, "give only device code, as for hipRTC; hipcc compiles the host's"
            ) from None
        raise
    return Translation(finished.stdout, (), finished.stderr)


def hip_options(arch: str) -> list[str]:
    """Returns options that hooks take too. The macro is one that clang no longer defines."""
    lanes = f"-D__AMDGCN_WAVEFRONT_SIZE={lowering.LANES[arch]}"
    return [f"--offload-arch={arch}", *lowering.CLANG_OPTIONS, lanes]
