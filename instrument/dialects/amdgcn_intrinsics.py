"""Sites of AMDGPU's intrinsics, and of the functions in ROCm's device libraries."""

from __future__ import annotations

from instrument import ir
from instrument.dialects import core
from instrument.sites import Kind, Operand, Site

LIBRARIES = ("__ockl_", "__ocml_")
SEGMENTS = ("llvm.amdgcn.dispatch.ptr", "llvm.amdgcn.implicitarg.ptr", "llvm.amdgcn.queue.ptr")
"""They point at what the runtime says of a launch."""

_WARP_OPERATIONS = (
    *("ballot.", "icmp.", "fcmp.", "readlane", "readfirstlane", "writelane", "permlane"),
    *("ds.bpermute", "ds.permute", "ds.swizzle", "mov.dpp", "update.dpp"),
    *("wave.barrier", "wave.reduce.", "wave.shuffle"),
)
# LLVM gives these unknown effects so that they stay in place, but they access nothing.
_HARMLESS = (
    *("s.wait", "s.sleep", "s.nop", "s.setprio", "s.sethalt", "s.getreg", "s.setreg", "s.sendmsg"),
    *("s.memtime", "s.memrealtime", "s.incperflevel", "s.decperflevel", "s.ttracedata"),
    *("s.dcache.", "buffer.wbinvl1", "sched.", "iglp.", "unreachable"),
)
_BUFFER_KINDS: dict[str, Kind] = {"load": "read", "store": "write", "atomic": "atomic"}

_LIBRARY_WARP_OPERATIONS = ("__ockl_wf", "__ockl_readuplane", "__ockl_activelane")
_LIBRARY_BARRIERS = ("__ockl_wgred", "__ockl_grid_sync", "__ockl_multi_grid_sync", "__ockl_gws")
# As with CUDA's printf, the reads of its strings are not the program's.
_PRINTING = ("__ockl_printf_", "__ockl_fprintf_")
_WRITE_AN_INT = ("frexp", "remquo", "lgamma")
_WRITE_A_REAL = ("sincos", "sincospi", "modf", "fract")


def intrinsic(call: ir.Instruction, callee: str) -> core.Sites:
    name = callee.removeprefix("llvm.amdgcn.")
    if name.startswith(_WARP_OPERATIONS):
        yield Site("warp", call, name), None
    elif name == "s.barrier":
        yield core.barrier(call, name), None
    elif name == "endpgm":
        yield Site("exit", call, name), None
    elif name.startswith(("raw.buffer.", "raw.ptr.buffer.")) and ".format." not in name:
        yield from _buffer_access(call, name)
    elif name.startswith(("global.load.lds", "load.to.lds")):
        source, offset = core.pointer(call, 0), call.arguments[3]
        read = Site("read", call, name, size=call.arguments[2].as_int)
        read.address = lambda builder: builder.offset(source(builder), offset)
        yield read, call.arguments[0]
        yield _write_to_shared(call, name, offset), None
    elif name.startswith(("global.atomic.f", "flat.atomic.f")):
        site, address = core.access("atomic", call, 0, _size_of(call, call.type), name)
        site.alignment, site.ordering, site.scope = site.size or 1, "relaxed", "device"
        site.value, site.result = core.operand(call, 1), lambda _: call.value
        yield site, address
    elif name.startswith(("ds.append", "ds.consume")):
        # The wavefront adds its number of lanes, as if each added one.
        site, address = core.access("atomic", call, 0, 4, name)
        site.alignment, site.ordering, site.scope = 4, "relaxed", "block"
        yield site, address
    elif name.startswith("s.buffer.") or not (name.startswith(_HARMLESS) or _is_pure(call)):
        raise core.Undecodable(callee)


def library_call(call: ir.Instruction, callee: str) -> core.Sites:
    """Yields the sites of a call into ROCm's libraries, which are linked too late to be seen."""
    pointers = [n for n, each in enumerate(call.arguments) if isinstance(each.type, ir.PointerType)]
    function = callee.split("_")[3]
    if callee.startswith(_LIBRARY_WARP_OPERATIONS):
        yield Site("warp", call, callee), None
    elif callee.startswith(_LIBRARY_BARRIERS):
        yield core.barrier(call, callee, "block" if "wgred" in callee else "device"), None
    elif callee.startswith("__ocml_") and pointers and function in _WRITE_AN_INT + _WRITE_A_REAL:
        size = 4 if function in _WRITE_AN_INT else _size_of(call, call.type)
        yield core.access("write", call, pointers[0], size, callee)
    elif callee == "__ockl_atomic_add_noret_f32":
        site, address = core.access("atomic", call, 0, 4, callee)
        site.ordering, site.scope, site.value = "relaxed", "device", core.operand(call, 1)
        yield site, address
    elif pointers and not callee.startswith(_PRINTING):
        raise core.Undecodable(callee)


