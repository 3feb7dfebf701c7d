"""Makes the unit that stands for all the host code that we did not build."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import get_args

from instrument import ir
from instrument.pipeline.instrumenter import UNIT
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.table import Table
from instrument.platforms.cuda import lowering, units
from instrument.platforms.cuda.platform import cuda_platform
from instrument.plugin import codegen
from instrument.plugin.hooks import Hook
from instrument.plugin.tool import Pass, Tool, members
from instrument.results.site_table import UNBUILT
from instrument.sites import RUNTIME_KINDS, Kind, Site
from instrument.toolchain.flags import Flags

# A site needs an instruction. This one has no line, so no filter by place selects it.
_ANY_CODE = "define void @unbuilt() {\n  ret void\n}\n"
_AFTER_THE_UNIT = 102  # a constructor's priority


def host_unit(recipe: Recipe) -> units.FusedObject:
    """Returns an object that gives its process the recipe's tools, device and results file.

    It has one host site for each kind of event, whose hooks take all unbuilt calls.
    """
    job = Job(Path(UNBUILT), cuda_platform(recipe.device), Flags(), (lowering.DEFAULT_ARCH,))

    def make(table: Table) -> tuple[list[bytes], str]:
        table.directory = ""  # so that runs in all folders share one interposer
        entries = []
        for plugin in recipe.plugins_for("host"):
            for reason in _gaps(plugin):
                table.add_gap(f"{plugin.name} {reason}, which needs a build from source")
        for kind in ("call", *sorted(RUNTIME_KINDS)):
            site = _site(kind)
            head = f".long {get_args(Kind).index(kind)}, {table.add(site)}"
            entries.append(f"{head}, 0, 0; .quad 0")
            for plugin, hook in _hooks_at(site, recipe):
                table.hooked.add(plugin.name)
                symbol = codegen.hook_symbol(plugin, hook)
                entries.append(f"{head}, {int(hook.when == 'after')}, 0; .quad {symbol}")
        return [], _call_site(entries)

    return units.fuse(job, recipe, make, UNBUILT)


def _site(kind: Kind) -> Site:
    (function,) = ir.Module(_ANY_CODE).definitions
    (instruction,) = function.instructions
    return Site(kind, instruction, kind, "host", "host")


def _hooks_at(site: Site, recipe: Recipe) -> Iterator[tuple[Pass, Hook]]:
    for plugin in recipe.plugins_for("host"):
        if isinstance(plugin, Tool) and plugin.selects(site):
            yield from ((plugin, each) for each in members(plugin, Hook) if each.selector(site))


def _gaps(plugin: Pass) -> Iterator[str]:
    """Yields what a plugin would do to host code, and cannot do to a binary."""
    if type(plugin).run is not Tool.run and "host" in plugin.sides:
        yield "edits host code"
    if not isinstance(plugin, Tool):
        return
    unfiltered = replace(plugin, file="*", function="*")
    for hook in members(plugin, Hook):
        chosen = hook.selector.kinds if hook.selector.side == "host" else ()
        for site in filter(unfiltered.selects, map(_site, sorted(chosen))):
            if not hook.is_runtime_event:
                yield "hooks the host's memory accesses"
            elif not (hook.selector(site) and plugin.selects(site)):
                yield "chooses among the host's CUDA calls by their source"


def _call_site(entries: list[str]) -> str:
    """Defines a `CallSite`, of runtime/host/runtime.h, and registers it."""
    return f"""
        .section .data.rel.ro,"aw"
        .balign 8
        .Lcall: .quad {UNIT}, {len(entries)}
        {"; ".join(entries)}
        .text
        .Lregister_call: leaq .Lcall(%rip), %rdi
        jmp __instrument_register_unbuilt@PLT
        .section .init_array.{_AFTER_THE_UNIT:05},"aw",@init_array
        .balign 8
        .quad .Lregister_call
    """
