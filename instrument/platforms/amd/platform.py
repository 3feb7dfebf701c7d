"""Defines AMD's GPUs as a platform.

ROCm's libraries are linked only when the code is lowered. Until then a builtin is still a call,
which the dialect decodes as it does on other targets.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from pathlib import Path

from instrument import ir
from instrument.dialects.amdgcn_intrinsics import LIBRARIES
from instrument.ir import llvm
from instrument.ir.values import quote
from instrument.pipeline import linking
from instrument.pipeline.job import Job
from instrument.pipeline.request import Built, Request
from instrument.pipeline.unit import DeviceCode
from instrument.platforms.amd import frontend, lowering
from instrument.platforms.portable import state_buffer
from instrument.platforms.portable.platform import PortablePlatform

_OPENCL_BUILTINS = ("_Z", "__", "printf")
_FOR_HOST = "protected addrspace(4) externally_initialized constant"
_STATE = f"@{state_buffer.VARIABLE} = {_FOR_HOST} ptr addrspace(1) null, align 8"


def describe_to_host(module: ir.Module, table: bytes, recipe: bytes) -> None:
    """Adds the variables that runtime/amd/launcher.cpp looks for."""
    module.add_variable(_STATE)
    for name, text, place in (("table", table, ', section ".instrument"'), ("recipe", recipe, "")):
        content = f"[{len(text) + 1} x i8] c{quote(text + bytes(1))}"
        module.add_variable(f"@__instrument_{name} = {_FOR_HOST} {content}{place}")


class AmdPlatform(PortablePlatform):
    """This is an AMD GPU, whose image is a code object."""

    name = "amd"
    exit_intrinsic = "llvm.amdgcn.endpgm"

    def build(self, request: Request, output: Path) -> Built:
        from instrument.platforms.amd.build import build

        return build(request, output)

    def machine(self, arch: str) -> llvm.Machine:
        return lowering.machine(arch)

    def hook_options(self, job: Job, arch: str) -> list[str]:
        return frontend.hip_options(arch)

    def before_tools(self, module: ir.Module, job: Job, *, has_tools: bool) -> None:
        super().before_tools(module, job, has_tools=has_tools)
        if failure := module.function("__assert_fail"):
            # HIP's header defines it, but its accesses are no more the program's than CUDA's are.
            unhooked = module.clone(failure, "__instrument_assert_fail")
            module.replace_symbols({failure.name: unhooked.value.text})
            module.erase(failure)

    def bind_state(self, module: ir.Module) -> None:
        """Binds the state in constant memory, so that one scalar load serves a whole kernel."""
        module.add_variable(_STATE)
        module.add_function(
            f"define internal ptr addrspace(1) @{state_buffer.ACCESSOR}() alwaysinline {{\n"
            f"  %state = load ptr addrspace(1), ptr addrspace(4) @{state_buffer.VARIABLE}\n"
            "  ret ptr addrspace(1) %state\n}"
        )

    def check_defined(self, module: ir.Module, job: Job, elsewhere: Container[str]) -> None:
        known = (*LIBRARIES, *(() if job.language == frontend.HIP_SUFFIX else _OPENCL_BUILTINS))
        undefined = linking.undefined(module)
        missing = {n for n in undefined if module.variable(n) or not n.startswith(known)}
        linking.refuse_uses(module, job, missing, "a code object is built from one whole source")

    def lower(self, code: Sequence[DeviceCode], job: Job) -> bytes:
        return lowering.lower(ir.Module(code[0].text), job, code[0].arch)
