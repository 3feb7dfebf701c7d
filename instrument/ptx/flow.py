"""Works out where a function's registers need phis, so that lifted code is in SSA form at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import networkx

from instrument.ptx import instructions
from instrument.ptx.body import Block, Statement, names_in
from instrument.ptx.syntax import Name, Operation

PIN = "pin"
"""This opcode of ours keeps LLVM from moving what defines or uses a register across it."""


class Flow:
    """The control flow and the data flow of the blocks that a thread can reach."""

    def __init__(self, blocks: Sequence[Block], registers: Mapping[str, int]) -> None:
        """`registers` has the width of each."""
        entry = blocks[0]
        graph: networkx.DiGraph[Block] = networkx.DiGraph()
        graph.add_edges_from((block, each) for block in blocks for each in block.successors)
        self.order: list[Block] = list(networkx.dfs_postorder_nodes(graph, entry))[::-1]
        """Each block comes after those that dominate it."""
        self.dominated = defaultdict[Block, list[Block]](list)
        """These are the children of each block in the dominator tree."""
        dominators = networkx.immediate_dominators(graph, entry)
        for block in self.order[1:]:
            self.dominated[dominators[block]].append(block)
        for block in self.order:
            for statement in block.statements:
                _note_registers(statement, registers)
        self._bits: dict[str, int] = {}
        self._live = self._find_live()
        self._pin_accumulators()
        self.phis = self._place_phis(networkx.dominance_frontiers(graph, entry))

    def _mask(self, registers: Sequence[str] | set[str]) -> int:
        return sum(self._bits.get(each, 0) for each in set(registers))

    def _find_live(self) -> dict[Block, int]:
        """Returns the registers that are live at the start of each block, as a set of bits."""
        live, written = {}, dict[Block, set[str]]()
        for block in self.order:
            used, own = set(), written.setdefault(block, set())
            for statement in block.statements:
                used.update([each for each in statement.reads if each not in own])
                own.update(statement.writes)
            for register in sorted(used):
                self._bits.setdefault(register, 1 << len(self._bits))
            live[block] = self._mask(used)
        kept = {block: ~self._mask(own) for block, own in written.items()}
        has_changed = True
        while has_changed:
            has_changed = False
            for block in reversed(self.order):
                before = live[block]
                for successor in block.successors:
                    live[block] |= live[successor] & kept[block]
                has_changed |= live[block] != before
        return live

    def _place_phis(self, frontiers: dict[Block, set[Block]]) -> dict[Block, list[str]]:
        defining = defaultdict[str, set[Block]](set)
        for block in self.order:
            for statement in block.statements if frontiers[block] else ():
                for register in statement.writes:
                    defining[register].add(block)
        phis = defaultdict[Block, list[str]](list)
        for register, blocks in defining.items():
            bit, placed = self._bits.get(register, 0), set()
            pending = list(blocks) if bit else []
            while pending:
                for join in frontiers[pending.pop()]:
                    if join not in placed and self._live[join] & bit:
                        placed.add(join)
                        pending.append(join)
                        phis[join].append(register)
        return phis

    def _pin_accumulators(self) -> None:
        """Pins the registers of asynchronous instructions at the fences and waits that order them.

        Nothing else tells LLVM that such an instruction goes on using its registers.
        """
        statements = [each for block in self.order for each in block.statements]
        pinned = {r for each in statements if _is_asynchronous(each.operation) for r in each.writes}
        copies: networkx.Graph[str] = networkx.Graph()
        copies.add_nodes_from(pinned)
        for each in statements if pinned else ():
            if each.operation.opcode == "mov" and len(each.reads) == len(each.writes) == 1:
                copies.add_edge(each.reads[0], each.writes[0])
        for group in networkx.connected_components(copies):
            pinned |= group if group & pinned else set()
        for block in self.order if pinned else ():
            after = (self._live[each] for each in block.successors)
            live = {r for bits in after for r in pinned if bits & self._bits.get(r, 0)}
            block.statements = list(_with_pins(block.statements, live, pinned))[::-1]


def _is_asynchronous(operation: Operation) -> bool:
    return instructions.accumulates(operation) or operation.mnemonic.startswith("tcgen05.ld")


def _with_pins(
    statements: list[Statement], live: set[str], pinned: set[str]
) -> Iterator[Statement]:
    """Yields a block's statements backwards, given the registers that are live after it."""

    def pins(at: Statement, registers: set[str]) -> Iterator[Statement]:
        for register in sorted(registers, reverse=True):
            operation = Operation(PIN, (), (Name(register),))
            yield Statement(operation, at.location, False, [register], [register])

    # LLVM would set a constant on the edge to a phi, which ptxas can take to be among the products.
    unwritten = set(live)
    for statement in reversed(statements):
        mnemonic = statement.operation.mnemonic
        if statement.operation.opcode == "mov":
            yield from pins(statement, unwritten.intersection(statement.writes))
        unwritten.difference_update(statement.writes)
        if mnemonic.startswith(("wgmma.wait_group", "tcgen05.wait::ld")):
            yield from pins(statement, live)
        yield statement
        if mnemonic.startswith("wgmma.fence"):
            yield from pins(statement, live)
        live.difference_update(statement.writes)
        live.update(pinned.intersection(statement.reads))


def _note_registers(statement: Statement, registers: Mapping[str, int]) -> None:
    operation = statement.operation
    written = [*names_in(instructions.destinations(operation))]
    read = [each for each in names_in(operation.operands) if each != "_"][len(written) :]
    if operation.opcode == "st" and read[0] in registers and is_in_parameter(operation):
        written = read[:1]  # a scalar parameter is a register too
        is_whole = instructions.types(operation)[-1].bits == registers[read[0]]
        read = read[is_whole:]
    if operation.predicate:
        read += names_in((operation.predicate,))
    if operation.predicate or instructions.accumulates(operation):
        read += written
    statement.reads = [r for each in read if (r := each.partition(".")[0]) in registers]
    statement.writes = [r for each in written if (r := each.partition(".")[0]) in registers]


def is_in_parameter(access: Operation) -> bool:
    return any(each.startswith("param") for each in access.modifiers)
