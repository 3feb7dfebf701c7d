"""Lifted code as a graph of values, whose types may still change, and its printing as IR.

A PTX register holds only bits. So each node says which type it wants of an argument, and casts are
added when it is printed. `pointers` can then make an integer a pointer without touching its users.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from instrument.ptx.emitter import Unsupported

TRIPLE = "nvptx64-nvidia-cuda"
DATA_LAYOUT = "e-p6:32:32-i64:64-i128:128-i256:256-v16:16-v32:32-n16:32:64"
GENERIC, GLOBAL, SHARED = "ptr", "ptr addrspace(1)", "ptr addrspace(3)"
VOID = "void"
REAL_TYPES = {"f32": "float", "f64": "double"}
CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "i128": "q"}
CONSTRAINTS |= {"float": "f", "double": "d"}
_WIDTHS = {"float": 32, "double": 64, GENERIC: 64, SHARED: 64}
_WIDTHS |= {f"i{bits}": bits for bits in (1, 8, 16, 32, 64, 128)}


class Node:
    """A constant, a parameter or an instruction.

    `form` is an instruction's text, in which `{0}` is an argument with its type, `{0.name}` is one
    without, and `{type}` is its own type. Without a form, it only casts its argument.
    """

    __slots__ = (
        *("arguments", "bits", "form", "has_effect", "links", "location", "name", "number"),
        *("opcode", "type", "wants"),
    )

    def __init__(
        self,
        opcode: str,
        type: str,
        form: str = "",
        arguments: Sequence[Node] = (),
        wants: Sequence[str] = (),
        *,
        name: str = "",
    ) -> None:
        self.opcode, self.type, self.form, self.name = opcode, type, form, name
        self.arguments, self.wants = list(arguments), list(wants)
        self.bits = _WIDTHS.get(type, 0)
        """This is the width of the register that holds it, which a pointer's type does not say."""
        self.number: int | None = None
        """These are a constant's bits."""
        self.links: list[Node] = []
        """These give it its value from another function: a call's arguments, or what returns."""
        self.has_effect, self.location = False, ""

    @property
    def signed(self) -> int:
        """Returns a constant's value, as a signed number."""
        assert self.number is not None
        return self.number - (self.number >> self.bits - 1 << self.bits)


def constant(number: int, bits: int) -> Node:
    node = Node("constant", f"i{bits}")
    node.number, node.bits = number & (1 << bits) - 1, bits
    return node


@dataclass(eq=False)
class BasicBlock:
    """A block of lifted code. Its last node is its terminator."""

    label: str
    phis: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    predecessors: list[BasicBlock] = field(default_factory=list)
    """There is one for each edge, and so for each argument of a phi."""


def live_nodes(blocks: Iterable[BasicBlock]) -> set[Node]:
    live = {node for block in blocks for node in block.nodes if node.has_effect}
    pending = list(live)
    while pending:
        for argument in pending.pop().arguments:
            if argument not in live:
                live.add(argument)
                pending.append(argument)
    return live


class _Operand:
    """A value as a form mentions it."""

    __slots__ = ("name", "type")

    def __init__(self, type: str, name: str) -> None:
        self.type, self.name = type, name

    def __format__(self, _: str) -> str:
        return f"{self.type} {self.name}"


class Printer:
    """A printer writes the blocks of one function."""

    def __init__(self) -> None:
        self._count = 0
        self._lines: list[str] = []
        self._casts: dict[tuple[Node, str], str] = {}
        self._location = ""

    def body(self, order: Sequence[BasicBlock], layout: Iterable[BasicBlock]) -> list[str]:
        """Returns the lines of the blocks in `layout`. In `order`, dominators come first."""
        printed = {}
        for block in order:
            for phi in block.phis:
                phi.name = self._new_name()
        for block in order:
            self._lines, self._casts = [], {}
            for node in block.nodes:
                self._print(node)
            printed[block] = self._lines[:-1], self._casts, self._lines[-1]
        heads = {}
        for block in order:
            heads[block] = [f"{block.label}:"]
            for phi in block.phis:
                pairs = []
                for value, source in zip(phi.arguments, block.predecessors, strict=True):
                    self._lines, self._casts, _ = printed[source]
                    self._location = source.nodes[-1].location
                    name = "undef" if value.opcode == "undef" else self._as(value, phi.type, phi)
                    pairs.append(f"[ {name}, %{source.label} ]")
                heads[block].append(f"  {phi.name} = phi {phi.type} {', '.join(pairs)}")
        return [line for b in layout for line in (*heads[b], *printed[b][0], printed[b][2])]

    def _new_name(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def _add(self, text: str, has_result: bool = True) -> str:
        name = self._new_name() if has_result else ""
        attachment = f", !dbg {self._location}" if self._location else ""
        self._lines.append(f"  {name} = {text}{attachment}" if name else f"  {text}{attachment}")
        return name

    def _print(self, node: Node) -> None:
        self._location = node.location
        if not node.form:
            node.name = self._as(node.arguments[0], node.type, node)
            return
        pairs = zip(node.arguments, node.wants, strict=True)
        operands = [_Operand(want, self._as(each, want, node)) for each, want in pairs]
        node.name = self._add(node.form.format(*operands, type=node.type), node.type != VOID)

    def _as(self, value: Node, type: str, user: Node) -> str:
        """Returns the name of a value's bits as another type."""
        if value.number is not None:
            return literal(value, type)
        if value.opcode == "undef":
            # Anywhere else, LLVM could take the use of such a register for code that never runs.
            is_harmless = user.opcode in ("asm", "vector")
            return "undef" if is_harmless else literal(constant(0, value.bits or 8), type)
        if value.type == type:
            return value.name
        if (value, type) not in self._casts:
            self._casts[value, type] = self._cast(value, type, user)
        return self._casts[value, type]

    def _cast(self, value: Node, type: str, user: Node) -> str:
        integer = f"i{value.bits}"
        if type == GLOBAL and value.type == GENERIC:
            return self._add(f"addrspacecast ptr {value.name} to {type}")
        # Its upper half is lost, which matters unless it is compared with another.
        is_cut = value.type == GENERIC and user.opcode not in ("icmp", "sub")
        if (is_cut or type == GENERIC) and value.bits < 64:
            raise Unsupported("a 32-bit address of local or constant memory")
        if integer == type:
            opcode = "ptrtoint" if value.type.startswith("ptr") else "bitcast"
            return self._add(f"{opcode} {value.type} {value.name} to {type}")
        opcode = "inttoptr" if type.startswith("ptr") else "bitcast"
        return self._add(f"{opcode} {integer} {self._as(value, integer, user)} to {type}")


def literal(value: Node, type: str) -> str:
    bits = value.number or 0
    if type == "i1":
        return "true" if bits else "false"
    if type[0] == "i":
        return str(value.signed)
    if type.startswith("ptr"):
        return f"inttoptr (i64 {constant(bits, 64).signed} to {type})" if bits else "null"
    if type == "float" and bits >> 23 & 255 == 255:  # a cast would make a NaN quiet
        bits = bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29
    elif type == "float":
        bits = int.from_bytes(struct.pack(">d", *struct.unpack(">f", bits.to_bytes(4))))
    return f"0x{bits:016X}" if type in ("float", "double") else "zeroinitializer"
