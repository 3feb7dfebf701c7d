"""Parses a function's body into basic blocks, in which each name means one thing."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from instrument.ptx import forms
from instrument.ptx.declarations import (
    NAME,
    Variable,
    excerpt,
    parse_declaration,
    parse_parameters,
)
from instrument.ptx.emitter import Unsupported
from instrument.ptx.lines import Lines
from instrument.ptx.module import INLINE_END, INLINE_START, Function
from instrument.ptx.syntax import (
    MAX_NESTING,
    Arithmetic,
    Group,
    Memory,
    Name,
    Negated,
    Number,
    Operand,
    Operation,
    PTXSyntaxError,
    parse_operands,
)

MAX_BODY_BYTES = 1 << 24
ENDS_BLOCK = frozenset(["bra", "brx", "ret", "exit", "trap"])
COMPILER_BARRIER = "clobber"
"""This opcode of ours stands for an empty asm statement, which no access may be moved across."""

_STATEMENT = re.compile(
    rf"""[\s;]*+(?:
      \.loc\s(?P<place>[^\n]*) | \.file\s[^\n]*
    | (?P<mark>[{{}}{INLINE_START}{INLINE_END}])
    | (?P<label>{NAME})\s*:(?!:)
      (?:\s*\.(?P<table>branchtargets|calltargets|callprototype)\b(?P<entries>[^;]*);)?
    | (?P<directive>\.[^;]*);
    | (?:@\s*(?P<guard>!?\s*{NAME})\s+)?(?P<mnemonic>[a-z][\w:]*+(?:\s*\.[\w:]+)*+)(?P<rest>[^;]*);
    | (?P<other>.)|\Z)""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_OPERAND = re.compile(r"(?:[^,\[{(]++|\[[^\]]*\]|\{[^}]*\}|\([^()]*\))++")
_SIMPLE = re.compile(rf"({NAME}(?:\.\w+)?)|\[({NAME})(?:\+(-?[1-9]\d{{0,18}}|0))?\]", re.ASCII)
_PROTOTYPE = re.compile(r"\s*(?:\(([^()]*)\))?\s*_\s*(?:\(([^()]*)\))?")
_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,8})")
# Assembly could not name these spaces, which lifted code reaches by generic addresses.
GENERIC_SPACES = frozenset(["local", "const", "param", "param::entry", "param::func"])


@dataclass(slots=True, eq=False)
class Statement:
    """An instruction, with where it came from."""

    operation: Operation
    location: str = ""
    is_inline: bool = False
    """It was inline assembly in the source, which the compiler may have been told not to move."""
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Block:
    """A basic block. Only its last statement may jump, and that one alone may be guarded then."""

    statements: list[Statement] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)
    """The targets of its jump come before the block that it may fall into."""
    forbids_unrolling: bool = False


@dataclass(frozen=True)
class Prototype:
    """The results and parameters of what an indirect call may reach."""

    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]


@dataclass(eq=False)
class _Scope:
    """The names between two braces. Each gets `suffix`, which tells it from those of others."""

    outer: _Scope | None
    suffix: str
    depth: int = 0
    names: set[str] = field(default_factory=set)
    ranges: dict[str, Variable] = field(default_factory=dict)


