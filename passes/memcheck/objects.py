"""The objects whose extent the IR itself gives: variables, stack slots and struct parameters."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from instrument import ir

SHARED = 3
_SPACES = {SHARED: "shared", 4: "constant"}
_MAPA = re.compile(r"mapa[.( ]")
_FOLLOWED = ("getelementptr", "addrspacecast", "bitcast", "freeze", "phi", "select")


def sources(instruction: ir.Instruction) -> list[ir.Value]:
    """The pointers that an instruction's pointer result is derived from."""
    if instruction.opcode in ("phi", "select"):
        return list(instruction.operands[instruction.opcode == "select" :])
    if instruction.opcode in _FOLLOWED or (instruction.callee or "").startswith("llvm.nvvm.mapa"):
        return [instruction.operands[0]]
    return []


def roots(function: ir.Function, pointer: ir.Value) -> set[ir.Value]:
    found, pending, seen = set(), [pointer], {pointer}
    while pending:
        definition = function.definition(value := pending.pop())
        earlier = sources(definition) if definition else []
        if not earlier:
            found.add(value)
        pending += (each for each in earlier if each not in seen)
        seen.update(earlier)
    return found


class Objects:
    def __init__(self, module: ir.Module, descriptions: list[list[str]]) -> None:
        """`descriptions` goes to the host, which names objects in findings."""
        self._module = module
        self._descriptions = descriptions
        self._numbers = {tuple(each): index for index, each in enumerate(descriptions)}
        self._escaped: dict[ir.Function, list[ir.Value]] = {}
        self._markers: set[ir.Instruction] = set()

    def keep_apart(self, function: ir.Function, variable: ir.Value) -> None:
        """Have a stack slot live throughout its function, so that no other has its address."""
        users = function.users(variable) if variable.is_local else ()
        self._markers.update(u for u in users if (u.callee or "").startswith("llvm.lifetime."))

    def erase_markers(self) -> None:
        """Carry out `keep_apart`. It is deferred, as other tools look for the markers too."""
        for marker in self._markers:
            marker.erase()

    def number(self, space: str, name: str = "") -> ir.Value:
        if (space, name) not in self._numbers:
            self._numbers[space, name] = len(self._descriptions)
            self._descriptions.append([space, name])
        return ir.Value.integer(ir.I32, self._numbers[space, name])

    def number_of_variable(self, variable: ir.Variable) -> ir.Value:
        space = _SPACES.get(variable.address_space, "device")
        return self.number("dynamic shared" if is_dynamic(variable) else space, variable.name)

    def candidates(self, function: ir.Function) -> list[ir.Value]:
        """The stack slots and shared variables that a pointer of unknown origin may be into."""
        # Naming a shared variable makes each kernel that gets here allocate it, so only those
        # are named that all of them have already.
        reaches = [reach for reach in self._reach.values() if function.name in reach]
        shared = [
            variable.value
            for variable in self._escaped_shared
            if reaches and all(variable.name in reach for reach in reaches)
        ]
        return self.escaping_slots(function) + shared

    def escaping_slots(self, function: ir.Function) -> list[ir.Value]:
        """The function's own variables whose addresses go where they cannot be followed."""
        return [each for each in self._escaping(function) if each.is_local]

    @cached_property
    def _escaped_shared(self) -> list[ir.Variable]:
        names = {each.name for f in self._module.definitions for each in self._escaping(f)}
        return [v for v in self._module.variables if v.address_space == SHARED and v.name in names]

    @cached_property
    def _reach(self) -> dict[ir.Function, set[str]]:
        mentions = {each.name: each.mentioned_symbols() for each in self._module.definitions}
        reach = {}
        for kernel in self._module.kernels:
            pending, seen = [kernel.name], {kernel.name}
            while pending:
                fresh = mentions.get(pending.pop(), set()) - seen
                seen |= fresh
                pending += fresh
            reach[kernel] = seen
        return reach

    def prepare(self) -> None:
        """Look at the module now, before checks take the addresses of more objects."""
        self._escaped_shared, self._reach  # noqa: B018

    @cached_property
    def maps_ranks(self) -> bool:
        """Whether a pointer may lead into the shared memory of another block."""
        return any(_MAPA.search(str(function)) for function in self._module.definitions)

    def _escaping(self, function: ir.Function) -> list[ir.Value]:
        if function not in self._escaped:
            found = {root for each in _handed_out(function) for root in roots(function, each)}
            by_value = [each.value for each in function.parameters if each.by_value]
            slots = [
                each.value
                for each in function.blocks[0].instructions
                if each.opcode == "alloca" and all(n.as_int is not None for n in each.operands)
            ]
            variables = sorted((each for each in found if each.is_global), key=str)
            self._escaped[function] = [v for v in by_value + slots if v in found] + variables
        return self._escaped[function]


def is_dynamic(variable: ir.Variable) -> bool:
    return variable.address_space == SHARED and variable.is_declaration


def _handed_out(function: ir.Function) -> Iterator[ir.Value]:
    """The pointers that go where their origin cannot be followed."""
    for instruction in function.instructions:
        given: list[ir.Value] = []
        if instruction.opcode in ("store", "ptrtoint", "ret", "insertvalue", "insertelement"):
            given = list(instruction.operands[: 1 if instruction.opcode == "store" else None])
        elif instruction.opcode in ("atomicrmw", "cmpxchg"):
            given = list(instruction.operands[1:])
        elif instruction.is_call:
            is_intrinsic = (instruction.callee or "").startswith("llvm.")
            hides = isinstance(instruction.type, ir.PointerType) and not sources(instruction)
            given = list(instruction.arguments) if hides or not is_intrinsic else []
        for value in given:
            expression = None if value.is_local else function.definition(value)
            if expression and expression.opcode == "ptrtoint":
                yield expression.operands[0]
            elif isinstance(value.type, ir.PointerType):
                yield value
