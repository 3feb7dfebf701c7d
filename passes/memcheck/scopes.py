"""Finds the accesses that may reach a local variable after its scope has ended."""

from __future__ import annotations

from typing import NamedTuple

from instrument import Site, ir
from instrument.analysis import PointerAccess, flow_forward, uses_of

from .objects import Objects

_START, _END = "llvm.lifetime.start", "llvm.lifetime.end"


class LateUse(NamedTuple):
    """An access that may reach a stack slot whose lifetime has ended."""

    slot: ir.Instruction
    access: PointerAccess


def late_uses(function: ir.Function) -> list[LateUse]:
    """Returns the accesses that a path leads to from their variable's end, not by its start."""
    bits: dict[ir.Instruction, int] = {}
    markers: dict[ir.Instruction, tuple[int, bool]] = {}
    for each in function.instructions:
        if "@llvm.lifetime." in each.text and (slot := function.definition(each.arguments[-1])):
            bit = bits.setdefault(slot, 1 << len(bits))
            markers[each] = bit, (each.callee or "").startswith(_END)
    uses: dict[ir.Instruction, list[LateUse]] = {}
    for slot in (each for each in bits if each.opcode == "alloca"):
        for access in uses_of(function, slot.value).accesses:
            uses.setdefault(access.instruction, []).append(LateUse(slot, access))
    found: dict[LateUse, None] = {}

    def run(block: ir.Block, ended: int) -> int:
        for each in block.instructions:
            if each in markers:
                bit, is_end = markers[each]
                ended = ended | bit if is_end else ended & ~bit
            elif each in uses:
                found.update((use, None) for use in uses[each] if ended & bits[use.slot])
        return ended

    if uses:
        flow_forward(function, 0, run)
    return list(found)


def watch_scopes(function: ir.Function, objects: Objects) -> list[tuple[Site, ir.Value]]:
    """Gives a site for each late use, and an i1 that says whether it really is late."""
    uses = late_uses(function)
    flags = {slot: _track(slot) for slot in dict.fromkeys(use.slot for use in uses)}
    watched = []
    for slot, access in uses:
        objects.keep_apart(function, slot.value)
        builder, pointer = ir.Builder.before(access.instruction), access.pointer
        has_ended = builder.load(ir.I1, flags[slot])
        if slot.element_type and ir.decompose(function, pointer).base != slot.value:
            # It may be a pointer to something else this time.
            ends = (
                builder.convert(builder.convert(v, ir.PTR), ir.I64) for v in (pointer, slot.value)
            )
            size = function.module.layout.size(slot.element_type)
            is_inside = builder.compare("ult", builder.binary("sub", *ends), size)
            has_ended = builder.binary("and", has_ended, is_inside)
        watched.append((_site(access), has_ended))
    return watched


def _track(slot: ir.Instruction) -> ir.Value:
    """Makes a flag that says whether a variable's scope has ended."""
    function = slot.function
    start = ir.Builder.at_start(function.blocks[0])
    flag = start.alloca(ir.I1)
    start.store(ir.Value.integer(ir.I1, 0), flag)
    for marker in function.users(slot.value):
        if (callee := marker.callee or "").startswith((_START, _END)):
            ir.Builder.before(marker).store(ir.Value.integer(ir.I1, callee.startswith(_END)), flag)
    return flag


def _site(access: PointerAccess) -> Site:
    user = access.instruction
    site = Site("write" if access.is_write else "read", user, user.opcode, space="local")
    if user.is_call:
        site.size, site.length = None, lambda builder: builder.convert(user.arguments[2], ir.I64)
    else:
        site.size = access.size
    return site
