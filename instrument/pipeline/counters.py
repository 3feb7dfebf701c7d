"""Makes `Counters` cheap without making them inexact.

An `add` travels through the optimiser as a marker that costs nothing and can be neither dropped
nor merged. Afterwards, all constant adds in blocks that always run together share one physical
counter, and a counter inside a loop lives in a register until the loop ends.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from instrument import ir
from instrument.analysis import CallGraph
from instrument.pipeline.platform import Platform
from instrument.pipeline.table import Table
from instrument.plugin import codegen
from instrument.plugin.tool import Pass

_MARKER = "llvm.annotation.i64.p0"
_TAG = "ptr inttoptr (i64 4294967295 to ptr)"  # tells ours from the program's own annotations
_ONE = ir.Value.integer(ir.I64, 1)
_ZERO = ir.Value.integer(ir.I64, 0)


def _field_names(plugins: Sequence[Pass]) -> list[str]:
    return [name for plugin in plugins for name in codegen.counter_names(plugin)]


def define_markers(module: ir.Module, plugins: Sequence[Pass]) -> None:
    """Gives a body to the function through which each plugin's hooks count."""
    fields, first = len(_field_names(plugins)), 0
    for plugin in plugins:
        if module.function(symbol := codegen.count_symbol(plugin)):
            module.declare(_MARKER, ir.FunctionType(ir.I64, (ir.I64, ir.PTR, ir.PTR, ir.I32)))
            module.add_function(
                f"define internal void @{symbol}(i32 %field, i32 %site, i64 %amount) "
                "alwaysinline {\n"
                f"  %row = mul i32 %site, {fields}\n"
                f"  %column = add i32 %field, {first}\n"
                "  %slot = add i32 %row, %column\n"
                f"  %same = call i64 @{_MARKER}(i64 %amount, {_TAG}, ptr null, i32 %slot) nomerge\n"
                "  ret void\n}"
            )
        first += len(codegen.counter_names(plugin))


def lower(module: ir.Module, plugins: Sequence[Pass], table: Table, platform: Platform) -> bool:
    """Replaces the markers with calls into the device runtime. Returns whether there were any."""
    if not module.function(_MARKER):
        return False
    fields, exiting = _field_names(plugins), _functions_that_exit(module, platform)
    for function in module.definitions:
        if _MARKER in function.mentioned_symbols():
            _Lowering(function, fields, table, exiting, platform).run()
    return True


def _functions_that_exit(module: ir.Module, platform: Platform) -> set[str]:
    word = platform.exit_intrinsic.rpartition(".")[2]  # assembly spells it alike
    found = {
        function.name
        for function in module.definitions
        if word
        and word in str(function)
        and any(platform.ends_thread(i) is not False for i in function.instructions)
    }
    if not found:
        return found
    return {each.name for each in CallGraph(module).reaching(lambda each: each.name in found)}


@dataclass
class _Group:
    """A group holds the constant adds of blocks that run equally often, and the last of them."""

    last: ir.Instruction
    weights: Counter[int] = field(default_factory=Counter)


