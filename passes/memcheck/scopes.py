"""Finds the accesses that may reach a local variable after its scope has ended."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from instrument import Site, ir

from .indices import closure
from .objects import Objects, sources

_START, _END = "llvm.lifetime.start", "llvm.lifetime.end"
_BULK = ("llvm.memcpy.", "llvm.memmove.", "llvm.memset.")


class LateUse(NamedTuple):
    slot: ir.Instruction
    access: ir.Instruction
    pointer: ir.Value


def late_uses(function: ir.Function) -> list[LateUse]:
    """The accesses that some path leads to from the end of their variable, and not by its start."""
    bits: dict[ir.Instruction, int] = {}
    markers: dict[ir.Instruction, tuple[int, bool]] = {}
    for each in function.instructions:
        if "@llvm.lifetime." in each.text and (slot := function.definition(each.arguments[-1])):
            bit = bits.setdefault(slot, 1 << len(bits))
            markers[each] = bit, (each.callee or "").startswith(_END)
    uses: dict[ir.Instruction, list[LateUse]] = {}
    for use in (use for slot in bits if slot.opcode == "alloca" for use in _uses(slot)):
        uses.setdefault(use.access, []).append(use)

    found: dict[LateUse, None] = {}
    ended_before = dict.fromkeys(function.blocks[: bool(uses)], 0)
    pending = dict.fromkeys(ended_before)
    while pending:
        del pending[block := next(iter(pending))]
        ended = ended_before[block]
        for each in block.instructions:
            if each in markers:
                bit, is_end = markers[each]
                ended = ended | bit if is_end else ended & ~bit
            elif each in uses:
                found |= {use: None for use in uses[each] if ended & bits[use.slot]}
        for after in block.successors:
            if after not in ended_before or ended & ~ended_before[after]:
                ended_before[after] = ended_before.get(after, 0) | ended
                pending[after] = None
    return list(found)


def _uses(slot: ir.Instruction) -> Iterator[LateUse]:
    function = slot.function

    def derived(pointer: ir.Value) -> Iterator[ir.Value]:
        return (user.value for user in function.users(pointer) if pointer in sources(user))

    for pointer in closure([slot.value], derived):
        for user in function.users(pointer):
            if user.opcode == "store":
                is_access = user.operands[1] == pointer
            else:
                is_access = user.opcode == "load" or (user.callee or "").startswith(_BULK)
            if is_access:
                yield LateUse(slot, user, pointer)


def watch_scopes(function: ir.Function, objects: Objects) -> list[tuple[Site, ir.Value]]:
    """Gives a site for each late use, and an i1 that says whether it really is late."""
    uses = late_uses(function)
    flags = {slot: _track(slot) for slot in dict.fromkeys(use.slot for use in uses)}
    watched = []
    for slot, access, pointer in uses:
        objects.keep_apart(function, slot.value)
        builder = ir.Builder.before(access)
        has_ended = builder.load(ir.I1, flags[slot])
        if slot.element_type and ir.decompose(function, pointer).base != slot.value:
            # It may be a pointer to something else this time.
            ends = (
                builder.convert(builder.convert(v, ir.PTR), ir.I64) for v in (pointer, slot.value)
            )
            size = function.module.layout.size(slot.element_type)
            is_inside = builder.compare("ult", builder.binary("sub", *ends), size)
            has_ended = builder.binary("and", has_ended, is_inside)
        watched.append((_site(access, pointer), has_ended))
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


def _site(access: ir.Instruction, pointer: ir.Value) -> Site:
    is_written = access.opcode == "store" or (access.is_call and access.arguments[0] == pointer)
    site = Site("write" if is_written else "read", access, access.opcode, space="local")
    if access.is_call:
        site.size, site.length = None, lambda builder: builder.convert(access.arguments[2], ir.I64)
    elif access.element_type:
        site.size = access.function.module.layout.store_size(access.element_type)
    return site