class Body:
    """A function's blocks, and what it declares."""

    def __init__(self, function: Function, lines: Lines) -> None:
        if len(function.body or "") > MAX_BODY_BYTES:
            raise Unsupported(f"more than {MAX_BODY_BYTES >> 20} MiB of PTX in one function")
        self.variables = {each.name: each for each in (*function.results, *function.parameters)}
        self.prototypes: dict[str, Prototype] = {}
        self.blocks = [Block(), Block()]
        """The first is empty, so that nothing jumps to it."""
        self._function, self._lines = function, lines
        self._labels: dict[str, Block] = {}
        self._tables: dict[str, tuple[list[str], _Scope]] = {}
        self._scope = _Scope(None, "")
        self._scoped: list[tuple[Statement, _Scope]] = []
        self._resolved: dict[tuple[str, _Scope], str] = {}
        self.entry_location = self._location = lines.start(function)
        self._is_inline, self._has_inline_line, self._inline_start = False, False, 0
        for found in _STATEMENT.finditer(function.body or ""):
            self._take(found)
        self._add(Operation("ret", (), ()))
        for statement, scope in self._scoped:  # only now, as a label may follow its uses
            self._resolve(statement, scope)
        self._connect()

    def _take(self, found: re.Match[str]) -> None:
        kind = found.lastgroup
        if kind == "rest":
            opcode, *modifiers = "".join(found["mnemonic"].split()).split(".")
            guard = _operand(found["guard"]) if found["guard"] else None
            operation = Operation(opcode, tuple(modifiers), _operands(found["rest"]), guard)
            forms.check(operation)
            self._add(operation)
        elif kind == "place":
            # Newer LLVM counts the lines of an asm statement on from that of its source.
            if not (self._is_inline and self._has_inline_line):
                self._location = self._lines.locate(found["place"]) or self._location
            self._has_inline_line = self._is_inline
        elif kind == "label":
            self._scope.names.add(found["label"])
            self._start_block(found["label"] + self._scope.suffix)
        elif kind == "entries":
            self._add_table(found["label"], found["table"], found["entries"])
        elif kind == "mark":
            self._take_mark(found["mark"], found.start())
        elif kind == "directive":
            self._declare(found["directive"])
        elif kind == "other":
            raise PTXSyntaxError(f"{excerpt(found.string[found.start(kind) :])} is no statement")

    def _take_mark(self, mark: str, position: int) -> None:
        if mark == "{":
            if self._scope.depth >= MAX_NESTING:
                raise PTXSyntaxError(f"braces are nested more than {MAX_NESTING} deep")
            self._scope = _Scope(self._scope, f"#{position}", self._scope.depth + 1)
        elif mark != "}":
            self._is_inline, self._has_inline_line = mark == INLINE_START, False
            last = self.blocks[-1].statements[-1:]
            is_repeated = any(each.operation.opcode == COMPILER_BARRIER for each in last)
            if not self._is_inline and self._inline_start == len(self._scoped) and not is_repeated:
                self._add(Operation(COMPILER_BARRIER, (), ()))
            self._inline_start = len(self._scoped)
        elif self._scope.outer:
            self._scope = self._scope.outer

    def _start_block(self, label: str) -> None:
        if label in self._labels:
            raise PTXSyntaxError(f"there are two labels {label[:200]}")
        if self.blocks[-1].statements:
            self.blocks.append(Block())
        self._labels[label] = self.blocks[-1]

    def _add(self, operation: Operation) -> None:
        if operation.predicate and _needs_own_block(operation):
            skip = f"#{len(self._scoped)}"
            self._add(Operation("bra", (), (Name(skip),), Negated(operation.predicate)))
            self._add(Operation(operation.opcode, operation.modifiers, operation.operands))
            self._start_block(skip)
            return
        statement = Statement(operation, self._location, self._is_inline)
        self.blocks[-1].statements.append(statement)
        self._scoped.append((statement, self._scope))
        if operation.opcode in ENDS_BLOCK:
            self.blocks.append(Block())

    def _add_table(self, label: str, kind: str, entries: str) -> None:
        self._scope.names.add(label)
        label, names = label + self._scope.suffix, entries.replace(",", " ").split()
        if kind == "branchtargets":
            self._tables[label] = names, self._scope
        elif kind == "calltargets":
            first = self._function.module.functions[names[0]]
            self.prototypes[label] = Prototype(first.results, first.parameters)
        elif found := _PROTOTYPE.match(entries):
            self.prototypes[label] = Prototype(*map(parse_parameters, found.groups("")))

    def _declare(self, directive: str) -> None:
        if directive.startswith(".pragma"):
            self.blocks[-1].forbids_unrolling |= '"nounroll"' in directive
            return
        for variable in parse_declaration(directive):
            if variable.space == "reg" and (variable.dimensions or not variable.type):
                raise Unsupported(f"the vector register {variable.name[:200]}")
            if variable.count is not None:
                self._scope.ranges[variable.name] = variable
            elif variable.space not in ("global", "const"):  # which the module has
                self._scope.names.add(variable.name)
                self.variables[variable.name + self._scope.suffix] = variable

    def _unique(self, name: str, scope: _Scope) -> str:
        if known := self._resolved.get((name, scope)):
            return known
        stem, dot, selector = name.partition(".")
        numbered = _NUMBERED.fullmatch(stem)
        listed = scope.ranges.get(numbered[1]) if numbered else None
        if numbered and listed and int(numbered[2]) < (listed.count or 0):
            self.variables[stem + scope.suffix] = listed
        elif stem not in scope.names:
            return self._unique(name, scope.outer) if scope.outer else name
        self._resolved[name, scope] = stem + scope.suffix + dot + selector
        return self._resolved[name, scope]

    def _resolve(self, statement: Statement, scope: _Scope) -> None:
        old = statement.operation
        found = {name: self._unique(name, scope) for name in names_in(operands_and_guard(old))}
        if scope.outer and any(name != unique for name, unique in found.items()):
            operands = tuple(_renamed(each, found) for each in old.operands)
            guard = old.predicate and _renamed(old.predicate, found)
            statement.operation = Operation(old.opcode, old.modifiers, operands, guard)

    def _connect(self) -> None:
        for block, following in zip(self.blocks, self.blocks[1:], strict=False):
            last = block.statements[-1].operation if block.statements else None
            if last and last.opcode in ("bra", "brx"):
                block.successors += map(self._block_at, self._targets(last))
            if not last or last.opcode not in ENDS_BLOCK or last.predicate:
                block.successors.append(following)

    def _targets(self, jump: Operation) -> list[str]:
        match jump.opcode, jump.operands:
            case "bra", [Name(label)]:
                return [label]
            case "brx", [_, Name(table)] if table in self._tables:
                labels, scope = self._tables[table]
                return [self._unique(each, scope) for each in labels]
        raise PTXSyntaxError(f"a {jump.mnemonic} has no target")

    def _block_at(self, label: str) -> Block:
        if label not in self._labels:
            raise PTXSyntaxError(f"there is no label {label[:200]}")
        return self._labels[label]


