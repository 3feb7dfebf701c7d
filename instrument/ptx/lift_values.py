"""Makes the nodes of one lifted function, and keeps what each of its registers holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from instrument.ir.debug import Metadata
from instrument.ptx import syntax as ptx
from instrument.ptx.declarations import Variable
from instrument.ptx.emitter import Unsupported
from instrument.ptx.instructions import SPECIAL_REGISTERS
from instrument.ptx.module import Module
from instrument.ptx.nodes import CONSTRAINTS, GENERIC, REAL_TYPES, VOID, BasicBlock, Node, constant
from instrument.ptx.symbols import Symbols, number_bits

_INTRINSIC_REGISTERS = (
    *("tid", "ntid", "ctaid", "nctaid", "laneid", "lanemask_eq", "lanemask_le", "lanemask_lt"),
    *("lanemask_ge", "lanemask_gt", "clusterid", "nclusterid", "cluster_ctaid", "cluster_nctaid"),
    *("cluster_ctarank", "cluster_nctarank"),
)
PURE = "nounwind willreturn memory(none)"


class Shared(Protocol):
    """What the functions of a lifted module have in common."""

    symbols: Symbols
    metadata: Metadata
    intrinsics: dict[str, str]
    """These are the declarations of those that are called, by name."""


class Values:
    """The state of a function at the statement that is being lifted."""

    def __init__(self, shared: Shared, module: Module, registers: dict[str, Variable]) -> None:
        self.shared, self.module, self.registers = shared, module, registers
        self.places: dict[str, Node] = {}
        """These point to the function's own variables that are in memory."""
        self.used: set[str] = set()
        """Some instruction reads each of these registers."""
        self.block = BasicBlock("")
        self.location = ""
        self.guard: Node | None = None
        """While this is set, a register that is written keeps its value unless it holds."""
        self.held: dict[str, Node] = {}
        self.overwritten: list[tuple[str, Node | None]] = []
        """This logs what registers held before, for when another branch is lifted."""
        self._repeats = Counter[tuple[object, ...]]()
        """A compiler repeats work to save registers. A comment keeps LLVM from merging it again."""

    def add(self, opcode: str, type: str, form: str, *arguments: tuple[Node, str]) -> Node:
        """Adds an instruction. Each argument comes with the type that it is wanted as."""
        node = Node(opcode, type, form, [a for a, _ in arguments], [t for _, t in arguments])
        node.location = self.location
        self.block.nodes.append(node)
        return node

    def effect(self, opcode: str, type: str, form: str, *arguments: tuple[Node, str]) -> Node:
        """Adds an instruction that stays even if nothing uses its result."""
        node = self.add(opcode, type, form, *arguments)
        node.has_effect = True
        return node

    def intrinsic(
        self, name: str, type: str, *arguments: tuple[Node, str], is_pure: bool = False
    ) -> Node:
        wanted = ", ".join(each for _, each in arguments)
        self.shared.intrinsics[name] = f"declare {type} @llvm.{name}({wanted})"
        form = f"call {{type}} @llvm.{name}({listed(len(arguments))})"
        return (self.add if is_pure else self.effect)(name, type, form, *arguments)

    def binary(self, opcode: str, left: Node, right: Node | int) -> Node:
        right, type = constant(right, left.bits) if isinstance(right, int) else right, bits_of(left)
        if right.number == 0 and opcode in ("add", "shl", "lshr", "ashr", "or"):
            return left
        return self.add(opcode, type, opcode + " {0}, {1.name}", (left, type), (right, type))

    def compare(self, predicate: str, left: Node, right: Node | int) -> Node:
        right, type = constant(right, left.bits) if isinstance(right, int) else right, bits_of(left)
        return self.add(
            "icmp", "i1", f"icmp {predicate} {{0}}, {{1.name}}", (left, type), (right, type)
        )

    def select(self, condition: Node, if_true: Node, if_false: Node, type: str) -> Node:
        arguments = (condition, "i1"), (if_true, type), (if_false, type)
        return self.add("select", type, "select {0}, {1}, {2}", *arguments)

    def resize(self, value: Node, bits: int, signed: bool = False) -> Node:
        if value.bits == bits:
            return value
        if value.number is not None:
            return constant(value.signed if signed else value.number, bits)
        if value.opcode == "undef":
            return Node("undef", f"i{bits}")
        if value.opcode in ("zext", "sext") and value.arguments[0].bits >= bits:
            return self.resize(value.arguments[0], bits)
        opcode = "trunc" if bits < value.bits else "sext" if signed else "zext"
        return self.add(opcode, f"i{bits}", opcode + " {0} to {type}", (value, bits_of(value)))

    def cast(self, pointer: Node, type: str) -> Node:
        """Returns a value that is known to be a pointer of this type."""
        return pointer if pointer.type == type else self.add("cast", type, "", (pointer, type))

    def in_window(self, pointer: Node) -> Node:
        """Returns a local or constant address, which PTX may cut to 32 bits and still use."""
        return self.add("window", GENERIC, "", (pointer, GENERIC))

    def member(self, aggregate: Node, index: int, type: str) -> Node:
        is_vector = aggregate.type[0] == "<"
        form = f"extractelement {{0}}, i32 {index}" if is_vector else f"extractvalue {{0}}, {index}"
        return self.add("member", type, form, (aggregate, aggregate.type))

    def assembly(
        self,
        template: str,
        results: Sequence[str],
        arguments: Sequence[tuple[Node, str]],
        ties: Sequence[int] = (),
        attributes: str = PURE,
    ) -> list[Node]:
        """Adds an asm statement, whose last arguments are tied to the results in `ties`."""
        if attributes == PURE:
            key = template, *(each if each.number is None else each.number for each, _ in arguments)
            template += f" // {self._repeats[key]}\\0A" if self._repeats[key] else ""
            self._repeats[key] += 1
        inputs = [CONSTRAINTS.get(type, "l") for _, type in arguments[: len(arguments) - len(ties)]]
        constraints = [*(f"={CONSTRAINTS[each]}" for each in results), *inputs, *map(str, ties)]
        constraints += [] if "memory" in attributes else ["~{memory}"]
        text = f'"{template}", "{",".join(constraints)}"'.replace("{", "{{").replace("}", "}}")
        kind = "asm" if attributes == PURE else "asm sideeffect"
        form = f"call {{type}} {kind} {text}({listed(len(arguments))}) {attributes}"
        type = f"{{ {', '.join(results)} }}" if len(results) > 1 else "".join(results) or VOID
        call = (self.add if attributes == PURE else self.effect)("asm", type, form, *arguments)
        return [call] if len(results) == 1 else [self.member(call, *r) for r in enumerate(results)]

    def type_of(self, register: str) -> str:
        type = self.registers[register].type
        assert type
        return REAL_TYPES.get(type.element) or f"i{type.bits}"

    def get(self, register: str) -> Node:
        return self.held.get(register) or Node("undef", self.type_of(register))

    def set(self, register: str, value: Node) -> None:
        old = self.held.get(register)
        self.overwritten.append((register, old))
        if self.guard and old:
            value = self.select(self.guard, value, old, self.type_of(register))
        self.held[register] = value

    def named(self, name: str) -> Node:
        """Returns what a register holds, or a variable's or a function's address."""
        if name in self.registers:
            return self.get(name)
        if name in self.places:
            return self.places[name]
        if symbol := self.shared.symbols.find(self.module, name):
            return self.shared.symbols.address(symbol)
        if name == "WARP_SZ":
            return constant(32, 32)
        if not (special := SPECIAL_REGISTERS.get(name)):
            raise Unsupported(f"the name {name[:200]}, which is not declared")
        type = f"i{special.bits}"
        if name[1:].partition(".")[0] in _INTRINSIC_REGISTERS and not name.endswith(".w"):
            dotted = name[1:].replace("_", ".")
            return self.intrinsic(f"nvvm.read.ptx.sreg.{dotted}", type, is_pure=True)
        move = "mov.pred" if type == "i1" else f"mov.u{special.bits}"
        return self.assembly(
            f"{move} $0, {name};", [type], [], (), "nounwind" if special.varies else PURE
        )[0]

    def read(self, operand: ptx.Operand, bits: int, is_real: bool = False) -> Node:
        """Returns an operand's lowest bits."""
        if isinstance(operand, ptx.Name):
            value = self.named(operand.text)
            is_short = bits == 32 and value.type == GENERIC and operand.text not in self.registers
            return self.resize(self.in_window(value) if is_short else value, bits)
        match operand:
            case ptx.Number(number):
                return constant(
                    bool(number) if bits == 1 else number_bits(operand, bits, is_real), bits
                )
            case ptx.Negated(ptx.Negated(inner)):
                return self.read(inner, 1)
            case ptx.Negated(inner):
                value = self.read(inner, 1)
                is_known = value.number is not None
                return constant(not value.number, 1) if is_known else self.binary("xor", value, 1)
            case ptx.Arithmetic("+" | "-" as sign, left, right):
                opcode = ptx.OPERATORS[sign].opcode
                return self.binary(opcode, self.read(left, bits), self.read(right, bits))
            case ptx.Group("{", [only]):
                return self.read(only, bits, is_real)
        raise ValueError

    def write(self, operand: ptx.Operand, value: Node, signed: bool = False) -> None:
        """Sets a register, which may be wider than the value."""
        match operand:
            case ptx.Name("_"):
                pass
            case ptx.Name(name) if type := self.registers[name].type:
                self.set(name, self.resize(value, type.bits, signed))
            case ptx.Group("{", [only]):
                self.write(only, value, signed)
            case _:
                raise ValueError


def bits_of(value: Node) -> str:
    """Returns the integer type that is as wide as a value."""
    return f"i{value.bits}"


def listed(count: int) -> str:
    """Returns the part of a form that lists its first arguments."""
    return ", ".join([f"{{{index}}}" for index in range(count)])


def split_address(operand: ptx.Operand) -> tuple[ptx.Operand, int]:
    """Returns the register or variable in an address, and the constant that is added to it."""
    match operand:
        case ptx.Memory([inner]):
            return split_address(inner)
        case ptx.Arithmetic("+" | "-" as sign, left, ptx.Number(int(step))):
            base, offset = split_address(left)
            return base, offset + step if sign == "+" else offset - step
    return operand, 0
