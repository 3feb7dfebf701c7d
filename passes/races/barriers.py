"""Describes the barriers that not all of a block need come to, and that may not wait.

These are named barriers, `mbarrier` objects and a cluster's barrier. racecheck treats each as a
flag, which an arrival writes and a wait reads.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from instrument import Site, ir

from .accesses import Detail, ordering_of
from .assembly import operands_of, value_of
from .program import is_block_barrier, is_cluster_barrier
from .roots import SHARED_SPACE


def signals(site: Site) -> bool:
    """Whether it arrives, or is a copy that completes an `mbarrier` once it is done."""
    return _is_copy(site) or bool(_words(site) & {"sync", "red", "arrive", "complete"})


def waits(site: Site) -> bool:
    return bool(_words(site) & {"sync", "red", "wait"})


def _is_copy(site: Site) -> bool:
    return site.kind in ("write", "atomic") and "mbarrier" in site.operation


def _words(site: Site) -> set[str]:
    if site.kind != "barrier" or is_block_barrier(site):
        return set()
    return set(re.split(r"[._]", site.operation))


def detail_of(site: Site) -> Detail:
    """Its order and scope.

    Programs arrive at another block's `mbarrier`, and wait for such arrivals, with the default
    scope of a block, which GPUs honour.
    """
    detail = Detail.RELEASES | Detail.NARROW if _is_copy(site) else ordering_of(site)
    if site.in_cluster or (waits(site) and "mbarrier" in site.operation):
        detail |= Detail.REACHES_CLUSTER
    return detail | Detail.CLUSTER_BARRIER if is_cluster_barrier(site) else detail


def identity_of(site: Site, siblings: Sequence[Site]) -> ir.Value | None:
    """A named barrier's number or an `mbarrier`'s address, if that can be read."""
    call = site.instruction
    if not call.assembly:
        pointers = [each for each in call.arguments if isinstance(each.type, ir.PointerType)]
        return next(iter(pointers or call.arguments), None)
    operands = operands_of(site, siblings)
    if "mbarrier" in site.operation:
        operands = [each.strip("[] ") for each in operands if each.startswith("[")][-1:]
    elif "red" in _words(site):
        operands = operands[1:]
    return value_of(call, operands[0]) if operands else None


def build_key(builder: ir.Builder, site: Site, identity: ir.Value) -> ir.Value:
    """An i32 that is the same however the barrier is addressed, and from whichever block."""
    is_generic = "mbarrier" in site.operation and "shared" not in site.operation
    if is_generic or identity.type == ir.PTR:
        identity = builder.convert(builder.convert(identity, ir.PTR), ir.PointerType(SHARED_SPACE))
    return builder.convert(identity, ir.I32)
