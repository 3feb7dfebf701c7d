"""What the registers of an asm statement hold, as IR that can be built before it.

Addresses and predicates are often computed inside the statement, by a few simple instructions.
"""

from __future__ import annotations

import contextlib
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from instrument import ir
from instrument.dialects import clusters
from instrument.dialects.core import Undecodable
from instrument.ptx import syntax as ptx
from instrument.ptx.instructions import TYPES, destinations
from instrument.sites import Operand, Space

_ADDRESS_SPACES: dict[str, int] = {"shared": 3, "constant": 4, "const": 4, "local": 5}
_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "<<": "shl", "&": "and", "|": "or", "^": "xor"}
_COMPARISONS = {"lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge", "eq": "eq", "ne": "ne"}
_ORDERED = ("lt", "le", "gt", "ge")  # signed or not, as the type says
_CONSTRAINTS = {1: "r", 16: "h", 32: "r", 64: "l"}
_FIXED_REGISTER = re.compile(r"%(n?(tid|ctaid)\.[xyz]|laneid|cluster_n?ctarank)")
_IN_CLUSTER = ir.PointerType(7)


@dataclass(frozen=True)
class _Content:
    """What is known of one register."""

    build: Operand
    origin: ir.Value | None = None
    """The argument that it is an offset from."""
    is_predicate: bool = False


