"""Lets the runtime bring a warp's lanes together again, as the hardware does.

At `__activemask` a lane waits until the rest of its warp is waiting too, and then the lanes that
are furthest behind go on together. For that, each thread keeps its position as a list of numbers
that compare in program order: for each enclosing loop its header and trip count, then the call.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from instrument import ir
from instrument.analysis import roots
from instrument.analysis.calls import CallGraph, is_cold
from instrument.platforms.cpu import abi
from instrument.platforms.cpu.emitter import CpuEmitter
from instrument.platforms.cpu.polling import is_on_stack
from instrument.platforms.cpu.ptx_threads import active_lanes
from instrument.ptx.emitter import Word

_CONVERGE = abi.RUNTIME_PREFIX + "converge"
_WORD_BYTES = 4


def keep_volatile_shared_accesses_in_step(function: ir.Function) -> None:
    """Makes a warp's lanes meet at such accesses, as much older code relies on."""
    for access in reversed(list(function.instructions)):
        if access.opcode in ("load", "store") and "volatile" in access.flags:
            pointer = access.operands[-1]
            if any(_may_be_shared(function, root) for root in roots(function, pointer)):
                code = CpuEmitter.before(access)
                with code.when(code.is_shared(code.word(pointer))):
                    active_lanes(code)


def _may_be_shared(function: ir.Function, root: ir.Value) -> bool:
    if root.type != ir.PTR or not root.is_local:
        return root.type == abi.SHARED_POINTER
    source = function.definition(root)
    if not source:
        return not function.is_kernel
    if source.opcode == "load":  # in unoptimised code, any pointer passes through the stack
        return is_on_stack(source) or not function.is_kernel
    return source.is_call


def track_positions(calls: CallGraph) -> None:
    converging = calls.reaching(lambda function: _CONVERGE in calls.mentions[function])
    numbers = itertools.count(1)
    for function in filter(converging.__contains__, calls.callees):
        points = [
            call
            for call in function.instructions
            if call.is_call and (call.callee == _CONVERGE or calls.may_call(call, converging))
        ]
        # Counting trips for the sake of a cold call would slow the loops that never make it.
        if frequent := [point for point in points if not is_cold(point)]:
            _track(function, points, frequent, numbers)


def _track(
    function: ir.Function,
    points: list[ir.Instruction],
    frequent: list[ir.Instruction],
    numbers: Iterator[int],
) -> None:
    flow = ir.ControlFlow(function)
    counted = {loop for point in frequent for loop in flow.loops_around(point.block)}
    code = CpuEmitter(ir.Builder.at_start(flow.entry))
    base = code.get(abi.POSITION_END)

    def slot(code: CpuEmitter, index: int) -> ir.Value:
        return code.builder.offset(base.value, index * _WORD_BYTES)

    def store(code: CpuEmitter, index: int, word: Word) -> None:
        code.builder.store(word.value, slot(code, index))

    store(code, 0, code.integer(0))
    tracked = set(points)
    for block in flow.order:
        loops = [loop for loop in flow.loops_around(block) if loop in counted]
        level = 2 * len(loops)
        if loops and loops[0].header is block:
            code = CpuEmitter(ir.Builder.at_start(block))
            header = code.integer(next(numbers))
            last, trips = (
                code.word(code.builder.load(ir.I32, slot(code, level - back))) for back in (2, 1)
            )
            store(code, level - 2, header)
            store(code, level - 1, last.compare("eq", header).choose(trips + 1, 0))
            store(code, level, code.integer(0))
        for point in filter(tracked.__contains__, block.instructions):
            code = CpuEmitter.before(point)
            store(code, level, code.integer(next(numbers)))
            code.set(abi.POSITION_END, code.word(slot(code, level + 1)))
            CpuEmitter(ir.Builder.after(point)).set(abi.POSITION_END, base)
