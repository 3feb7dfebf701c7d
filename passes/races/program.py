"""What both tools need to know of a module and of its barriers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from instrument import Site, ir


def i32(number: int) -> ir.Value:
    return ir.Value.integer(ir.I32, number)


def sites_by_function(module: ir.Module, sites: Sequence[Site]) -> dict[ir.Function, list[Site]]:
    found: dict[ir.Function, list[Site]] = {function: [] for function in module.definitions}
    for site in sites:
        found[site.function].append(site)
    return found


def is_fence(site: Site) -> bool:
    """Returns whether it is a fence that orders ordinary accesses for other threads."""
    return site.kind == "fence" and site.scope not in ("none", "thread") and not site.barrier


@contextmanager
def around(site: Site) -> Iterator[tuple[ir.Builder, ir.Builder]]:
    """Gives builders before and after a site, for only the threads that execute it."""
    before = site.before()
    predicate = site.predicate(before) if site.predicate else None
    with before.when(predicate) as first, site.after().when(predicate) as second:
        yield first, second