class Registers:
    """The registers of one statement, which `execute` follows from instruction to instruction."""

    def __init__(self, call: ir.Instruction, assembly: ir.InlineAssembly) -> None:
        self._call = call
        self._bindings = ptx.bindings(assembly)
        self._statements = ptx.parse(assembly.template)
        self._contents: dict[ptx.Operand, _Content] = {}
        self._written: set[ptx.Operand] = set()
        self._written_since: dict[ptx.Operand, set[ptx.Operand]] = {}
        """The registers written since the first branch to each label that is still ahead."""
        self._labels: set[ptx.Operand] = set()
        for index, binding in enumerate(self._bindings):
            if binding.argument is not None:
                self._contents[ptx.Placeholder(index)] = self._argument(binding.argument)

    def _argument(self, index: int) -> _Content:
        given = self._call.arguments[index]
        return _Content(lambda _: self._call.arguments[index], given, given.type == ir.I1)

    def constant(self, operand: ptx.Operand) -> int | None:
        if isinstance(operand, ptx.Number):
            return int(operand.value)
        if isinstance(operand, ptx.Placeholder) and operand.index < len(self._bindings):
            binding = self._bindings[operand.index]
            if binding.argument is not None and binding.result is None:
                return self._call.arguments[binding.argument].as_int
        return None

    def given(self, operand: ptx.Operand) -> Operand | None:
        """Returns a literal or an input of the statement as it is, and None for anything else."""
        if isinstance(operand, ptx.Number):
            return self.read(operand, ir.I32)
        if isinstance(operand, ptx.Placeholder) and operand.index < len(self._bindings):
            index = self._bindings[operand.index].argument
            return None if index is None else self._argument(index).build
        return None

    def is_predicate(self, operand: ptx.Operand) -> bool:
        return self.constant(operand) is None and self._content(operand).is_predicate

    def read(self, operand: ptx.Operand, type: ir.IntType) -> Operand:
        """Returns an operand's value, or raises Undecodable if that is not known beforehand."""
        if isinstance(operand, ptx.Number):
            bits = operand.value
            if isinstance(bits, float):
                bits = int.from_bytes(struct.pack(">d" if type.bits > 32 else ">f", bits))
            return lambda _: ir.Value.integer(type, bits)
        # A constant of the right type is read late, as a tool may replace it: synccheck does masks.
        known, content = self.constant(operand), self._contents.get(operand)
        if known is not None and not (content and content.origin and content.origin.type == type):
            return lambda _: ir.Value.integer(type, known)
        if isinstance(operand, ptx.Negated):
            inner = self.read(operand.operand, ir.I1)
            return lambda builder: builder.convert(builder.binary("xor", inner(builder), 1), type)
        if isinstance(operand, ptx.Arithmetic) and operand.operator in _OPERATORS:
            return self._binary(_OPERATORS[operand.operator], operand.left, operand.right, type)
        if isinstance(operand, ptx.Group) and operand.items and operand.bracket != "|":
            part = ir.IntType(max(1, type.bits // len(operand.items)))
            return _packed([self.read(item, part) for item in operand.items], type)
        content = self._content(operand)
        return lambda builder: builder.convert(content.build(builder), type)

    def read_if_known(self, operand: ptx.Operand, type: ir.IntType) -> Operand | None:
        try:
            return self.read(operand, type)
        except Undecodable:
            return None

    def address(self, operand: ptx.Operand, space: Space) -> tuple[Operand, ir.Value | None]:
        """Returns a generic pointer for an address in `space`, and the argument it comes from."""
        offset = 0
        while (
            isinstance(operand, ptx.Arithmetic)
            and operand.operator in "+-"
            and (known := self.constant(operand.right)) is not None
        ):
            offset += known if operand.operator == "+" else -known
            operand = operand.left
        is_named = isinstance(operand, ptx.Name | ptx.Placeholder)
        content = self._content(operand) if is_named else _Content(self.read(operand, ir.I64))
        type = ir.PointerType(_ADDRESS_SPACES.get(space, 0))

        def build(builder: ir.Builder) -> ir.Value:
            base = content.build(builder)
            if type != ir.PTR and base.type == ir.PTR:
                base = builder.convert(base, ir.I64)  # PTX takes the bits as they are
            return builder.offset(builder.convert(builder.convert(base, type), ir.PTR), offset)

        return build, content.origin

    def address_in_cluster(self, operand: ptx.Operand) -> Operand:
        """Returns a generic pointer for an address that may be in any block's shared memory."""
        given = self._contents.get(operand) if isinstance(operand, ptx.Placeholder) else None
        if given and given.origin and given.origin.type == _IN_CLUSTER:
            return lambda builder: builder.convert(given.build(builder), ir.PTR)
        bits = self.read(operand, ir.I64)
        return lambda builder: clusters.to_generic(builder, bits(builder))

    def result(self, at: ptx.Operation, operand: ptx.Operand, type: ir.IntType) -> Operand | None:
        """Returns what `at` left in `operand`, if the statement hands that out unchanged."""
        items = operand.items if isinstance(operand, ptx.Group) else (operand,)
        position = next(index for index, each in enumerate(self._statements) if each is at)
        later = [
            each for each in self._statements[position + 1 :] if isinstance(each, ptx.Operation)
        ]
        overwritten = {written for each in later for written in destinations(each)}
        parts = []
        for item in items:
            if not isinstance(item, ptx.Placeholder) or item in overwritten:
                return None
            if (index := self._bindings[item.index].result) is None:
                return None
            parts.append(self._output(index, ir.IntType(type.bits // len(items))))
        return _packed(parts, type)

    def _output(self, index: int, type: ir.IntType) -> Operand:
        def build(builder: ir.Builder) -> ir.Value:
            whole = self._call.value
            several = isinstance(whole.type, ir.StructType | ir.NamedType)
            return builder.convert(builder.extract(whole, index) if several else whole, type)

        return build

    def execute(self, statement: ptx.Statement) -> None:
        """Accounts for a statement: its destinations become known or unknown."""
        if isinstance(statement, ptx.Label):
            self._labels.add(label := ptx.Name(statement.name))
            self._forget(self._written_since.pop(label, ()))  # what wrote them may be skipped
        if not isinstance(statement, ptx.Operation):
            return
        if statement.opcode == "bra" and self._labels.isdisjoint(statement.operands):
            self._written_since.setdefault(next(iter(statement.operands), ptx.Name("")), set())
        elif statement.opcode in ("bra", "brx"):
            self._forget(self._written)  # or repeated
        try:
            computed = None if statement.predicate else self._compute(statement)
        except (Undecodable, LookupError, ValueError):
            computed = None
        written = destinations(statement)
        for registers in (self._written, *self._written_since.values()):
            registers.update(written)
        self._forget(written)
        if computed and len(written) == 1:
            self._contents[written[0]] = computed

    def _forget(self, registers: Iterable[ptx.Operand]) -> None:
        for register in registers:
            self._contents.pop(register, None)

    def _compute(self, operation: ptx.Operation) -> _Content | None:
        opcode, modifiers, sources = operation.opcode, operation.modifiers, operation.operands[1:]
        named = TYPES.get(modifiers[-1])
        if not named or named.is_real or named.count > 1:
            return None
        type, bits, signed = ir.IntType(named.bits), named.bits, named.signed
        if opcode == "mov":
            return self._contents.get(sources[0]) or _Content(
                self.read(sources[0], type), is_predicate=bits == 1
            )
        if opcode == "cvta":
            return self._convert_address(modifiers, sources[0], type)
        if opcode == "mapa":
            given, rank = self.read(sources[0], ir.I64), self.read(sources[1], ir.I32)
            space = ".shared::cluster" if "shared::cluster" in modifiers else ""
            return _Content(lambda at: clusters.map_to_rank(at, given(at), rank(at), space))
        if opcode == "cvt" and len(modifiers) == 2 and modifiers[0][0] in "su":
            source, wanted = self.read(sources[0], type), ir.IntType(TYPES[modifiers[0]].bits)
            if signed and wanted.bits > bits:
                return _Content(lambda builder: builder.cast("sext", source(builder), wanted))
            return _Content(lambda builder: builder.convert(source(builder), wanted))
        if opcode == "setp" and len(modifiers) == 2 and modifiers[0] in (*_COMPARISONS, *_ORDERED):
            test = _COMPARISONS.get(modifiers[0], "us"[signed] + modifiers[0])
            left, right = (self.read(source, type) for source in sources)
            return _Content(
                lambda builder: builder.compare(test, left(builder), right(builder)), None, True
            )
        if opcode == "selp":
            first, second = (self.read(source, type) for source in sources[:2])
            holds = self.read(sources[2], ir.I1)
            return _Content(lambda at: at.select(holds(at), first(at), second(at)))
        if opcode == "shr" and self.constant(sources[1]) in range(bits):
            return _Content(
                self._binary("ashr" if signed else "lshr", sources[0], sources[1], type)
            )
        if opcode in ("mul", "mad") and modifiers[:-1] in (("lo",), ("wide",)):
            return self._product(sources, type, signed, is_wide=modifiers[0] == "wide")
        if opcode == "not":
            inverted = self._binary("xor", sources[0], ptx.Number(-1), type)
            return _Content(inverted, is_predicate=bits == 1)
        if opcode in _OPERATORS.values() and len(modifiers) == 1:
            origin = self._contents.get(sources[0]) if opcode in ("add", "sub") else None
            combined = self._binary(opcode, sources[0], sources[1], type)
            return _Content(combined, origin.origin if origin else None, bits == 1)
        return None

    def _product(
        self, sources: tuple[ptx.Operand, ...], type: ir.IntType, signed: bool, *, is_wide: bool
    ) -> _Content:
        """Returns the product of the first two sources, plus any third."""
        whole = ir.IntType(type.bits << is_wide)
        factors = [self.read(each, type) for each in sources[:2]]
        addend = self.read(sources[2], whole) if sources[2:] else None

        def build(builder: ir.Builder) -> ir.Value:
            left, right = (
                builder.cast("sext" if signed else "zext", f(builder), whole) for f in factors
            )
            product = builder.binary("mul", left, right)
            return builder.binary("add", addend(builder), product) if addend else product

        base = self._contents.get(sources[2]) if addend else None
        return _Content(build, base.origin if base else None)

    def _convert_address(
        self, modifiers: tuple[str, ...], source: ptx.Operand, type: ir.IntType
    ) -> _Content:
        content = self._content(source)
        if modifiers[0] == "shared::cluster":
            return _Content(self.address_in_cluster(source))
        space = ir.PointerType(_ADDRESS_SPACES.get(modifiers[-2].partition("::")[0], 0))
        before, after = (ir.PTR, space) if modifiers[0] == "to" else (space, ir.PTR)

        def build(builder: ir.Builder) -> ir.Value:
            given = content.build(builder)
            if given.type != before:
                given = builder.convert(builder.convert(given, type), before)
            return builder.convert(given, after)

        return _Content(build, content.origin)

    def _binary(
        self, opcode: str, left: ptx.Operand, right: ptx.Operand, type: ir.IntType
    ) -> Operand:
        first, second = self.read(left, type), self.read(right, type)
        return lambda builder: builder.binary(opcode, first(builder), second(builder))

    def _content(self, operand: ptx.Operand) -> _Content:
        if operand in self._contents:
            return self._contents[operand]
        if not isinstance(operand, ptx.Name) or operand in self._written:
            raise Undecodable
        return self._from_outside(operand.text)

    def _from_outside(self, name: str) -> _Content:
        """Returns a variable's address, a special register, or another statement's register."""
        function = self._call.function
        if variable := function.module.variable(name):
            return _Content(lambda _: variable.value, variable.value)
        if declared_bits(self._statements, name):
            raise Undecodable
        bits = 32 if _FIXED_REGISTER.fullmatch(name) else None
        for other in () if bits else function.instructions:
            if ".reg" in other.text and (assembly := other.assembly):
                with contextlib.suppress(ptx.PTXSyntaxError):
                    bits = bits or declared_bits(ptx.parse(assembly.template), name)
        if bits not in _CONSTRAINTS or "$" in name:
            raise Undecodable
        type = ir.IntType(32 if bits == 1 else bits)
        move = f"selp.b32 $0, 1, 0, {name};" if bits == 1 else f"mov.b{bits} $0, {name};"
        call = f'call {type} asm sideeffect "{move}", "={_CONSTRAINTS[bits]}"()'
        return _Content(lambda builder: builder.emit(call, type), is_predicate=bits == 1)


def declared_bits(statements: Iterable[ptx.Statement], name: str) -> int | None:
    """Returns the width of a scalar register that one of the statements declares."""
    for each in statements:
        if isinstance(each, ptx.Declaration) and name in each.names and len(each.modifiers) == 2:
            type = TYPES.get(each.modifiers[1])
            return type.bits if type and each.modifiers[0] == "reg" else None
    return None


def _packed(parts: list[Operand], type: ir.IntType) -> Operand:
    def build(builder: ir.Builder) -> ir.Value:
        whole = builder.convert(parts[0](builder), type)
        for position, part in enumerate(parts[1:], 1):
            wide = builder.convert(part(builder), type)
            shifted = builder.binary("shl", wide, position * type.bits // len(parts))
            whole = builder.binary("or", whole, shifted)
        return whole

    return build
