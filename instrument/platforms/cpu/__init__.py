"""The CPU device: NVPTX IR compiled to native code. See docs/cpu-device.md."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from instrument import ir
from instrument.ir import llvm
from instrument.pipeline.job import Job
from instrument.pipeline.target import DeviceCode, Package, Target
from instrument.platforms.cpu.retarget import TRIPLE, make_native
from instrument.platforms.cuda.lowering import arch_number
from instrument.support.errors import InstrumentError
from instrument.toolchain import Toolchain, native

__all__ = ["CpuTarget"]

_LEVEL_3_FEATURES = {"+avx2", "+bmi", "+bmi2", "+f16c", "+fma", "+lzcnt", "+movbe"}


class CpuTarget(Target):
    device = "cpu"

    def package(self, code: Sequence[DeviceCode], symbol: str, job: Job) -> Package:
        newest = max(code, key=lambda each: arch_number(each.arch))
        machine = _machine()
        optimise = job.flags.device_level > 0
        module = ir.Module(newest.text)
        make_native(
            module,
            symbol,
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
        return Package(llvm.emit_object(text, machine, 2 if optimise else 0))

    def cuda_runtime(self, toolchain: Toolchain) -> Path:
        return native.runtime_library(toolchain, "cpu")


def _machine() -> llvm.Machine:
    """A standard level and not this very processor, so that an executable can move."""
    this = llvm.host_machine()
    if not this.triple.startswith("x86_64"):
        raise InstrumentError(
            f"the CPU device needs an x86-64 processor, and this is {this.triple}"
        )
    is_recent = set(this.features.split(",")) >= _LEVEL_3_FEATURES
    return llvm.Machine(TRIPLE, "x86-64-v3" if is_recent else "x86-64-v2")
