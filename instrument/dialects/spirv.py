"""Sites of the `__spirv_` builtins, which is how SYCL spells SPIR-V's instructions."""

from __future__ import annotations

from instrument import ir
from instrument.dialects import core, mangling, opencl
from instrument.sites import Kind, Ordering, Scope, Site

PREFIX = "__spirv_"
_SUBGROUP = 3
_SCOPES: dict[int | None, Scope] = {0: "system", 1: "device", 2: "block", 3: "block", 4: "thread"}
_ORDERINGS: dict[int, Ordering] = {0: "relaxed", 2: "acquire", 4: "release", 8: "acq_rel"}
_ORDERING_BITS = 0x1E
_HARMLESS = ("GenericCastToPtr", "GenericPtrMemSemantics", "ocl_printf", "ocl_prefetch")
_OPAQUE = ("ImageRead", "ImageWrite", "ImageSample", "ReadPipe", "WritePipe")


def is_builtin_variable(name: str | None) -> bool:
    """Returns whether it is a builtin such as a work-item's id, whose reads are no accesses."""
    return (name or "").startswith(f"{PREFIX}BuiltIn")


def builtin(call: ir.Instruction, callee: str) -> core.Sites:
    name, arguments = mangling.split(callee)[0].removeprefix(PREFIX), call.arguments
    if name == "ControlBarrier":
        yield _group_operation(call, name), None
    elif name == "MemoryBarrier":
        scope = _SCOPES.get(arguments[0].as_int, "system")
        yield Site("fence", call, name, ordering=_ordering(arguments[1]), scope=scope), None
    elif name.startswith("Atomic"):
        yield _atomic(call, name)
    elif name.startswith(("ocl_vload", "ocl_vstore")):
        yield opencl.vector_access(call, name.removeprefix("ocl_"))
    elif name.startswith(_HARMLESS):
        return
    elif name.startswith("ocl_"):
        yield from opencl.builtin(call, name.removeprefix("ocl_"))
    elif name.startswith(_OPAQUE) or opencl.takes_pointer(call):
        raise core.Undecodable(PREFIX + name)
    elif name.startswith(("Group", "Subgroup")):
        yield _group_operation(call, name), None


def _group_operation(call: ir.Instruction, name: str) -> Site:
    if name.startswith("Subgroup") or call.arguments[0].as_int == _SUBGROUP:
        return Site("warp", call, name, scope="block")
    return core.barrier(call, name)


def _ordering(semantics: ir.Value) -> Ordering:
    bits = semantics.as_int
    return "seq_cst" if bits is None else _ORDERINGS.get(bits & _ORDERING_BITS, "seq_cst")


def _atomic(call: ir.Instruction, name: str) -> tuple[Site, ir.Value]:
    """Makes the site of an atomic, from its pointer, scope, one or two semantics, and values."""
    kinds: dict[str, Kind] = {"AtomicLoad": "read", "AtomicStore": "write"}
    kind = kinds.get(name, "write" if name == "AtomicFlagClear" else "atomic")
    position = 4 if name.startswith("AtomicCompareExchange") else 3
    has_value = len(call.arguments) > position
    type = ir.I32 if "Flag" in name else call.arguments[position].type if has_value else call.type
    size = call.function.module.layout.store_size(type)
    site, address = core.access(kind, call, 0, size, name)
    site.alignment, site.ordering = size, _ordering(call.arguments[2])
    site.scope = _SCOPES.get(call.arguments[1].as_int, "system")
    site.value = core.operand(call, position) if has_value else None
    if call.type == type:
        site.result = lambda _: call.value
    return site, address
