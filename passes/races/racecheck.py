"""The `racecheck` tool."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from instrument import Context, Site, Tool, demangle, ir
from instrument.analysis import SHARED_SPACE, CallGraph

from ..demand import Demand, Demands, Use
from ..undefined import drop_assumptions
from . import barriers, kernels
from .accesses import Access, Detail, can_race, ordering_of
from .flags import Flags
from .kernels import FunctionPlan, Needs
from .program import around, i32, is_fence, sites_by_function

# `Thread` in thread.h, whose last part only a kernel that uses clusters has.
_THREAD, _THREAD_IN_CLUSTER = (ir.ArrayType(n, ir.VectorType(4, ir.I32)) for n in (25, 29))
_ZERO = ir.Value.integer(ir.I64, 0)
_LAUNCH_BOUNDS = ('"nvvm.maxntid"', '"nvvm.reqntid"', '"nvvm.maxnreg"')


class Racecheck(Tool):
    """Find data races in shared and global memory, between lanes, warps and blocks."""

    shadow_mb: int = 0
    spare_mb: int = 1

    is_checker = True
    devices = ("gpu", "cpu")
    cuda = Path("racecheck.cu")
    cpp = Path("racecheck.cpp")

    def __post_init__(self) -> None:
        if min(self.shadow_mb, self.spare_mb) < 0:
            raise ValueError("shadow_mb and spare_mb cannot be negative")

    def run(self, module: ir.Module, context: Context) -> None:
        context.require_all_accesses()
        sites = sites_by_function(module, context.sites)
        codes = {function: self._plan_function(function, own) for function, own in sites.items()}
        functions = [
            code for code in codes.values() if not code.function.is_kernel and code.matters
        ]
        if kernels.uses_clusters(context.sites):
            for code in functions:
                code.needs |= Needs.CLUSTERS
        # A function is compiled once, so its sites have the same numbers in every kernel.
        common = [access for code in functions for access in code.checked]
        plans: dict[str, Any] = {}
        context.data[context.arch] = {"common": list(map(_describe, common)), "kernels": plans}
        instrumented, children, calls = [], module.child_kernels, CallGraph(module)
        for kernel in (codes[function] for function in module.kernels):
            reached = calls.reached_from(kernel.function, launches=False)
            callees = [code for code in functions if code.function in reached]
            if not any(code.checked for code in (kernel, *callees)):
                continue
            reason = kernels.unsupported_in([kernel, *callees])
            # A child reports itself as unchecked, unless it could be taken for the host's launch.
            if kernel.function in children:
                if kernels.launches(calls.symbols_reached(kernel.function, launches=False)):
                    reason = "is launched from the device and launches kernels itself"
                if reason:
                    name = demangle(kernel.function.name)
                    message = f"racecheck did not check {name}, which {reason}"
                    context.mark_incomplete(message, at=kernel.function)
            if reason:
                plans[kernel.function.name] = {"unsupported": reason}
                continue
            plan = plans[kernel.function.name] = kernels.plan_kernel(kernel, callees)
            plan["entry"] = kernel.sites[0].index
            plan["sites"] = list(map(_describe, kernel.checked))
            instrumented.append(kernel)
        demands = Demands(module, context.sites)
        for access in (*common, *(each for code in instrumented for each in code.checked)):
            access.demand = demands.of(access.site)
        if instrumented or module.is_lifted:
            context.add_kernels("racecheck_open", "racecheck_close")
        if instrumented:
            context.inside_guards(partial(_insert, context, functions, instrumented))
            context.defer(partial(drop_assumptions, module))

    def _plan_function(self, function: ir.Function, sites: list[Site]) -> FunctionPlan:
        flags = Flags(function, sites)
        accesses = [Access.of(site, flags) for site in sites if can_race(site)]
        return FunctionPlan(
            function, sites, accesses, [a for a in accesses if self.selects(a.site)]
        )


def _identify_barriers(codes: list[FunctionPlan]) -> None:
    """Tells barriers apart. If one of a kernel's cannot be, then all count as one."""
    unknown, is_shared = set(), False
    for code in codes:
        for site in code.sites:
            if (barriers.signals(site) or barriers.waits(site)) and site.barrier != "cluster":
                is_shared |= not code.function.is_kernel
                if not site.barrier_id:
                    unknown.add(code.function)
    for code in codes:
        code.tells_barriers_apart = not (code.function in unknown or (unknown and is_shared))


def _describe(access: Access) -> list[object]:
    """Returns its site, what it does, and the variable if that is known."""
    variable, name = access.root, ""
    if isinstance(variable, ir.Variable):
        is_shared = variable.address_space == SHARED_SPACE
        name = f"{'shared' if is_shared else 'device'} variable "
        name += f"'{demangle(variable.name).rpartition('::')[2]}'"
    return [access.site.index, access.description, name]


def _insert(
    context: Context, functions: list[FunctionPlan], instrumented: list[FunctionPlan]
) -> None:
    _identify_barriers([*functions, *instrumented])
    count = 0
    for code in functions:
        start = ir.Builder.at_start(code.function.blocks[0])
        _Calls(code, start.call("racecheck_current_thread", result=ir.PTR)).insert(count)
        count += len(code.checked)
    for code in instrumented:
        type = _THREAD_IN_CLUSTER if code.needs & Needs.CLUSTERS else _THREAD
        thread = ir.Builder.at_start(code.function.blocks[0]).alloca(type)
        start = ir.Builder.at_start(code.function.blocks[0])
        entry = context.site_number(code.sites[0], start)
        start.call("racecheck_enter", [thread, entry, i32(code.needs)])
        _Calls(code, thread).insert(count)
        # The checks always use up a full block's registers. Saying so spares ptxas a second run.
        if not any(each.startswith(_LAUNCH_BOUNDS) for each in code.function.attributes):
            code.function.attributes = [*code.function.attributes, '"nvvm.maxnreg"="64"']


