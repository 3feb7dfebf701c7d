"""Finds where a shuffled value can go: the values, local arrays and branches that it may taint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from instrument import Site, ir
from instrument.analysis import closure, is_bulk

from .shuffles import is_shuffle
from .slots import Slot, Slots


@dataclass(eq=False)
class Region:
    """The code that a branch chooses among, up to where its ways meet again."""

    blocks: set[ir.Block]
    join: ir.Block | None
    effect: Site | None
    """Something lasting that this branch alone decides on."""


class TaintAnalysis:
    """The parts of one function that may be tainted. They grow as `add` is given more values."""

    def __init__(self, function: ir.Function, sites: Sequence[Site]) -> None:
        self.function = function
        self.sites_at: dict[ir.Instruction, list[Site]] = defaultdict(list)
        for site in sites:
            if site.kind not in ("block", "entry", "branch"):
                self.sites_at[site.instruction].append(site)
        self._branches = {site.instruction for site in sites if site.kind == "branch"}
        self.values: set[ir.Value] = set()
        self.slots: list[Slot] = []
        self.regions: dict[ir.Instruction, Region] = {}
        self.passed: set[tuple[ir.Function, int]] = set()
        """The parameters of other functions that it may give a tainted value."""
        self.returns = False
        self.slot_at = Slots(function, self.sites_at).at

    @cached_property
    def flow(self) -> ir.ControlFlow:
        return ir.ControlFlow(self.function)

    def add(self, values: Iterable[ir.Value]) -> None:
        pending = list(values)
        while pending:
            if (value := pending.pop()) not in self.values:
                self.values.add(value)
                for user in self.function.users(value):
                    pending += self._tainted_by(user, value)

    def callee_of(self, call: ir.Instruction) -> ir.Function | None:
        """Returns the function of the program's own that it calls."""
        is_call = any(site.kind == "call" for site in self.sites_at.get(call, ()))
        callee = self.function.module.function(call.callee) if is_call else None
        return callee if callee and not callee.is_declaration else None

    def use_at(self, instruction: ir.Instruction) -> Site | None:
        """Returns its site, if an operand matters: it is stored, is an address, or is sent."""
        for site in self.sites_at.get(instruction, ()):
            is_pure = is_shuffle(site) or (instruction.callee or "").startswith("__nv_")
            if site.kind != "exit" and not is_pure and not self.callee_of(instruction):
                return site
        return None

    def effect_at(self, instruction: ir.Instruction) -> Site | None:
        """Returns its site, if it matters whether it runs."""
        for site in self.sites_at.get(instruction, ()):
            is_lasting = site.kind in ("write", "atomic", "barrier") and site.space != "local"
            is_call = site.kind == "call" and not (instruction.callee or "").startswith("__nv_")
            if is_lasting or is_call:
                return site
        return None

    def _tainted_by(self, user: ir.Instruction, value: ir.Value) -> Iterator[ir.Value]:
        if user.opcode == "ret":
            self.returns = True
        elif user.opcode in ("br", "switch"):
            yield from self._taint_branch(user)
        elif user.opcode == "store" or is_bulk(user):
            yield from self._taint_target(user)
        elif callee := self.callee_of(user):
            self.passed |= {(callee, n) for n, each in enumerate(user.arguments) if each == value}
        elif user.opcode == "load" or (user.reference and not self.use_at(user)):
            is_hook = user.is_call and not (user.assembly or user in self.sites_at)
            if not is_hook or (user.callee or "").startswith("llvm."):
                yield user.value

    def _taint_target(self, write: ir.Instruction) -> Iterator[ir.Value]:
        slot = self.slot_at(write.operands[1 if write.opcode == "store" else 0])
        if not slot or slot in self.slots:
            return
        self.slots.append(slot)
        for access in slot.accesses:
            if access.opcode == "load":
                yield access.value
            elif is_bulk(access):
                yield from self._taint_target(access)

    def _taint_branch(self, branch: ir.Instruction) -> Iterator[ir.Value]:
        if branch.block not in self.flow.graph or branch in self.regions:
            return
        region = self.regions[branch] = self._region_of(branch)
        if region.effect:
            return
        for block in region.blocks:
            for each in block.instructions:
                if each.opcode == "store" or is_bulk(each):
                    yield from self._taint_target(each)
        for block in filter(None, (*region.blocks, region.join)):
            yield from (phi.value for phi in block.phis)

    def _region_of(self, branch: ir.Instruction) -> Region:
        assert branch.block
        join = self._joins.get(branch.block)
        blocks = set(closure(branch.successors, lambda b: () if b is join else b.successors))
        certain = branch.successors
        for block in certain:
            # A guard that another tool put in decides nothing.
            is_choice = block.terminator in self._branches
            onward = [self._joins.get(block)] if is_choice else block.successors
            if block is not join:
                certain += [each for each in onward if each and each not in certain]
        certain = [block for block in certain if block is not join]
        effects = (self.effect_at(each) for block in certain for each in block.instructions)
        return Region(blocks - {join}, join, next(filter(None, effects), None))

    @cached_property
    def _joins(self) -> dict[ir.Block, ir.Block | None]:
        """The post-dominators among paths that return, as clang gives switches dead ends."""
        returning = (block for block in self.flow.order if block.terminator.opcode == "ret")
        return self.flow.post_dominators(returning)


def analyse_shuffles(sites: dict[ir.Function, list[Site]]) -> dict[ir.Function, TaintAnalysis]:
    """Follows shuffled values through all the functions, and gives those that they reach."""
    analyses = {function: TaintAnalysis(function, own) for function, own in sites.items()}
    for function, own in sites.items():
        calls = (site.instruction for site in own if is_shuffle(site))
        analyses[function].add(call.value for call in calls if call.reference)
    count = 0
    while count < (count := sum(len(each.values) for each in analyses.values())):
        for taintable in analyses.values():
            for callee, index in list(taintable.passed):
                if callee in analyses:
                    analyses[callee].add(
                        each.value for each in callee.parameters[index : index + 1]
                    )
            returning = {function for function, each in analyses.items() if each.returns}
            calls = (call for call in taintable.sites_at if taintable.callee_of(call) in returning)
            taintable.add([call.value for call in calls] if returning else ())
    return {function: taintable for function, taintable in analyses.items() if taintable.values}
