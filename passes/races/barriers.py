"""Describes the barriers that not all of a block need come to, and that may not wait.

These are named barriers, `mbarrier` objects and a cluster's barrier. racecheck treats each as a
flag, which an arrival writes and a wait reads.
"""

from __future__ import annotations

from instrument import Site

from .accesses import Detail, ordering_of


def signals(site: Site) -> bool:
    """Returns whether it arrives, or is a copy that completes an `mbarrier` once it is done."""
    arrives = site.role in ("sync", "arrive", "complete") and not site.is_block_barrier
    return arrives or _is_copy(site)


def waits(site: Site) -> bool:
    return site.role in ("sync", "wait") and not site.is_block_barrier


def _is_copy(site: Site) -> bool:
    return site.kind != "read" and site.completion == "mbarrier"


def detail_of(site: Site) -> Detail:
    """Returns its order and scope.

    Programs arrive at another block's `mbarrier`, and wait for such arrivals, with the default
    scope of a block, which GPUs honour.
    """
    detail = Detail.RELEASES | Detail.NARROW if _is_copy(site) else ordering_of(site)
    if site.in_cluster or (waits(site) and site.barrier == "mbarrier"):
        detail |= Detail.REACHES_CLUSTER
    return detail | Detail.CLUSTER_BARRIER if site.barrier == "cluster" else detail
