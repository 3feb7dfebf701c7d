"""Functions and their blocks. A body is split into instructions when first asked for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from instrument.ir.debug import Frame
from instrument.ir.instruction import Instruction
from instrument.ir.reader import (
    EXPRESSIONS,
    NAME,
    IRSyntaxError,
    Reader,
    parse_type,
    substitute,
    symbols_in,
)
from instrument.ir.types import LABEL, PTR, FunctionType, Type
from instrument.ir.values import Value, spell, unspell

if TYPE_CHECKING:
    from instrument.ir.module import Module

LINKAGES = (
    *("private", "internal", "available_externally", "linkonce", "weak", "common", "appending"),
    *("extern_weak", "linkonce_odr", "weak_odr", "external"),
)
_FUNCTION_NAME = re.compile(rf"@({NAME})\(")
_LABEL = re.compile(rf"({NAME}):")
_KERNEL_CONVENTIONS = {"ptx_kernel", "spir_kernel", "amdgpu_kernel"}


@dataclass(frozen=True)
class Parameter:
    """A function's formal parameter."""

    type: Type
    reference: str = ""
    """Its `%name`; empty in a declaration."""
    attributes: tuple[str, ...] = ()

    @property
    def value(self) -> Value:
        return Value(self.type, self.reference)

    @property
    def by_value(self) -> Type | None:
        """The type of the struct, if this is a pointer to one that is passed by value."""
        passed = next((word for word in self.attributes if word.startswith("byval(")), None)
        return parse_type(passed[len("byval(") : -1]) if passed else None

    @property
    def alignment(self) -> int | None:
        """The alignment of what it points to, if an attribute states one."""
        return next((int(word[6:]) for word in self.attributes if word.startswith("align ")), None)

    def __str__(self) -> str:
        return " ".join([str(self.type), *self.attributes, self.reference]).rstrip()


@dataclass(frozen=True)
class Signature:
    """A function's first line, less its name."""

    prefix: tuple[str, ...]
    """Linkage, calling convention and the result's attributes."""
    result: Type
    parameters: tuple[Parameter, ...]
    variadic: bool
    suffix: tuple[str, ...]
    """The attribute group, comdat, alignment, `!dbg` and so on."""


class Block:
    """A basic block, which holds its instructions as a doubly linked list."""

    def __init__(self, function: Function, reference: str, heading: str | None = None) -> None:
        self.function = function
        self.label = Value(LABEL, reference)
        self.first: Instruction | None = None
        self.last: Instruction | None = None
        self._heading = heading

    def __repr__(self) -> str:
        return f"<Block {self.label.text} of {self.function.name}>"

    @property
    def instructions(self) -> list[Instruction]:
        """A snapshot, so the block may be edited while iterating."""
        found, instruction = [], self.first
        while instruction:
            found.append(instruction)
            instruction = instruction.next
        return found

    @property
    def terminator(self) -> Instruction:
        if not self.last or not self.last.is_terminator:
            raise ValueError(f"{self} has no terminator")
        return self.last

    @property
    def successors(self) -> list[Block]:
        return self.terminator.successors

    @property
    def phis(self) -> list[Instruction]:
        found, instruction = [], self.first
        while instruction and instruction.opcode == "phi":
            found.append(instruction)
            instruction = instruction.next
        return found

    def insert(self, text: str, before: Instruction | None = None) -> Instruction:
        """Adds an instruction, given as text, before another or else at the end."""
        instruction = Instruction(self.function, "  " + text.lstrip())
        self._link(instruction, before)
        self.function._remember(instruction)
        return instruction

    def split(self, before: Instruction) -> Block:
        """Moves `before` and all after it to a new block; this one is left with no terminator."""
        tail = self.function.add_block(after=self)
        tail.first, tail.last, self.last = before, self.last, before.previous
        if before.previous:
            before.previous.next = None
        else:
            self.first = None
        before.previous = None
        for instruction in tail.instructions:
            instruction.block = tail
        for successor in tail.successors if tail.last and tail.last.is_terminator else ():
            successor.replace_predecessor(self, tail)
        return tail

    def replace_predecessor(self, old: Block, new: Block) -> None:
        """Makes the phis take from `new` what they took from `old`."""
        for phi in self.phis:
            phi.rename({old.label.text: new.label.text})

    def _link(self, instruction: Instruction, before: Instruction | None) -> None:
        previous = before.previous if before else self.last
        instruction.block, instruction.previous, instruction.next = self, previous, before
        if previous:
            previous.next = instruction
        else:
            self.first = instruction
        if before:
            before.previous = instruction
        else:
            self.last = instruction

    def _unlink(self, instruction: Instruction) -> None:
        self.function._forget(instruction)
        if instruction.previous:
            instruction.previous.next = instruction.next
        else:
            self.first = instruction.next
        if following := instruction.next:
            following.previous = instruction.previous
            following.debug_records = instruction.debug_records + following.debug_records
        else:
            self.last = instruction.previous
        instruction.block = instruction.previous = instruction.next = None


