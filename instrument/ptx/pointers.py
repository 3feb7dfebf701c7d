"""Finds which integers of lifted code are pointers, and gives them that type.

Tools follow a pointer through `getelementptr` to the object that it came from. So a sum becomes one
only if it is clear which operand is the base. Otherwise it stays an integer that is cast at its
use, and a tool looks the address up. No choice here changes a value's bits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum

from instrument.ptx.nodes import GENERIC, GLOBAL, SHARED, BasicBlock, Node, constant

_MERGES = ("phi", "select")
_FOLLOWING = ("add", "sub", "zext", "sext", "trunc", "and", "or", "xor")
_OFFSETS = ("mul", "sext", "zext", "trunc", "lshr", "ashr", "sdiv", "udiv", "srem", "urem")
_RETYPED = ("load", "call", "parameter", "result", *_MERGES)
"""These can give a pointer as well as an integer."""
_LEAST_ADDRESS = 1 << 32


class Kind(IntEnum):
    """What is known of an integer. It only ever rises."""

    NOTHING = 0
    OFFSET = 1
    UNKNOWN = 2
    """It came from memory or from a caller, or is the sum of such values."""
    SHARED = 3
    GENERIC = 4
    MIXED = 5
    """It is made from several pointers, so the base that it is added to may not be the object."""


_POINTER_TYPES = {Kind.GENERIC: GENERIC, Kind.SHARED: SHARED}
_KINDS = {type: kind for kind, type in _POINTER_TYPES.items()}


def recover_pointers(blocks: Sequence[BasicBlock], interfaces: Iterable[Node]) -> None:
    """Retypes the code of a whole module, given its functions' parameters and results too."""
    nodes = [*interfaces, *(node for block in blocks for node in (*block.phis, *block.nodes))]
    inference = _Inference(nodes)
    pointers = {
        node: _POINTER_TYPES[kind]
        for node in nodes
        if (kind := inference.kind(node)) in _POINTER_TYPES and node.type[0] == "i"
    }
    for block in blocks:
        block.nodes = [
            each
            for node in block.nodes
            for each in (_retyped(node, inference) if node in pointers else (node,))
        ]
    for node, type in pointers.items():
        if node.opcode in _RETYPED:
            node.type = type
            node.wants = ["i1", type, type] if node.opcode == "select" else node.wants
    for node in nodes:
        _keep_types(node)