class _Calls:
    """Puts racecheck's calls into one function."""

    def __init__(self, code: FunctionPlan, thread: ir.Value) -> None:
        self._code, self._thread, self._needs = code, thread, i32(code.needs)
        self._tracks_releases = bool(code.needs & (Needs.RELEASES | Needs.CALLS))

    def insert(self, first_number: int) -> None:
        code = self._code
        for number, access in enumerate(code.checked, first_number):
            self._check(access, number)
        for access in code.accesses if code.needs & Needs.CLOCKS else ():
            if access.writes_flag or access.reads_flag:
                self._signal_by(access)
        for site in code.sites:
            if site.ends_thread:
                with site.when_active() as builder:
                    self._call(builder, "exit", self._needs)
            elif site.is_block_barrier:
                number = code.barrier_numbers.get(site, 0)
                with around(site) as (first, second):
                    self._call(first, "arrive", self._needs, i32(number))
                    self._call(second, "depart", self._needs, i32(number))
            elif kernels.is_warp_barrier(site) and site.value:
                with site.when_active() as builder:
                    self._call(builder, "sync_lanes", site.value(builder))
            elif site.is_allocation:
                call = site.instruction
                self._call(site.after(), "allocate", call.value, call.arguments[0])
            elif self._tracks_releases:
                self._order_by(site)

    def _call(self, builder: ir.Builder, name: str, *arguments: ir.Value) -> None:
        builder.call(f"racecheck_{name}", [self._thread, *arguments])

    def _check(self, access: Access, number: int) -> None:
        site, detail = access.site, access.detail
        assert site.address
        if access.demand:
            self._check_wanted(access, access.demand, number)
            return
        with site.when_active() as builder:
            words = None
            if site.value and detail & Detail.HAS_VALUE and not access.is_atomic:
                words = _words(builder, site.value(builder))
            self._call(
                builder,
                "access",
                self._needs,
                ir.Value.integer(ir.I64, access.mark(number)),
                site.address(builder),
                site.build_size(builder),
                i32(detail if words else detail & ~int(Detail.HAS_VALUE)),
                *(words or (_ZERO, _ZERO)),
            )

    def _check_wanted(self, access: Access, demand: Demand, number: int) -> None:
        """Checks only the bytes of a load that the program asked for, and only if it did."""
        assert access.site.address
        mark = ir.Value.integer(ir.I64, access.mark(number))
        for use in (Use(access.site.instruction, demand.certain), *demand.uses):
            builder, predicate = ir.Builder.before(use.before), access.site.predicate
            with builder.when((predicate or use.condition)(builder)) as inner:
                address = access.site.address(inner)
                for offset, size in _aligned_runs(use.bytes):
                    place = inner.offset(address, offset), ir.Value.integer(ir.I64, size)
                    detail = i32(access.detail)
                    self._call(inner, "access", self._needs, mark, *place, detail, _ZERO, _ZERO)

    def _signal_by(self, access: Access) -> None:
        site, detail = access.site, i32(access.detail)
        assert site.address
        address, written = site.address(site.before()), _low_word(site.before(), site.value)
        with around(site) as (first, second):
            if access.writes_flag and self._tracks_releases:
                self._call(first, "write_flag", address, detail, written)
            if access.reads_flag:
                found = expected = _low_word(second, site.result)
                if access.compares and not site.instruction.assembly:
                    expected = _low_word(second, lambda _: site.instruction.operands[1])
                self._call(second, "read_flag", address, detail, found, written, expected)

    def _order_by(self, site: Site) -> None:
        if is_fence(site):
            with site.when_active() as builder:
                self._call(builder, "fence", i32(ordering_of(site)))
        if barriers.signals(site):
            with site.when_active() as builder:
                self._call_for_barrier(builder, "signal", site)
        if barriers.waits(site):
            with around(site) as (_, second):
                self._call_for_barrier(second, "wait", site)

    def _call_for_barrier(self, builder: ir.Builder, name: str, site: Site) -> None:
        identity = site.barrier_id if self._code.tells_barriers_apart else None
        key = identity(builder) if identity else i32(0)
        self._call(builder, name, i32(barriers.detail_of(site)), key)


def _aligned_runs(mask: int, start: int = 0, size: int = 32) -> list[tuple[int, int]]:
    """Returns a set of bytes as the fewest aligned ranges, each a start and a size."""
    part = mask >> start & (1 << size) - 1
    if part in (0, (1 << size) - 1):
        return [(start, size)] * bool(part)
    return [run for at in (0, size // 2) for run in _aligned_runs(mask, start + at, size // 2)]


def _words(builder: ir.Builder, value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """Builds a value's first 16 bytes, unless it is an aggregate or a vector of pointers."""
    type = builder.module.layout.resolve(value.type)
    has_pointers = isinstance(type, ir.VectorType) and isinstance(type.element, ir.PointerType)
    if has_pointers or isinstance(type, ir.StructType | ir.ArrayType):
        return None
    bits = builder.convert(builder.emit(f"freeze {value}", value.type), ir.IntType(128))
    return builder.convert(bits, ir.I64), builder.convert(builder.binary("lshr", bits, 64), ir.I64)


def _low_word(builder: ir.Builder, operand: Callable[[ir.Builder], ir.Value] | None) -> ir.Value:
    words = _words(builder, operand(builder)) if operand else None
    return words[0] if words else _ZERO
