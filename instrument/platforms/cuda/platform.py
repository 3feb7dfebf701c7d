"""`DeviceBuild`'s steps for NVPTX, which both NVIDIA's GPUs and the CPU device take."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from instrument import ir
from instrument.dialects import device_runtime
from instrument.ir import llvm
from instrument.pipeline import linking
from instrument.pipeline.backend import Backend
from instrument.pipeline.job import Job
from instrument.platforms.cuda import frontend as cuda
from instrument.platforms.cuda import lowering as nvidia
from instrument.platforms.cuda.frontend import directives, leniency

_FLOATING_POINT_FLAGS = ("-fgpu-flush-denormals-to-zero", "-ffast-math")


class CudaBackend(Backend):
    runtime = "device.cu"

    def machine(self, arch: str) -> llvm.Machine:
        return nvidia.machine(arch)

    def hook_options(self, job: Job, arch: str) -> list[str]:
        return [flag for flag in job.flags.compiler if flag in _FLOATING_POINT_FLAGS]

    def hook_ir(
        self, job: Job, source: str, arch: str, options: Sequence[str], what: str
    ) -> cuda.Translation:
        translation = cuda.library_ir(job.toolchain, source, arch, options, what)
        module = ir.Module(translation.text)
        linking.adapt_libdevice(module, job)
        return replace(translation, text=str(module))

    def before_tools(self, module: ir.Module, job: Job, *, has_tools: bool) -> None:
        if has_tools:
            directives.refuse_block_sizes(module, "under a tool")
        linking.remove_reflect_definitions(module)
        linking.define_virtual_traps(module)
        device_runtime.define_allocation(module)
        device_runtime.stage_launches(module)

    def after_tools(self, module: ir.Module, job: Job) -> None:
        device_runtime.define_launches(module)

    def before_optimising(self, module: ir.Module) -> None:
        leniency.let_types_alias(module)

    def link(self, module: ir.Module, libraries: Sequence[str], job: Job, arch: str) -> ir.Module:
        return linking.link_libraries(module, libraries, job)

    def bind_state(self, module: ir.Module, job: Job, arch: str) -> ir.Module:
        return module  # it is in constant variables, which the host runtime fills in

    def check_defined(self, module: ir.Module, job: Job, elsewhere: Container[str]) -> None:
        linking.check_defined(module, job, elsewhere)
