"""The CPU device as a platform."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from instrument import ir
from instrument.ir import llvm
from instrument.pipeline.job import Job
from instrument.pipeline.unit import DeviceCode, Unit
from instrument.platforms import host_runtime
from instrument.platforms.cuda.lowering import arch_number
from instrument.platforms.cuda.platform import DEVICE_CODE, CudaPlatform
from instrument.support.errors import InstrumentError

_LEVEL_3_FEATURES = {"+avx2", "+bmi", "+bmi2", "+f16c", "+fma", "+lzcnt", "+movbe"}


class CpuPlatform(CudaPlatform):
    """The CPU device stands in for a GPU and its driver. Its image is a native object."""

    name = "cpu"
    is_emulated = True
    own_libraries = (*CudaPlatform.own_libraries, "-lcuda")

    def cuda_runtime(self) -> Path:
        return host_runtime.library("cpu")

    def package(self, unit: Unit) -> tuple[bytes, Sequence[str]]:
        return unit.lower(), ()

    def lower(self, code: Sequence[DeviceCode], job: Job) -> bytes:
        from instrument.platforms.cpu.retarget import TRIPLE, make_native  # slow to load

        newest = max(code, key=lambda each: arch_number(each.arch))
        machine = llvm.Machine(TRIPLE, _processor())
        optimise = job.flags.device_level > 0
        module = ir.Module(newest.text)
        make_native(
            module,
            DEVICE_CODE,
            architecture=arch_number(newest.arch),
            optimise=optimise,
            needs_avx2=machine.processor == "x86-64-v3",
            is_users=job.is_users,
        )
        text = str(module)
        job.keep("cpu.ll", text)
        if optimise:
            text = llvm.transform(text, machine, ["O2"], vectorize=True)
            job.keep("cpu.optimised.ll", text)
        return llvm.emit_object(text, machine, 2 if optimise else 0)


def _processor() -> str:
    """Returns a standard level and not this very processor, so that an executable can move."""
    this = llvm.host_machine()
    if not this.triple.startswith("x86_64"):
        raise InstrumentError(
            f"the CPU device needs an x86-64 processor, and this is {this.triple}"
        )
    is_recent = set(this.features.split(",")) >= _LEVEL_3_FEATURES
    return "x86-64-v3" if is_recent else "x86-64-v2"