class _Inference:
    """Kinds flow forward from symbols and casts. The need for a pointer flows back from uses."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._kinds: dict[Node, Kind] = {}
        self._users = defaultdict[Node, list[Node]](list)
        self._cuts: set[Node] = set()
        """These cut a local or constant address to the 32 bits that are then used."""
        integers = [node for node in nodes if node.type in ("i32", "i64")]
        for node in integers:
            self._kinds[node] = Kind.NOTHING
            for source in (*node.arguments, *node.links):
                self._users[source].append(node)
        self._spread(integers[::-1])
        addresses = [
            argument
            for node in nodes
            for argument, type in zip(node.arguments, node.wants, strict=False)
            if type in (GENERIC, GLOBAL)
        ]
        self._cuts = self._find_cuts(addresses)
        self._spread([node for node in integers if node in self._cuts])
        while bases := self._find_bases(addresses):
            self._kinds.update(dict.fromkeys(bases, Kind.GENERIC))
            self._spread([user for base in bases for user in self._users[base]])

    def kind(self, node: Node) -> Kind:
        if node in self._kinds:
            return self._kinds[node]
        if node.number is not None:
            return Kind.UNKNOWN if node.signed >= _LEAST_ADDRESS else Kind.OFFSET
        return Kind.OFFSET if node.opcode == "undef" else _KINDS.get(node.type, Kind.UNKNOWN)

    def _spread(self, pending: list[Node]) -> None:
        while pending:
            node = pending.pop()
            if (kind := self._derive(node)) > self._kinds[node]:
                self._kinds[node] = kind
                pending += self._users[node]

    def _derive(self, node: Node) -> Kind:
        opcode = node.opcode
        kinds = [self.kind(each) for each in node.arguments]
        if opcode in _FOLLOWING and Kind.NOTHING in kinds:
            return Kind.NOTHING
        if opcode in ("add", "sub"):
            is_mixed = min(kinds) > Kind.UNKNOWN or (opcode == "sub" and kinds[1] > Kind.UNKNOWN)
            return Kind.MIXED if is_mixed else max(kinds)
        if opcode in _MERGES:
            given = node.arguments[opcode == "select" :]
            merged = {self.kind(each) for each in given if each.opcode != "undef"} - {Kind.NOTHING}
            is_mixed = Kind.SHARED in merged and len(merged) > 1
            return Kind.MIXED if is_mixed else max(merged, default=Kind.NOTHING)
        if opcode in ("zext", "sext", "trunc") and _is_narrow_pointer(node.arguments[0], kinds[0]):
            return kinds[0]
        if node in self._cuts:
            return Kind.GENERIC
        if opcode in ("call", "result") and node.bits == 64:
            is_pointer = any(self.kind(each) == Kind.GENERIC for each in node.links)
            return Kind.GENERIC if is_pointer else Kind.UNKNOWN
        if opcode in ("and", "or", "xor"):
            mask = node.arguments[1].number
            if opcode == "and" and mask is not None and mask < 1 << node.bits // 2:
                return Kind.OFFSET
            kinds = kinds if mask is None else kinds[:1]  # a mask is no address, however large
            return Kind.MIXED if Kind.SHARED in kinds else min(max(kinds), Kind.UNKNOWN)
        is_high_half = opcode == "shl" and node.arguments[1].number == 32
        is_offset = opcode in _OFFSETS or opcode == "shl" or node.bits < 64
        return Kind.OFFSET if is_offset and not is_high_half else Kind.UNKNOWN

    def _find_cuts(self, addresses: list[Node]) -> set[Node]:
        """Returns where the 32-bit addresses that have no base yet were cut from a pointer."""
        narrow = (each.arguments[0] if each.opcode == "zext" else each for each in addresses)
        pending = [each for each in narrow if each.bits == 32 and self.kind(each) != Kind.GENERIC]
        seen = set(pending)
        while pending:
            node = pending.pop()
            if node.opcode in ("add", "sub", *_MERGES):
                fresh = set(node.arguments[:1] if node.opcode == "sub" else node.arguments) - seen
                seen |= fresh
                pending += fresh
        cuts = (each for each in seen if each.opcode == "trunc" and each.bits == 32)
        return {each for each in cuts if self.kind(each.arguments[0]) == Kind.GENERIC}

    def _find_bases(self, addresses: list[Node]) -> list[Node]:
        """Returns the values of unknown kind that some address is clearly an offset from."""
        bases, pending, seen = [], list(addresses), set()
        while pending:
            node = pending.pop()
            if node in seen or node not in self._kinds or node.bits < 64:
                continue
            seen.add(node)
            if node.opcode in ("add", "sub"):
                kinds = [self.kind(each) for each in node.arguments]
                is_clear = node.opcode == "sub" or kinds[0] != kinds[1]
                if is_clear and self._kinds[node] != Kind.MIXED:
                    is_second = node.opcode == "add" and kinds[1] > kinds[0]
                    pending.append(node.arguments[is_second])
            elif node.opcode in _MERGES:
                pending += node.arguments
            elif self._kinds[node] in (Kind.UNKNOWN, Kind.GENERIC):
                bases += [node] if self._kinds[node] == Kind.UNKNOWN else []
                is_rounded = node.opcode == "and" and node.arguments[1].number is not None
                pending += node.arguments[:1] if is_rounded else node.links
        return bases


def _is_narrow_pointer(node: Node, kind: Kind) -> bool:
    """Returns whether it is an address that fits in 32 bits, and so survives a change of width."""
    is_short = node.bits == 32 or node.opcode == "window"
    return kind == Kind.SHARED or (kind == Kind.GENERIC and is_short)


def _retyped(node: Node, inference: _Inference) -> list[Node]:
    """Makes an instruction give a pointer, and returns it with any that it then needs."""
    kind = inference.kind(node)
    type, added = _POINTER_TYPES[kind], []
    if node.opcode in _RETYPED:
        return [node]
    if node.opcode in ("add", "sub"):
        base, offset = node.arguments
        if node.opcode == "add" and inference.kind(offset) == kind:
            base, offset = offset, base
        elif node.opcode == "sub" and offset.number is not None:
            offset = constant(-offset.number, node.bits)
        elif node.opcode == "sub":
            offset = Node("sub", node.type, "sub {type} 0, {0.name}", [offset], [node.type])
            added.append(offset)
        node.form, node.wants = "getelementptr i8, {0}, {1}", [type, node.type]
        if node.bits == 32 and offset.number == 1 << 31:  # it undoes a base just past 2**31
            offset, node.wants = constant(1 << 31, 64), [type, "i64"]
        node.arguments = [base, offset]
    elif node.opcode in ("zext", "sext", "trunc"):
        node.form, node.wants = "", [type]
    else:  # it is cast once, where it is made
        added.append(Node(node.opcode, node.type, node.form, node.arguments, node.wants))
        node.form, node.arguments, node.wants = "", added[:], [type]
    for each in added:
        each.location = node.location
    node.type = type
    return [*added, node]


def _keep_types(node: Node) -> None:
    """Lets an instruction that takes any type take its arguments as they are."""
    if node.opcode == "store":
        value = node.arguments[0]
        if (value.type, node.wants[0]) in ((GENERIC, "i64"), ("double", "i64"), ("float", "i32")):
            node.wants[0] = value.type
    elif node.opcode == "icmp" and node.wants[0] == "i64":
        types = {each.type for each in node.arguments if each.number != 0}
        if types == {GENERIC}:
            node.wants = [GENERIC, GENERIC]
