"""Graphs, held against the definitions of their terms on random control flow."""

import random

import networkx
import pytest

from instrument import ir
from instrument.ir import llvm


def function_with(edges):
    blocks = []
    for number, targets in enumerate(edges):
        labels = ", ".join(f"label %b{target}" for target in targets)
        ending = ["ret void", f"br {labels}", f"br i1 %c, {labels}"][len(targets)]
        blocks.append(f"b{number}:\n{ending}\n")
    return ir.Module(llvm.read(f"define void @f(i1 %c) {{\n{''.join(blocks)}}}")).function("f")


def reachable(graph, start, without=None):
    if start is without:
        return set()
    return {start} | networkx.descendants(graph.subgraph(set(graph) - {without}), start)


@pytest.mark.parametrize("seed", range(20))
def test_dominators_and_loops(seed):
    roll = random.Random(seed)
    edges = [roll.sample(range(1, 10), roll.choice([1, 2, 2, 2])) for _ in range(8)] + [[], []]
    function = function_with(edges)
    blocks, graph, flow = function.blocks, ir.control_flow_graph(function), ir.ControlFlow(function)
    assert set(graph.edges) == {(blocks[a], blocks[b]) for a in range(10) for b in edges[a]}
    live = reachable(graph, blocks[0])
    assert set(flow.order) == live
    exits = set(blocks[8:])
    for block in live:
        dominators = {each for each in live if block not in reachable(graph, blocks[0], each)}
        assert {each for each in live if flow.dominates(each, block)} == dominators
        assert set(flow.dominators(block)) == dominators
        if exits & reachable(graph, block):
            unavoidable = {b for b in live - {block} if not exits & reachable(graph, block, b)}
            chain, later = set(), block
            while later := flow.post_dominator(later):
                chain.add(later)
            assert chain == unavoidable
    forward = networkx.DiGraph((a, b) for a, b in graph.edges(live) if not flow.dominates(b, a))
    assert flow.is_reducible == networkx.is_directed_acyclic_graph(forward)


def test_nested_loops():
    function = function_with([[1], [2], [2, 3], [1, 4], []])
    flow, blocks = ir.ControlFlow(function), function.blocks
    inner, outer = flow.loop_of(blocks[2]), flow.loop_of(blocks[3])
    assert (inner.header, inner.blocks, inner.parent) == (blocks[2], {blocks[2]}, outer)
    assert (outer.header, outer.blocks, outer.parent) == (blocks[1], set(blocks[1:4]), None)
    assert flow.loop_of(blocks[4]) is None


def test_call_graph():
    text = """declare void @outside(ptr)
        define void @leaf() { ret void }
        define void @again() { call void @again() ret void }
        define void @top() {
          call void @again()
          call void @outside(ptr @leaf)
          call void asm "// @top", ""()
          ret void
        }"""
    graph = ir.call_graph(ir.Module(llvm.read(text)))
    assert {(a.name, b.name) for a, b in graph.edges} == {
        *(("again", "again"), ("top", "again"), ("top", "outside"), ("top", "leaf"))
    }
