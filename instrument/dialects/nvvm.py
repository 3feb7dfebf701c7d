"""Sites of NVVM's intrinsics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from instrument import ir
from instrument.dialects import clusters, core
from instrument.sites import Ordering, Scope, Site

_SCOPES: dict[str, Scope] = {
    "cta": "block",
    "cluster": "cluster",
    "gl": "device",
    "gpu": "device",
    "sys": "system",
}
_ORDERINGS: dict[str, Ordering] = {
    "volatile": "volatile",
    "relaxed": "relaxed",
    "acquire": "acquire",
    "release": "release",
    "acq_rel": "acq_rel",
    "sc": "seq_cst",
}
# What a barrier operation orders unless it says otherwise. The first word that stands here decides.
_BARRIER_ORDERINGS: dict[str, Ordering] = {
    **dict.fromkeys(("sync", "red"), "acq_rel"),
    **dict.fromkeys(("arrive", "arrive_drop"), "release"),
    **dict.fromkeys(("wait", "test_wait", "try_wait"), "acquire"),
    **dict.fromkeys(("expect_tx", "complete_tx"), "relaxed"),
}
MATRIX_ROWS = {"m8n8": 8, "m8n16": 8, "m16n8": 8, "m16n16": 16}
"""How many rows of 16 bytes a matrix of each shape has in memory."""
_WARP_OPERATIONS = ("shfl.", "vote.", "match.", "redux.", "bar.warp.sync", "elect.")
_BARRIERS = ("barrier", "bar.sync", "mbarrier.", "cp.async.mbarrier")
# They take a pointer, but neither read nor write through it.
_HARMLESS = (
    *("isspacep.", "mapa", "getctarank", "prefetch", "applypriority", "discard", "reflect"),
    *("ptr.", "move.", "internal.addrspace", "compiler.", "texsurf.handle"),
)
_TEXTURES = ("tex.", "tld4.", "suld.", "sust.")


def intrinsic(call: ir.Instruction, callee: str) -> Iterator[tuple[Site, ir.Value | None]]:
    name = callee.removeprefix("llvm.nvvm.")
    words = name.split(".")
    layout = call.function.module.layout
    if name.startswith(_WARP_OPERATIONS):
        site = Site("warp", call, name)
        if "sync" in words:
            site.value = core.operand(call, 1 if words[0] == "redux" else 0)
        yield site, None
    elif name.startswith(_BARRIERS):
        site = qualified(Site("barrier", call, name), _as_in_ptx(name))
        if words[:2] == ["barrier", "cta"] and "count" in words:
            site.value = core.operand(call, 1)
        if call.arguments and isinstance(call.arguments[0].type, ir.PointerType):
            own = core.pointer(call, 0)
            site.mbarrier = clusters.in_own_block(own) if site.in_cluster else own
        yield site, None
    elif words[0] in ("membar", "fence"):
        yield qualified(Site("fence", call, name), _as_in_ptx(name)), None
    elif name == "exit":
        yield Site("exit", call, name), None
    elif words[0] in ("ldg", "ldu"):
        site, address = core.access("read", call, 0, layout.store_size(call.type), words[0])
        site.alignment, site.result = call.arguments[1].as_int or 1, lambda _: call.value
        site.is_non_coherent = True
        yield site, address
    elif words[0] == "atomic":
        site, address = core.access("atomic", call, 0, layout.store_size(call.type), name)
        qualified(site, words).alignment = site.size or 1
        site.value, site.result = core.operand(call, len(call.arguments) - 1), lambda _: call.value
        yield site, address
    elif name.startswith(("cp.async.ca.", "cp.async.cg.")):
        yield from _asynchronous_copy(call, name, int(words[5]))
    elif words[0] in ("ldmatrix", "stmatrix") and not MATRIX_ROWS.keys().isdisjoint(words):
        site, address = core.access("read" if name[0] == "l" else "write", call, 0, 16, name)
        site.alignment, site.predicate = 16, lambda builder: supplies_matrix_row(builder, words)
        site.agreement = in_all_lanes
        yield site, address
    elif name.startswith(_TEXTURES) or (
        not name.startswith(_HARMLESS)
        and any(isinstance(argument.type, ir.PointerType) for argument in call.arguments)
    ):
        raise core.Undecodable(callee)


def _as_in_ptx(name: str) -> list[str]:
    """An intrinsic's name has a dot wherever PTX has `_` or `::`."""
    for spelling in ("expect_tx", "complete_tx"):
        name = name.replace(spelling.replace("_", "."), spelling)
    return name.replace("space.", "shared::").split(".")


def qualified(site: Site, words: Sequence[str]) -> Site:
    """The site, with the ordering and scope that an opcode and its modifiers state or imply."""
    if site.kind == "atomic":
        site.ordering, site.scope = "relaxed", "device"
    elif site.kind == "fence":  # a proxy fence orders one thread's own accesses
        site.ordering = "seq_cst" if words[0] == "membar" else "acq_rel"
        site.scope = "none" if "proxy" in words else "device"
    elif site.kind == "barrier":
        implied = (_BARRIER_ORDERINGS[word] for word in words if word in _BARRIER_ORDERINGS)
        site.ordering, site.scope = next(implied, "plain"), "block"
        site.in_cluster = "shared::cluster" in words
    for word in words:
        site.ordering = _ORDERINGS.get(word, site.ordering)
        site.scope = _SCOPES.get(word, site.scope)
    return site


def supplies_matrix_row(builder: ir.Builder, modifiers: list[str] | tuple[str, ...]) -> ir.Value:
    """One lane gives the address of each row that `ldmatrix` or `stmatrix` moves."""
    rows = next(MATRIX_ROWS[each] for each in modifiers if each in MATRIX_ROWS)
    matrices = 4 if "x4" in modifiers else 2 if "x2" in modifiers else 1
    lane = builder.call("llvm.nvvm.read.ptx.sreg.laneid", result=ir.I32)
    return builder.compare("ult", lane, rows * matrices)


def in_all_lanes(builder: ir.Builder, condition: ir.Value) -> ir.Value:
    """Whether it holds in the whole warp. There is no vote if it turns out to be a constant."""
    varies = builder.binary("xor", builder.call("llvm.is.constant.i1", [condition], ir.I1), 1)
    head = builder.block
    with builder.when(varies) as at:
        everyone = ir.Value.integer(ir.I32, -1)
        vote = at.call("llvm.nvvm.vote.all.sync", [everyone, condition], ir.I1)
    return builder.phi(ir.I1, [(vote, at.block), (condition, head)]).value


def _asynchronous_copy(
    call: ir.Instruction, name: str, size: int
) -> Iterator[tuple[Site, ir.Value]]:
    read, source = core.access("read", call, 1, size, name)
    write, destination = core.access("write", call, 0, size, name)
    read.alignment = write.alignment = size
    if len(call.arguments) > 2:  # only this many bytes are read; the rest are filled with zeros
        read.size, read.length = None, lambda builder: builder.convert(call.arguments[2], ir.I64)
        read.predicate = lambda builder: builder.compare("ne", call.arguments[2], 0)
    read.fallback = partial(core.fill_destination, read, write)
    yield read, source
    yield write, destination
