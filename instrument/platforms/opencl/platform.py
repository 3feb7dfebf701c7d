"""Defines OpenCL as a platform, and what SYCL shares with it."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

from instrument import ir
from instrument.ir import llvm
from instrument.pipeline import linking
from instrument.pipeline.job import Job, Translation
from instrument.pipeline.request import Built, Request
from instrument.pipeline.unit import DeviceCode
from instrument.platforms.opencl import lowering
from instrument.platforms.portable import state_buffer
from instrument.platforms.portable.platform import PortablePlatform

_CONVENTION = "spir_func"
# The driver optimises. LLVM's full pipeline would make types and intrinsics that SPIR-V lacks.
_TIDYING = (
    *("always_inliner", "sroa", "sccp", "simplify_cfg"),
    *("sroa", "sccp", "simplify_cfg", "aggressive_dce"),
)
_BUILTINS = ("llvm.", "_Z", "__", "printf")


class SpirPlatform(PortablePlatform):
    """A SPIR platform leaves most optimisation to the device's driver."""

    resolves_generic_pointers = False

    def machine(self, arch: str) -> llvm.Machine:
        return lowering.MACHINE

    def hook_options(self, job: Job, arch: str) -> list[str]:
        return ["--offload=spirv64"]

    def hook_ir(
        self, job: Job, source: str, arch: str, options: Sequence[str], what: str
    ) -> Translation:
        translation = super().hook_ir(job, source, arch, options, what)
        module = ir.Module(translation.text)
        for function in module.definitions:  # so that a site stays a constant
            if "noinline" not in function.attributes:
                function.attributes = [*function.attributes, "alwaysinline"]
        # It would say that the program is in two languages.
        module.metadata["!opencl.ocl.version"] = "!{}"
        return replace(translation, text=str(module))

    def optimisation(self, level: int) -> list[str]:
        return list(_TIDYING) if level else ["always_inliner"]

    def transform(self, module: ir.Module, arch: str, steps: Sequence[str]) -> ir.Module:
        _use_one_convention(module)
        return super().transform(module, arch, steps)

    def link(self, module: ir.Module, libraries: Sequence[str]) -> ir.Module:
        parts = [ir.Module(text) for text in libraries]
        for part in parts:
            part.retarget(module.triple, module.data_layout)
        return super().link(module, [str(part) for part in parts])


class OpenClPlatform(SpirPlatform):
    """This is any OpenCL device that takes SPIR-V."""

    name = "opencl"

    def build(self, request: Request, output: Path) -> Built:
        from instrument.platforms.opencl.build import build

        return build(request, output)

    def bind_state(self, module: ir.Module) -> None:
        state_buffer.pass_as_argument(module)

    def lower(self, code: Sequence[DeviceCode], job: Job) -> bytes:
        return lowering.lower(code[0].text, job)

    def check_defined(self, module: ir.Module, job: Job, elsewhere: Container[str]) -> None:
        missing = {f.name for f in module.functions if f.is_declaration}
        missing = {name for name in missing if not name.startswith(_BUILTINS)}
        missing |= {variable.name for variable in module.variables if variable.is_declaration}
        linking.refuse_uses(module, job, missing, "give every source of the program")


def _use_one_convention(module: ir.Module) -> None:
    """Gives every call SPIR's convention.

    Calls that passes add are in C's convention, and LLVM deletes a call that is mismatched.
    """
    ours = {f.name for f in module.functions if not f.is_kernel and f.name[:5] != "llvm."}
    for function in module.functions:
        prefix = function.signature.prefix
        if function.name in ours and _CONVENTION not in prefix:
            at = sum(word in _BEFORE_CONVENTION for word in prefix)
            prefix = (*prefix[:at], _CONVENTION, *(w for w in prefix[at:] if w != "fastcc"))
            function.set_signature(replace(function.signature, prefix=prefix))
        for call in function.instructions:
            if call.is_call and call.callee in ours and f" {_CONVENTION} " not in call.text:
                head, _, tail = call.text.replace(" fastcc ", " ", 1).partition(" call ")
                words = tail.split(" ")
                at = next(n for n, word in enumerate(words) if word not in _FAST_MATH)
                call.text = " ".join([head, "call", *words[:at], _CONVENTION, *words[at:]])


_BEFORE_CONVENTION = (
    *("private", "internal", "available_externally", "linkonce", "weak", "linkonce_odr"),
    *("weak_odr", "extern_weak", "external", "dso_local", "hidden", "protected"),
)
_FAST_MATH = ("fast", "nnan", "ninf", "nsz", "arcp", "contract", "afn", "reassoc")
