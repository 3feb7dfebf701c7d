"""The `synccheck` tool."""

from __future__ import annotations

import zlib
from functools import partial
from pathlib import Path

from instrument import Context, Site, Tool, ir

from .program import (
    around,
    ends_thread,
    i32,
    is_block_barrier,
    reached_from,
    sites_by_function,
)
from .returns import early_returns


class Synccheck(Tool):
    """Find barriers that only part of a block reaches, and warp operations with a wrong mask."""

    is_checker = True
    devices = ("gpu", "cpu")
    cuda = Path("synccheck.cu")
    cpp = Path("synccheck.cpp")

    def run(self, module: ir.Module, context: Context) -> None:
        sites = sites_by_function(module, context.sites)
        for site in context.sites:
            if site.kind == "warp" and "sync" in site.operation and not site.value:
                place = f"{site.location.file}:{site.location.line}" if site.location else "?"
                context.mark_incomplete(f"{place}: cannot read the mask of {site.operation}")
        # A kernel is checked whole or not at all, since its threads wait for each other's posts.
        kernels = {
            kernel: list(early_returns(kernel, sites[kernel]))
            for kernel in module.kernels
            if any(
                _is_checked(site) and self.selects(site)
                for function in reached_from(kernel, sites)
                for site in sites[function]
            )
        }
        if kernels:
            context.inside_guards(partial(_insert, context, sites, kernels))


def _is_checked(site: Site) -> bool:
    return is_block_barrier(site) or (site.kind == "warp" and site.value is not None)


def _insert(
    context: Context,
    sites: dict[ir.Function, list[Site]],
    kernels: dict[ir.Function, list[ir.Block]],
) -> None:
    for function, own in sites.items():
        matters = [site for site in own if _is_checked(site) or ends_thread(site)]
        if not matters or (function.is_kernel and function not in kernels):
            continue
        start = ir.Builder.at_start(function.blocks[0])
        posts = start.call(f"synccheck_{'enter' if function.is_kernel else 'posts'}", result=ir.PTR)
        for block in kernels.get(function, ()):
            ir.Builder.at_start(block).call("synccheck_return_early", [posts])
        for site in matters:
            if site.kind == "exit":
                with site.when_active() as builder:
                    builder.call("synccheck_exit", [posts, i32(site.operation != "ret")])
            elif site.kind == "barrier":
                _check_barrier(site, [posts, context.site_number(site, start)])
            else:
                _check_mask(site, [posts, context.site_number(site, start)])


def _check_barrier(site: Site, arguments: list[ir.Value]) -> None:
    words = site.operation.split(".")
    arguments = [*arguments, i32(words[0] == "bar" or "aligned" in words)]
    with around(site) as (first, second):
        first.call("synccheck_arrive", arguments)
        second.call("synccheck_depart", arguments)


def _check_mask(site: Site, arguments: list[ir.Value]) -> None:
    assert site.value
    # Lanes may meet from different lines, but only in the same kind of operation.
    operation = zlib.crc32(site.operation.partition(".")[0].encode()) >> 1
    with site.when_active() as builder:
        mask = site.value(builder)
        safe = builder.call("synccheck_warp", [*arguments, mask, i32(operation)], ir.I32)
    if not site.instruction.assembly:
        site.instruction.set_argument(int(site.operation.startswith("redux")), safe)