def _is_pure(call: ir.Instruction) -> bool:
    """Returns whether LLVM says that it accesses nothing, so a new intrinsic cannot pass unseen."""
    declared = call.function.module.function(call.callee)
    return declared is not None and any(
        word == "memory(none)" or word.startswith("memory(inaccessiblemem")
        for word in declared.attributes
    )


def _size_of(call: ir.Instruction, type: ir.Type) -> int:
    return call.function.module.layout.store_size(type)


def _buffer_access(call: ir.Instruction, name: str) -> core.Sites:
    words = name.partition("buffer.")[2].split(".")
    kind = _BUFFER_KINDS[words[0]]
    site = Site(kind, call, name, space="global")
    if words[:2] == ["load", "lds"]:
        site.size = call.arguments[2].as_int
        _locate(site, resource=0, checked=(3, 5), unchecked=4)
        yield site, None
        yield _write_to_shared(call, name, call.arguments[5]), None
        return
    resource = 2 if words[1] == "cmpswap" else int(kind != "read")
    site.size = _size_of(call, call.arguments[0].type if kind == "write" else call.type)
    _locate(site, resource, checked=(resource + 1,), unchecked=resource + 2)
    if kind != "read":
        site.value = core.operand(call, 0)
    if kind != "write":
        site.result = lambda _: call.value
    if kind == "atomic":
        site.ordering, site.scope = "relaxed", "device"
    yield site, None


def _locate(site: Site, resource: int, checked: tuple[int, ...], unchecked: int) -> None:
    """Sets a buffer access's address, from the positions of its descriptor and offsets.

    A descriptor holds a 48-bit base, a 16-bit stride and a 32-bit extent. The hardware drops an
    access whose checked offset is past the extent, which kernels use as a mask.
    """
    call = site.instruction

    def field(builder: ir.Builder, start: int, bits: int) -> ir.Value:
        whole = builder.convert(call.arguments[resource], ir.IntType(128))
        return builder.convert(builder.binary("lshr", whole, start), ir.IntType(bits))

    def offset(builder: ir.Builder, indices: tuple[int, ...]) -> ir.Value:
        total = ir.Value.integer(ir.I64, 0)
        for index in indices:
            total = builder.binary("add", total, builder.convert(call.arguments[index], ir.I64))
        return total

    def address(builder: ir.Builder) -> ir.Value:
        base = builder.convert(field(builder, 0, 48), ir.PTR)
        return builder.offset(base, offset(builder, (*checked, unchecked)))

    def is_made(builder: ir.Builder) -> ir.Value:
        extent = builder.convert(field(builder, 64, 32), ir.I64)
        is_inside = builder.compare("ult", offset(builder, checked), extent)
        # With a stride the extent is not in bytes, so no access is taken to be dropped.
        return builder.binary("or", is_inside, builder.compare("ne", field(builder, 48, 14), 0))

    site.address, site.predicate = address, is_made


def _write_to_shared(call: ir.Instruction, name: str, offset: ir.Value) -> Site:
    """Makes the site of a load into shared memory, where lanes fill consecutive words."""
    size = call.arguments[2].as_int or 0
    if size not in (1, 2, 4):
        raise core.Undecodable(name)
    base: Operand = core.pointer(call, 1)

    def address(builder: ir.Builder) -> ir.Value:
        every, lane = ir.Value.integer(ir.I32, -1), ir.Value.integer(ir.I32, 0)
        for half in ("lo", "hi"):
            lane = builder.call(f"llvm.amdgcn.mbcnt.{half}", [every, lane], ir.I32)
        return builder.offset(builder.offset(base(builder), offset), builder.binary("mul", lane, 4))

    return Site("write", call, name, space="shared", size=4, alignment=4, address=address)