def _needs_own_block(guarded: Operation) -> bool:
    """Returns whether a guard must become a branch, since assembly cannot do the instruction."""
    if guarded.opcode in ("ld", "st"):
        return not GENERIC_SPACES.isdisjoint(guarded.modifiers)
    return guarded.opcode in ("brx", "ret", "exit", "trap", "call", "alloca", "div", "rem")


def operands_and_guard(operation: Operation) -> tuple[Operand, ...]:
    return (*operation.operands, operation.predicate) if operation.predicate else operation.operands


def names_in(operands: Iterable[Operand]) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, Name):
            yield operand.text
        elif isinstance(operand, Group | Memory):
            yield from names_in(operand.items)
        elif isinstance(operand, Arithmetic):
            yield from names_in((operand.left, operand.right))
        elif isinstance(operand, Negated):
            yield from names_in((operand.operand,))


def _renamed(operand: Operand, names: dict[str, str]) -> Operand:
    match operand:
        case Name(text):
            return Name(names[text])
        case Group(bracket, items):
            return Group(bracket, tuple(_renamed(each, names) for each in items))
        case Memory(items):
            return Memory(tuple(_renamed(each, names) for each in items))
        case Arithmetic(operator, left, right):
            return Arithmetic(operator, _renamed(left, names), _renamed(right, names))
        case Negated(inner):
            return Negated(_renamed(inner, names))
    return operand


def _operands(text: str) -> tuple[Operand, ...]:
    """Parses operands one by one, since most recur, unless their brackets are unusual."""
    parts = _OPERAND.findall(text := text.strip())
    if ",".join(parts) != text:
        return parse_operands(text)
    return tuple([_operand(part.strip()) for part in parts])


@functools.lru_cache(maxsize=1 << 14)
def _operand(text: str) -> Operand:
    if not (found := _SIMPLE.fullmatch(text)):
        (operand,) = parse_operands(text)
        return operand
    if found[1]:
        return Name(text)
    base = Name(found[2])
    return Memory((Arithmetic("+", base, Number(int(found[3]))) if found[3] else base,))
