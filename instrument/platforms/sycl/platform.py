"""Defines SYCL as a platform. It takes a whole program's device code, as DPC++ links it."""

from __future__ import annotations

from collections.abc import Container, Sequence

from instrument import ir
from instrument.dialects import group_copies
from instrument.dialects.dialect import Dialect
from instrument.dialects.sycl import SyclDialect, mark_captures
from instrument.ir import downgrade, used_lists
from instrument.pipeline.job import Job
from instrument.pipeline.unit import DeviceCode
from instrument.platforms.opencl.platform import SpirPlatform
from instrument.platforms.portable import state_buffer
from instrument.platforms.sycl import debugging

AS_WRITTEN = "instrument-as-written"
"""This attribute marks the functions that we compiled: with lines, and not optimised."""

_VARIABLE = "__instrument_binding"  # a `Binding`, of runtime/sycl/launcher.cpp
_VIRTUAL = '"indirectly-callable"'
_HOST_ACCESS, _READ_AND_WRITE = 6147, 2  # a decoration of SPIR-V, and its operand


class SyclPlatform(SpirPlatform):
    """SYCL's image is IR, which DPC++ takes back and lowers itself."""

    name = "sycl"

    def __init__(self, owner: int = 0) -> None:
        """`owner` tells this program's device code from that of other libraries in a process."""
        self.owner = owner

    def dialect(self, module: ir.Module) -> Dialect:
        return SyclDialect(module)

    def before_tools(self, module: ir.Module, job: Job, *, has_tools: bool) -> None:
        downgrade.drop_lifetimes(module)
        if has_tools:
            _release_functions(module)
            group_copies.define(module, group_copies.SPIRV)
            mark_captures(module)
            debugging.prepare(module, job)
        super().before_tools(module, job, has_tools=has_tools)

    def bind_state(self, module: ir.Module) -> None:
        """Binds the state to a variable, since host code already knows the kernels' arguments."""
        decoration = module.metadata.add(
            f'!{{i32 {_HOST_ACCESS}, i32 {_READ_AND_WRITE}, !"{_VARIABLE}"}}'
        )
        # The only linkage that lets the runtime link two images which both have it.
        variable = module.add_variable(
            f"@{_VARIABLE} = linkonce_odr dso_local addrspace(1) global {{ i64, i64 }} "
            f"{{ i64 0, i64 {self.owner} }}, align 8, "
            f"!spirv.Decorations {module.metadata.add(f'!{{{decoration}}}')}"
        )
        for function in module.definitions:
            # DPC++ puts virtual functions in an image of their own, and links that at run time.
            if any(word.startswith(_VIRTUAL) for word in function.attributes):
                function.linkage = "weak_odr"
            calls = [each for each in function.instructions if each.callee == state_buffer.ACCESSOR]
            # A kernel with no hook reads it too, or it would pass for one that we never saw.
            if calls or function.is_kernel:
                builder = ir.Builder.at_start(function.blocks[0])
                volatile = "" if calls else "volatile "
                address = builder.emit(f"load {volatile}i64, {variable.value}, align 8", ir.I64)
                state = builder.convert(address, ir.PointerType(1))
                for call in calls:
                    call.replace_with(state)
        state_buffer.forget_accessor(module)

    def check_defined(self, module: ir.Module, job: Job, elsewhere: Container[str]) -> None:
        """Leaves this to DPC++, which knows what its runtime adds."""

    def lower(self, code: Sequence[DeviceCode], job: Job) -> bytes:
        module = ir.Module(code[0].text)
        debugging.finish(module, job)
        return downgrade.for_llvm_21(module).encode()


def _release_functions(module: ir.Module) -> None:
    """Takes functions off `llvm.used`.

    DPC++ lists them to draw them from archives. Once inlined, they would stay as dead copies.
    """
    helpers = {function.name for function in module.functions if not function.is_kernel}
    used_lists.release(module, helpers, ["llvm.used"])