class _Lowering:
    """A lowering turns one function's markers into physical counters."""

    def __init__(
        self,
        function: ir.Function,
        fields: Sequence[str],
        table: Table,
        exiting: set[str],
        platform: Platform,
    ) -> None:
        self._exits = platform.ends_thread
        self._function, self._fields, self._table = function, fields, table
        self._runs_to_its_end = self._end_blocks_at_exits(exiting)
        self._flow = ir.ControlFlow(function)
        self._is_regular = self._runs_to_its_end and self._flow.is_reducible
        self._accumulators: dict[ir.Loop, dict[int, ir.Value]] = {}
        self._variable_counters: dict[int, int] = {}

    def _end_blocks_at_exits(self, exiting: set[str]) -> bool:
        """Shows `exit` in the control flow. Returns False if a thread can end within a block."""
        if self._function.name not in exiting:
            return True
        is_shown = True
        for instruction in self._function.instructions:
            if self._exits(instruction) and instruction.block and instruction.next:
                block = instruction.block
                block.split(instruction.next)
                ir.Builder(block).emit("unreachable")
            elif instruction.is_call and not instruction.assembly:
                is_shown &= bool(instruction.callee) and instruction.callee not in exiting
            else:
                is_shown &= self._exits(instruction) is False
        return is_shown

    def run(self) -> None:
        groups: dict[object, _Group] = {}
        leaders = self._equivalent_blocks()
        markers = [each for each in self._function.instructions if _is_marker(each)]
        for block in self._flow.order:
            for marker in filter(_is_marker, block.instructions):
                amount, slot = marker.arguments[0], marker.arguments[3]
                if slot.as_int is None:
                    self._table.indexed_counters = list(self._fields)
                    ir.Builder.before(marker).call("__instrument_add_indexed", [slot, amount])
                elif amount.as_int is None:
                    if slot.as_int not in self._variable_counters:
                        self._variable_counters[slot.as_int] = self._counter({slot.as_int: 1})
                    self._add(self._variable_counters[slot.as_int], amount, marker)
                elif amount.as_int:
                    key = leaders[block] if self._runs_to_its_end else marker
                    group = groups.setdefault(key, _Group(marker))
                    group.last = marker
                    group.weights[slot.as_int] += amount.as_int
        for group in groups.values():
            assert group.last.block
            place = _end_of(group.last.block) if self._runs_to_its_end else group.last
            self._add(self._counter(group.weights), _ONE, place)
        self._flush_accumulators()
        for marker in markers:
            marker.replace_with(marker.arguments[0])

    def _equivalent_blocks(self) -> dict[ir.Block, ir.Block]:
        """Maps each block to the first one that a thread runs exactly as often."""
        flow = self._flow
        leaders = {block: block for block in flow.order}
        for block in flow.order if self._is_regular else ():
            loop, later = flow.loop_of(block), flow.post_dominator(block)
            while later and flow.loop_of(later) is not loop and flow.dominates(block, later):
                later = flow.post_dominator(later)
            if not later or not flow.dominates(block, later) or flow.loop_of(later) is not loop:
                continue
            if not loop or not self._can_start_over(loop, block, later):
                leaders[later] = leaders[block]
        return leaders

    def _can_start_over(self, loop: ir.Loop, first: ir.Block, second: ir.Block) -> bool:
        """Says whether a thread can go from `first` to the loop's next round and miss `second`."""
        pending, seen = [first], {first, second}
        while pending:
            for block in pending.pop().successors:
                if block is loop.header or block not in loop.blocks:
                    return True
                if block not in seen:
                    seen.add(block)
                    pending.append(block)
        return False

    def _counter(self, weights: dict[int, int]) -> int:
        per_site = len(self._fields)
        self._table.counters.append(
            [(self._fields[slot % per_site], slot // per_site, n) for slot, n in weights.items()]
        )
        return len(self._table.counters) - 1

    def _add(self, counter: int, amount: ir.Value, place: ir.Instruction) -> None:
        assert place.block
        builder = ir.Builder.before(place)
        if not (nest := self._flow.loops_around(place.block) if self._is_regular else []):
            _flush(builder, counter, amount)
            return
        loop = nest[-1]
        slots = self._accumulators.setdefault(loop, {})
        if counter not in slots:
            slots[counter] = builder.alloca(ir.I64)
        total = builder.binary("add", builder.load(ir.I64, slots[counter]), amount)
        builder.store(total, slots[counter])

    def _flush_accumulators(self) -> None:
        for loop, slots in self._accumulators.items():
            for block in self._flow.predecessors(loop.header):
                if block not in loop.blocks:
                    for slot in slots.values():
                        ir.Builder.before(block.terminator).store(_ZERO, slot)
        for loop, slots in self._accumulators.items():
            for block in (each for each in self._flow.order if each in loop.blocks):
                for outside in dict.fromkeys(block.successors):
                    if outside not in loop.blocks:
                        builder = ir.Builder.on_edge(block, outside)
                        for counter, slot in slots.items():
                            _flush(builder, counter, builder.load(ir.I64, slot))


def _flush(builder: ir.Builder, counter: int, amount: ir.Value) -> None:
    number = ir.Value.integer(ir.I32, counter)
    if amount == _ONE:
        builder.call("__instrument_add_one", [number])
    else:
        builder.call("__instrument_add", [number, amount])


def _is_marker(instruction: ir.Instruction) -> bool:
    return instruction.callee == _MARKER and _TAG.removeprefix("ptr ") in instruction.text


def _end_of(block: ir.Block) -> ir.Instruction:
    """Returns the latest place in a block, so that the block's own loads are issued first."""
    last = block.terminator
    return last.previous if last.opcode == "unreachable" and last.previous else last
