"""What differs between vendors when sites are found. A module's triple chooses its dialect."""

from __future__ import annotations

from functools import cached_property

from instrument import ir
from instrument.analysis import address_spaces
from instrument.analysis.generic_pointers import GenericPointers
from instrument.analysis.spaces import Spaces
from instrument.dialects import (
    amdgcn_assembly,
    amdgcn_intrinsics,
    clusters,
    core,
    device_runtime,
    mangling,
    opencl,
    ptx_sites,
    spirv,
)
from instrument.dialects.core import Sites
from instrument.sites import Site, Space
from instrument.support.names import demangle

_ALLOCATORS = ("malloc", "__nv_aligned_device_malloc")


class Dialect:
    """A dialect turns one module's calls into sites. This base knows only LLVM's intrinsics."""

    def __init__(self, module: ir.Module) -> None:
        self.module = module

    def spaces(self, function: ir.Function) -> Spaces:
        return Spaces(function)

    def is_hidden(self, function: ir.Function, pointer: ir.Value) -> bool:
        """Returns whether it leads to the runtime's own data, such as thread ids."""
        return False

    def place(self, site: Site, pointer: ir.Value, spaces: Spaces) -> None:
        """Fills in the space of a site whose instruction names none."""
        site.space = spaces.of(pointer)

    def intrinsic(self, call: ir.Instruction, callee: str) -> Sites:
        yield from core.memory_intrinsic(call, callee)

    def assembly(self, call: ir.Instruction, code: ir.InlineAssembly) -> Sites:
        if code.template.strip():
            raise core.Undecodable(" ".join(code.template.split())[:80])
        yield from ()

    def call(self, call: ir.Instruction, callee: str) -> Sites:
        """Yields the sites of any call but an intrinsic's. An indirect one has no `callee`."""
        yield from core.by_value_arguments(call)
        name = demangle(callee) or "indirect"
        yield Site("call", call, name, is_allocation=callee in _ALLOCATORS), None


class NvvmDialect(Dialect):
    """NVIDIA's dialect has NVVM's intrinsics and inline PTX."""

    @cached_property
    def _mapping_functions(self) -> set[ir.Function]:
        functions = self.module.definitions
        return {each for each in functions if any("mapa" in i.text for i in each.instructions)}

    def place(self, site: Site, pointer: ir.Value, spaces: Spaces) -> None:
        super().place(site, pointer, spaces)
        may_be_mapped = site.space == "generic" and site.function in self._mapping_functions
        if may_be_mapped and clusters.is_mapped(site.function, pointer):
            clusters.mark(site)

    def intrinsic(self, call: ir.Instruction, callee: str) -> Sites:
        if callee.startswith("llvm.nvvm."):
            return ptx_sites.intrinsic(call, callee)
        return super().intrinsic(call, callee)

    def assembly(self, call: ir.Instruction, code: ir.InlineAssembly) -> Sites:
        return ptx_sites.assembly(call, code)

    def call(self, call: ir.Instruction, callee: str) -> Sites:
        if device_runtime.makes_unseen_accesses(callee):
            raise core.Undecodable(callee.replace(device_runtime.PREFIX, "cuda"))
        if not callee.startswith("__nvvm_reflect"):
            yield from super().call(call, callee)


class OpenClDialect(Dialect):
    """OpenCL's dialect takes each function that is only declared for a builtin."""

    def is_hidden(self, function: ir.Function, pointer: ir.Value) -> bool:
        return spirv.is_builtin_variable(ir.decompose(function, pointer).base.name)

    def call(self, call: ir.Instruction, callee: str) -> Sites:
        function = self.module.function(callee)
        if not function or not function.is_declaration:
            return super().call(call, callee)
        if mangling.split(callee)[0].startswith(spirv.PREFIX):
            return spirv.builtin(call, callee)
        return opencl.builtin(call, callee)


class SpirDialect(OpenClDialect):
    """SPIR's dialect follows generic pointers across calls, as a CPU cannot tell their space."""

    def __init__(self, module: ir.Module) -> None:
        super().__init__(module)
        self._pointers = GenericPointers(module)

    def spaces(self, function: ir.Function) -> Spaces:
        return _WholeProgramSpaces(function, self._pointers)


class _WholeProgramSpaces(Spaces):
    def __init__(self, function: ir.Function, pointers: GenericPointers) -> None:
        super().__init__(function)
        self._pointers = pointers

    def of(self, pointer: ir.Value) -> Space:
        space = super().of(pointer)
        if space not in ("generic", "local"):
            return space
        found = self._pointers.space_of(self._function, pointer)
        return found if space == "generic" or found == "param" else space


class AmdgcnDialect(OpenClDialect):
    """AMD's dialect adds AMDGPU's intrinsics, assembly and libraries to OpenCL's builtins."""

    def is_hidden(self, function: ir.Function, pointer: ir.Value) -> bool:
        space = pointer.type.address_space if isinstance(pointer.type, ir.PointerType) else 0
        if space and space not in address_spaces.AMDGCN.names:  # it has no generic address
            raise core.Undecodable(f"a pointer into address space {space}")
        source = function.definition(ir.decompose(function, pointer).base)
        return bool(source and source.callee in amdgcn_intrinsics.SEGMENTS)

    def intrinsic(self, call: ir.Instruction, callee: str) -> Sites:
        if callee.startswith("llvm.amdgcn."):
            return amdgcn_intrinsics.intrinsic(call, callee)
        return super().intrinsic(call, callee)

    def assembly(self, call: ir.Instruction, code: ir.InlineAssembly) -> Sites:
        return amdgcn_assembly.assembly(call, code.template)

    def call(self, call: ir.Instruction, callee: str) -> Sites:
        if callee.startswith(amdgcn_intrinsics.LIBRARIES):
            return amdgcn_intrinsics.library_call(call, callee)
        return super().call(call, callee)


def dialect_of(module: ir.Module) -> Dialect:
    dialects = {"nvvm": NvvmDialect, "spir": SpirDialect, "amdgcn": AmdgcnDialect}
    return dialects[address_spaces.of(module).family](module)
