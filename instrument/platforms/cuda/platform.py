"""Defines the platforms that run CUDA: what both have in common, and NVIDIA's GPUs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from instrument import ir, platforms, toolchain
from instrument.dialects import device_runtime
from instrument.ir import llvm
from instrument.pipeline import linking
from instrument.pipeline.job import Job, Translation
from instrument.pipeline.platform import Platform
from instrument.pipeline.unit import DeviceCode, Foreign, Unit
from instrument.platforms.cuda import frontend, libdevice, lowering, nvlink, tensor_maps
from instrument.platforms.cuda.frontend import directives, leniency
from instrument.platforms.cuda.reconvergence import reconverge
from instrument.platforms.cuda.sdk import find_cuda
from instrument.ptx import anchors, syntax
from instrument.sites import Site
from instrument.toolchain import native
from instrument.toolchain.flags import FLUSH_TO_ZERO

if TYPE_CHECKING:
    from instrument.pipeline.request import Built, Request

DEVICE_CODE = "__instrument_device_code"
"""Host code registers the device code that it finds at this hidden symbol."""
_FROM_THE_DRIVER = ("vprintf", "malloc", "free", "__assertfail", "__nv_aligned_device_malloc")


class CudaPlatform(Platform):
    """A CUDA platform takes NVPTX IR, and we compile its programs' host code too."""

    device_runtime = "device.cu"
    # Lifted code names the headers of whichever toolkit built it, on whichever machine.
    header_parts = (
        *("/include/cccl/", "/include/crt/", "/targets/x86_64-linux/include/"),
        *("/usr/local/cuda/include/", "/nvidia/cu13/include/"),
    )
    header_mark = "cuda_runtime_api.h"
    assertion_function = "__assertfail"
    exit_intrinsic = "llvm.nvvm.exit"
    own_libraries: ClassVar[tuple[str, ...]] = ("-lcudart", "-lcudart_static")
    """A link leaves these out, since our objects carry what they define."""

    @abstractmethod
    def cuda_runtime(self) -> Path:
        """Returns the static library that defines the CUDA runtime API."""

    @abstractmethod
    def package(self, unit: Unit) -> tuple[bytes, Sequence[str]]:
        """Returns an object that defines `DEVICE_CODE`, and nvcc's names for its modules in it."""

    def libraries(self, flags: Sequence[str]) -> list[str]:
        """Returns the user's flags for the linker, with the folders of CUDA's libraries."""
        folders = find_cuda().library_directories
        given = [each for each in flags if each not in self.own_libraries]
        return given + [f"-L{folder}{end}" for folder in folders for end in ("", "/stubs")]

    def build(self, request: Request, output: Path) -> Built:
        from instrument.platforms.cuda.build import build

        return build(replace(request, device=self.name), output)

    def identity(self) -> str:
        cuda = find_cuda()
        return toolchain.identity(cuda.program("ptxas"), cuda.libdevice)

    def header_folders(self) -> Sequence[Path]:
        return find_cuda().include_directories

    def machine(self, arch: str) -> llvm.Machine:
        return lowering.machine(arch)

    def hook_options(self, job: Job, arch: str) -> list[str]:
        return [flag for flag in job.flags.compiler if flag in (FLUSH_TO_ZERO, "-ffast-math")]

    def hook_ir(
        self, job: Job, source: str, arch: str, options: Sequence[str], what: str
    ) -> Translation:
        translation = frontend.library_ir(source, arch, options, what)
        module = ir.Module(translation.text)
        libdevice.adapt(module, job)
        return replace(translation, text=str(module))

    def as_library(self, module: ir.Module) -> str:
        return libdevice.as_library(module)

    def read_foreign(self, files: Sequence[Path], arch: str, job: Job) -> Foreign:
        return nvlink.read_symbols(files, arch) if files else Foreign()

    def before_tools(self, module: ir.Module, job: Job, *, has_tools: bool) -> None:
        if has_tools:
            directives.refuse_block_sizes(module, "under a tool")
        libdevice.remove_reflect_definitions(module)
        super().before_tools(module, job, has_tools=has_tools)
        device_runtime.define_allocation(module)
        device_runtime.stage_launches(module)

    def link_sdk(self, module: ir.Module, job: Job) -> ir.Module:
        return libdevice.link(module, job)

    def reconverge(self, around: Iterable[Site], everything: Iterable[Site]) -> None:
        reconverge(around, everything)

    def before_optimising(self, module: ir.Module) -> None:
        leniency.let_types_alias(module)

    def after_tools(self, module: ir.Module, job: Job) -> None:
        device_runtime.define_launches(module)

    def ends_thread(self, instruction: ir.Instruction) -> bool | None:
        assembly = instruction.assembly
        if not assembly or "exit" not in assembly.template:
            return super().ends_thread(instruction)
        try:
            always = syntax.parse(assembly.template) == (syntax.Operation("exit", (), ()),)
        except syntax.PTXSyntaxError:
            return None
        return always or None

    def after_optimising(self, module: ir.Module) -> None:
        tensor_maps.keep_in_place(module)

    def check_defined(self, module: ir.Module, job: Job, elsewhere: Container[str]) -> None:
        missing = {
            name
            for name in linking.undefined(module)
            if not name.startswith(nvlink.DEVICE_RUNTIME)
            and name not in elsewhere
            and name not in _FROM_THE_DRIVER
        }
        mend = "define it with __device__; if it is in another file, compile both with -rdc=true"
        linking.refuse_uses(module, job, missing, mend)


class GpuPlatform(CudaPlatform):
    """This is an NVIDIA GPU, whose image is a fatbin."""

    name = "gpu"
    has_stack_limit = True

    def before_optimising(self, module: ir.Module) -> None:
        super().before_optimising(module)
        anchors.add(module)

    def cuda_runtime(self) -> Path:
        return find_cuda().library_directory / "libcudart_static.a"

    def lower(self, code: Sequence[DeviceCode], job: Job) -> bytes:
        return lowering.make_fatbin([lowering.lower(each, job) for each in code], job)

    def package(self, unit: Unit) -> tuple[bytes, Sequence[str]]:
        images = [lowering.lower(each, unit.job) for each in unit.code]
        fatbin = lowering.make_fatbin(images, unit.job)
        wrapped = native.embed(DEVICE_CODE, fatbin, frontend.FATBIN_SECTION, 8)
        return wrapped, images[0].foreign_modules


def cuda_platform(name: str) -> CudaPlatform:
    platform = platforms.find(name)
    assert isinstance(platform, CudaPlatform)
    return platform
