"""Follows pointers that threads hand to one another, as Triton's do to change a tensor's layout.

They go through shuffles, or through shared memory between barriers. If all that a thread can
receive are offsets from one parameter, then what it receives is written as one too, and tools need
not look it up. A kernel that fixes its block's size shows which stores each load can see.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from instrument.ptx.nodes import GENERIC, SHARED, BasicBlock, Node

_MOVING = ("trunc", "zext", "or", "pack", "unpack", "member", "vector", "cast")
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: a << min(b, 64),
    "lshr": operator.rshift,
    "icmp eq": operator.eq,
    "icmp ne": operator.ne,
    "icmp ult": operator.lt,
    "icmp ugt": operator.gt,
}
_THREAD = "nvvm.read.ptx.sreg.tid.x"
_MOST_DEPTH = 60


def follow_exchanges(blocks: Sequence[BasicBlock], threads: int | None) -> None:
    """Gives a kernel's received pointers their bases, if its blocks have `threads` in a row."""
    exchanges = _Exchanges(blocks, threads)
    for block in blocks:
        nodes: list[Node] = []
        for node in block.nodes:
            is_received = node.type == GENERIC and node.opcode in ("load", *_MOVING)
            base = exchanges.base_of(node) if is_received else None
            nodes += _as_offset(node, base) if base else [node]
        block.nodes = nodes


def _as_offset(pointer: Node, base: Node) -> list[Node]:
    bits = Node(pointer.opcode, "i64", pointer.form, pointer.arguments, pointer.wants)
    offset = Node("sub", "i64", "sub {0}, {1.name}", [bits, base], ["i64", "i64"])
    bits.location = offset.location = pointer.location
    pointer.opcode, pointer.form = "add", "getelementptr i8, {0}, {1}"
    pointer.arguments, pointer.wants = [base, offset], [GENERIC, "i64"]
    pointer.has_effect, bits.has_effect = False, pointer.has_effect
    return [bits, offset, pointer]


class _Exchanges:
    """The ways by which one kernel's values pass between threads."""

    def __init__(self, blocks: Sequence[BasicBlock], threads: int | None) -> None:
        self._blocks, self._threads = blocks, threads
        self._values: dict[Node, list[int] | None] = {}
        self._variable = ""
        self._stores: dict[Node, list[Node]] = {}

    def base_of(self, received: Node) -> Node | None:
        """Returns the one parameter from which all that a value is moved from is an offset."""
        bases, seen, pending, is_exchanged = set(), {received}, [received], False
        while pending:
            node = pending.pop()
            if node.opcode == "parameter" and node.type == GENERIC:
                bases.add(node)
            elif node.opcode != "undef":
                if not (sources := self._sources(node)):
                    return None
                is_exchanged |= node.has_effect
                pending += set(sources) - seen
                seen.update(sources)
        return bases.pop() if is_exchanged and len(bases) == 1 else None

    def _sources(self, node: Node) -> Sequence[Node]:
        opcode, arguments = node.opcode, node.arguments
        if opcode in ("add", "sub") and node.type == GENERIC:
            return arguments[:1]
        if opcode in ("shl", "lshr"):  # by which a pointer's halves are parted and joined
            return arguments[:1] if arguments[1].number == 32 else ()
        if opcode in ("phi", "select"):
            return arguments[opcode == "select" :]
        if opcode.startswith("nvvm.shfl."):
            return arguments[1:2]
        if opcode == "load":
            if node not in self._stores:
                self._stores[node] = self._stores_seen_by(node)
            return [store.arguments[0] for store in self._stores[node]]
        return arguments if opcode in _MOVING else ()

    def _stores_seen_by(self, load: Node) -> list[Node]:
        """Returns the stores that between them last wrote all that it reads, if it can tell."""
        if not (wanted := self._bytes_of(load)):
            return []
        nodes = next(each.nodes for each in self._blocks if load in each.nodes)
        found, written, has_waited = list[Node](), set[int](), False
        for node in reversed(nodes[: nodes.index(load)]):
            if node.opcode == "nvvm.barrier.cta.sync.aligned.all":
                wanted, has_waited = wanted - written, True
                if not wanted:
                    return found
            elif node.opcode == "store" and node.wants[1] == SHARED:
                if (own := self._bytes_of(node)) is None:
                    return []
                found += [node] if own & wanted else []
                written |= own
            elif _may_write_shared(node):
                break
        return found if has_waited and wanted <= written else []

    def _bytes_of(self, access: Node) -> set[int] | None:
        """Returns the bytes of shared memory that a load or a store has in all threads."""
        starts = self._in_each_thread(access.arguments[-1]) if access.wants[-1] == SHARED else None
        if starts is None:
            return None
        size = int(access.form.partition("align ")[2].partition(",")[0])
        return {start + byte for start in set(starts) for byte in range(size)}

    def _in_each_thread(self, node: Node, depth: int = 0) -> list[int] | None:
        """Returns a value's bits by thread, if they depend on nothing else."""
        if node not in self._values:
            self._values[node] = self._computed(node, depth) if depth < _MOST_DEPTH else None
        return self._values[node]

    def _computed(self, node: Node, depth: int) -> list[int] | None:
        if not self._threads:
            return None
        if node.opcode == _THREAD:
            return list(range(self._threads))
        if node.number is not None:
            return [node.number] * self._threads
        if node.opcode == "symbol" and node.type == SHARED:
            self._variable = self._variable or node.name  # another might overlap it
            return [0] * self._threads if node.name == self._variable else None
        name = node.form.partition(" {")[0] if node.opcode == "icmp" else node.opcode
        if name not in (*_OPERATIONS, "select", "trunc", "zext", "sext", "ashr"):
            return None
        given = [self._in_each_thread(each, depth + 1) for each in node.arguments]
        if not all(given):
            return None
        first, *others = filter(None, given)
        if name in ("sext", "ashr"):
            half = 1 << node.arguments[0].bits - 1
            first, name = [(each ^ half) - half for each in first], name.replace("ashr", "lshr")
        if name == "sub" and not others and node.form:
            found = [-each for each in first]
        elif name == "select":
            found = [b if a else c for a, b, c in zip(first, *others, strict=True)]
        else:
            operation = operator.add if node.type == SHARED else _OPERATIONS.get(name)
            found = list(map(operation, first, others[0])) if operation and others else first
        return [each % (1 << (32 if node.type == SHARED else node.bits)) for each in found]


def _may_write_shared(node: Node) -> bool:
    """Guarded accesses are assembly, and those of global memory name no other space."""
    is_global = ".global" in node.form and "shared" not in node.form
    is_harmless = node.opcode == "load" or node.opcode.startswith("nvvm.shfl.")
    return node.has_effect and not (is_harmless or is_global or "createpolicy" in node.form)