class Function:
    """A function's definition or declaration, kept as text until it is looked into."""

    def __init__(self, module: Module, text: str) -> None:
        self.module = module
        self._header, _, self._body = text.partition("\n")
        found = _FUNCTION_NAME.search(self._header)
        if not found:
            raise IRSyntaxError(f"not a function: {self._header[:300]}")
        self.name = unspell(found[1])
        self._edited = False
        self._last_name = 0
        self._labels: dict[str, Block] = {}
        self._definitions: dict[str, Instruction] = {}
        self._users: defaultdict[str, dict[Instruction, None]] | None = None
        self._in_records: set[str] = set()
        self._expressions: dict[str, Instruction] = {}

    def __repr__(self) -> str:
        return f"<Function {self.name}>"

    @property
    def value(self) -> Value:
        return Value(PTR, "@" + spell(self.name))

    @property
    def is_declaration(self) -> bool:
        return self._header.startswith("declare")

    @property
    def is_kernel(self) -> bool:
        return not _KERNEL_CONVENTIONS.isdisjoint(self._header.partition("@")[0].split())

    @cached_property
    def signature(self) -> Signature:
        reader = Reader(self._header)
        reader.take()
        prefix = reader.attributes_before_type()
        result = reader.type()
        reader.take()
        reader.expect("(")
        parameters, variadic = [], False
        while not reader.accept(")"):
            if not (variadic := reader.accept("...")):
                type, attributes = reader.type(), reader.attributes_before_value()
                reference = reader.take() if reader.peek()[:1] == "%" else ""
                parameters.append(Parameter(type, reference, tuple(attributes)))
            reader.accept(",")
        suffix = reader.remaining_attributes()
        return Signature(tuple(prefix), result, tuple(parameters), variadic, tuple(suffix))

    def set_signature(self, signature: Signature) -> None:
        """Rewrites the first line. Calls are not changed."""
        if len(signature.parameters) != len(self.parameters) and self.blocks:
            self._edited = True  # the entry block's implicit number depends on the parameters
        self._header = self._print_header(self.name, signature)
        self.__dict__["signature"] = signature

    def _print_header(self, name: str, signature: Signature) -> str:
        rest = ["..."] if signature.variadic else []
        parameters = ", ".join([*map(str, signature.parameters), *rest])
        words = [*signature.prefix, f"{signature.result} @{spell(name)}({parameters})"]
        words += signature.suffix
        return " ".join(["declare", *words] if self.is_declaration else ["define", *words, "{"])

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.signature.parameters

    @property
    def type(self) -> FunctionType:
        types = tuple(parameter.type for parameter in self.parameters)
        return FunctionType(self.signature.result, types, self.signature.variadic)

    @property
    def linkage(self) -> str:
        return next((word for word in self.signature.prefix if word in LINKAGES), "external")

    @linkage.setter
    def linkage(self, linkage: str) -> None:
        local = linkage in ("internal", "private")
        dropped = (*LINKAGES, "hidden", "protected") if local else LINKAGES
        prefix = (linkage, *(word for word in self.signature.prefix if word not in dropped))
        suffix = tuple(w for w in self.signature.suffix if not (local and w.startswith("comdat")))
        self.set_signature(replace(self.signature, prefix=prefix, suffix=suffix))

    @property
    def attributes(self) -> list[str]:
        """Its attributes, such as `noinline`. Assign a list to change them."""
        return self.module._expand_attributes(w for w in self.signature.suffix if w[0] == "#")

    @attributes.setter
    def attributes(self, attributes: Iterable[str]) -> None:
        suffix = [word for word in self.signature.suffix if word[0] != "#"]
        if group := self.module._attribute_group(attributes):
            suffix.insert(sum("unnamed_addr" in w or "addrspace(" in w for w in suffix[:2]), group)
        self.set_signature(replace(self.signature, suffix=tuple(suffix)))

    @property
    def subprogram(self) -> str | None:
        """The reference of its debug information."""
        return next((w.split()[1] for w in self.signature.suffix if w.startswith("!dbg ")), None)

    @property
    def location(self) -> Frame | None:
        return self.module.metadata.stack(self.subprogram)[0] if self.subprogram else None

    @cached_property
    def blocks(self) -> list[Block]:
        """Its blocks in printed order; the first is the entry."""
        if self.is_declaration:
            return []
        numbers = [int(p.reference[1:]) for p in self.parameters if p.reference[1:].isdigit()]
        blocks: list[Block] = []
        records: list[str] = []
        for line in self._body.split("\n")[:-1]:
            if label := _LABEL.match(line):
                blocks.append(Block(self, "%" + label[1], line))
            elif line.startswith("    #dbg_"):
                records.append(line)
                self._in_records.update(symbols_in(line, "%"))
            elif line.startswith(("   ", "  ]")) and blocks and blocks[-1].last:
                blocks[-1].last._text += "\n" + line
            elif line:
                if not blocks:
                    blocks.append(Block(self, f"%{max(numbers, default=-1) + 1}"))
                instruction = Instruction(self, line)
                if records:
                    instruction.debug_records, records = tuple(records), []
                blocks[-1]._link(instruction, None)
                if instruction.reference:
                    self._definitions[instruction.reference] = instruction
        self._labels = {block.label.text: block for block in blocks}
        return blocks

    @property
    def instructions(self) -> Iterator[Instruction]:
        """A snapshot of its instructions, so the function may be edited while iterating."""
        for instructions in [block.instructions for block in self.blocks]:
            yield from instructions

    def block(self, label: Value) -> Block:
        if not self.blocks or label.text not in self._labels:
            raise KeyError(f"{self.name} has no block {label.text}")
        return self._labels[label.text]

    def add_block(self, after: Block | None = None) -> Block:
        block = Block(self, self.new_reference())
        self.blocks.insert(self.blocks.index(after) + 1 if after else len(self.blocks), block)
        self._labels[block.label.text] = block
        self._edited = True
        return block

    def new_reference(self) -> str:
        """Returns a `%name` that is not in use."""
        while True:
            self._last_name += 1
            reference = f"%i.{self._last_name}"
            if not self._is_taken(reference):
                return reference

    def _is_taken(self, reference: str) -> bool:
        return (
            bool(self.blocks) and (reference in self._definitions or reference in self._labels)
        ) or any(parameter.reference == reference for parameter in self.parameters)

    def definition(self, value: Value) -> Instruction | None:
        """Returns the instruction, or the constant expression, that computes `value`."""
        if value.is_local:
            return self._definitions.get(value.text) if self.blocks else None
        if value.text.partition(" ")[0] not in EXPRESSIONS:
            return None
        if value.text not in self._expressions:
            self._expressions[value.text] = Instruction(self, value.text)
        return self._expressions[value.text]

    def users(self, value: Value) -> list[Instruction]:
        """Returns the instructions that use a local value or a block's label."""
        if self._users is None:
            self._users = defaultdict(dict)
            for instruction in self.instructions:
                self._index_uses(instruction)
        return list(self._users.get(value.text, ()))

    def replace_uses(self, old: Value, new: Value, *, keep: Iterable[Instruction] = ()) -> None:
        """Makes the users of a local value, except those in `keep`, use another."""
        kept = set(keep)
        for user in self.users(old):
            if user not in kept:
                user.rename({old.text: new.text}, result=False)
        if not kept:
            self._rename_in_records(old.text, new.text)

    def mentioned_symbols(self) -> set[str]:
        """Returns the names of the functions and variables that it uses, without decoding it."""
        return {unspell(symbol[1:]) for symbol in symbols_in(str(self), "@")[1:]}

    def _rename_in_records(self, old: str, new: str) -> None:
        if old in self._in_records:
            self._in_records.remove(old)
            self._in_records.add(new)
            for instruction in self.instructions:
                if records := instruction.debug_records:
                    instruction.debug_records = tuple(substitute(r, {old: new}) for r in records)

    @staticmethod
    def _used_by(instruction: Instruction) -> list[str]:
        return symbols_in(instruction.text, "%")[bool(instruction.reference) :]

    def _index_uses(self, instruction: Instruction) -> None:
        if self._users is not None:
            for reference in self._used_by(instruction):
                self._users[reference][instruction] = None

    def _remember(self, instruction: Instruction) -> None:
        self._edited = True
        if instruction.reference:
            self._definitions[instruction.reference] = instruction
        self._index_uses(instruction)

    def _forget(self, instruction: Instruction) -> None:
        self._edited = True
        if instruction.reference and self._definitions.get(instruction.reference) is instruction:
            del self._definitions[instruction.reference]
        if self._users is not None:
            for reference in self._used_by(instruction):
                self._users[reference].pop(instruction, None)

    def _name_misplaced_numbers(self) -> None:
        """Names the numbered values that have moved, since LLVM wants numbers in rising order."""
        highest, names = -1, {}
        for block in self.blocks:
            for reference in (block.label.text, *(i.reference for i in block.instructions)):
                if reference and reference[1:].isdigit():
                    if int(reference[1:]) < highest:
                        names[reference] = self.new_reference()
                    highest = max(highest, int(reference[1:]))
        for old, new in names.items():
            for instruction in (*self.users(Value(LABEL, old)), self._definitions.get(old)):
                if instruction:
                    instruction.rename({old: new})
            self._rename_in_records(old, new)
            if moved := self._labels.pop(old, None):
                moved.label, moved._heading, self._labels[new] = Value(LABEL, new), None, moved

    def __str__(self) -> str:
        if not self._edited:
            return f"{self._header}\n{self._body}" if self._body else self._header
        self._name_misplaced_numbers()
        lines = [self._header]
        for index, block in enumerate(self.blocks):
            if index:
                lines.append("")
            lines.append(block._heading or f"{block.label.text[1:]}:")
            for instruction in block.instructions:
                lines += (*instruction.debug_records, instruction.text)
        return "\n".join([*lines, "}"])
