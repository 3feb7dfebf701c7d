"""Control-flow and call graphs, and what follows from them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from instrument.ir.function import Block, Function
from instrument.ir.module import Module

if TYPE_CHECKING:
    import networkx

# networkx takes a third of a second to import, so it is imported where it is used.


def control_flow_graph(function: Function) -> networkx.DiGraph[Block]:
    import networkx

    graph: networkx.DiGraph[Block] = networkx.DiGraph()
    graph.add_nodes_from(function.blocks)
    graph.add_edges_from((block, after) for block in function.blocks for after in block.successors)
    return graph


def call_graph(module: Module) -> networkx.DiGraph[Function]:
    """Returns a graph with an edge from each function to each other that it names."""
    import networkx

    graph: networkx.DiGraph[Function] = networkx.DiGraph()
    graph.add_nodes_from(module.functions)
    for function in module.definitions:
        mentioned = map(module.function, sorted(function.mentioned_symbols()))
        graph.add_edges_from((function, callee) for callee in mentioned if callee)
    return graph


@dataclass(eq=False)
class Loop:
    """A natural loop."""

    header: Block
    blocks: set[Block] = field(default_factory=set)
    parent: Loop | None = None


class ControlFlow:
    """The dominators and loops of the reachable blocks. Editing the blocks outdates it."""

    def __init__(self, function: Function) -> None:
        import networkx

        self.entry = function.blocks[0]
        self.graph = control_flow_graph(function)
        self.order: list[Block] = list(networkx.dfs_postorder_nodes(self.graph, self.entry))[::-1]
        """Each block comes after those that dominate it."""
        self.graph.remove_nodes_from(set(function.blocks).difference(self.order))
        self._dominator: dict[Block, Block] = networkx.immediate_dominators(self.graph, self.entry)
        self._dominator.pop(self.entry, None)
        children: dict[Block, list[Block]] = {block: [] for block in self.order}
        for block, dominator in self._dominator.items():
            children[dominator].append(block)
        # A block's subtree is a run of the preorder, which answers `dominates` in constant time.
        self._number: dict[Block, int] = {}
        pending = [self.entry]
        while pending:
            self._number[block := pending.pop()] = len(self._number)
            pending += children[block]
        self._subtree = dict.fromkeys(self.order, 1)
        for block in self.order[:0:-1]:
            self._subtree[self._dominator[block]] += self._subtree[block]

    def predecessors(self, block: Block) -> list[Block]:
        return list(self.graph.predecessors(block))

    def dominates(self, first: Block, second: Block) -> bool:
        return 0 <= self._number[second] - self._number[first] < self._subtree[first]

    def dominators(self, block: Block) -> Iterator[Block]:
        """Yields the block itself, then its dominators up to the entry."""
        yield block
        while block in self._dominator:
            yield (block := self._dominator[block])

    def post_dominator(self, block: Block) -> Block | None:
        """Returns the first block that every path from this one to an exit goes through."""
        return self._post_dominators.get(block)

    @cached_property
    def _post_dominators(self) -> dict[Block, Block | None]:
        return self.post_dominators(block for block in self.order if not block.successors)

    def post_dominators(self, exits: Iterable[Block]) -> dict[Block, Block | None]:
        """Returns each block's `post_dominator`, counting only the paths that end at `exits`."""
        import networkx

        sink = Block(self.entry.function, "%exit")
        reverse = self.graph.reverse()
        reverse.add_node(sink)
        reverse.add_edges_from((sink, block) for block in exits)
        found = networkx.immediate_dominators(reverse, sink)
        return {block: None if after is sink else after for block, after in found.items()}

    def loop_of(self, block: Block) -> Loop | None:
        """Returns the innermost loop that holds a block."""
        return self._innermost.get(block)

    def loops_around(self, block: Block | None) -> list[Loop]:
        """Returns the loops that hold a block, innermost first."""
        loop = self.loop_of(block) if block else None
        nest = []
        while loop:
            nest.append(loop)
            loop = loop.parent
        return nest

    @cached_property
    def is_reducible(self) -> bool:
        """Whether every cycle is a natural loop."""
        rank = {block: index for index, block in enumerate(self.order)}
        return all(rank[to] > rank[at] or self.dominates(to, at) for at, to in self.graph.edges)

    @cached_property
    def _innermost(self) -> dict[Block, Loop]:
        innermost: dict[Block, Loop] = {}
        for header in self.order:
            pending = [b for b in self.graph.predecessors(header) if self.dominates(header, b)]
            if pending:
                loop = Loop(header, {header}, innermost.get(header))
                while pending:
                    if (block := pending.pop()) not in loop.blocks:
                        loop.blocks.add(block)
                        pending += self.graph.predecessors(block)
                innermost.update(dict.fromkeys(loop.blocks, loop))
        return innermost
