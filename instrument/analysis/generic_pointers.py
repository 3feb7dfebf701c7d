"""Finds where generic pointers point, by following them through a whole SPIR program.

Intel's CPU device cannot tell at run time: there, a cast to any space succeeds. The analysis
ignores the order of instructions, and tells apart the fields of stack slots.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from instrument import ir
from instrument.analysis.address_spaces import SHARED_SPACE, SPIR
from instrument.sites import Space

CAPTURES = "instrument.captures"
"""Metadata on a stack slot that holds a kernel's arguments."""

_EVERYWHERE = (0, 1 << 63)
_POINTER_BYTES = 8
_SHARED = ir.PointerType(SHARED_SPACE)


class _Object(NamedTuple):
    """A stack slot, a struct parameter or a shared variable; with no name, the rest of a space."""

    space: Space
    function: ir.Function | None = None
    reference: str = ""


_Targets = dict[_Object, int | None]
"""What a value may point into, each with the offset if only one is possible."""
_FROM_HOST: _Targets = {_Object("global"): None}


class GenericPointers:
    """A points-to analysis of a whole module, which is solved when it is first asked."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._values: defaultdict[tuple[ir.Function, str], _Targets] = defaultdict(dict)
        self._results: defaultdict[ir.Function, _Targets] = defaultdict(dict)
        self._contents: defaultdict[_Object, dict[tuple[int, int], _Targets]] = defaultdict(dict)
        self._is_solved = False

    def space_of(self, function: ir.Function, pointer: ir.Value) -> Space:
        """Returns `generic` if the pointer can point into several spaces."""
        if not self._is_solved:
            self._solve()
        spaces = {each.space for each in self._targets(function, pointer)}
        if spaces == {"param", "local"}:
            return "local"
        return spaces.pop() if len(spaces) == 1 else "generic"

    def _solve(self) -> None:
        for space in ("global", "constant"):
            self._contents[_Object(space)][_EVERYWHERE] = dict(_FROM_HOST)
        for kernel in self._module.kernels:
            for parameter in kernel.parameters:
                given: _Targets = _FROM_HOST
                if parameter.type == _SHARED:
                    given = {_Object("shared"): None}
                if parameter.by_value:
                    struct = _Object("param", kernel, parameter.reference)
                    self._contents[struct][_EVERYWHERE], given = dict(_FROM_HOST), {struct: 0}
                self._join(self._values[kernel, parameter.reference], given)
        instructions = [i for each in self._module.definitions for i in each.instructions]
        self._is_solved = False
        while not self._is_solved:
            self._is_solved = True  # until a join adds something
            for instruction in instructions:
                made = self._run(instruction)
                if made and instruction.reference and _can_hold_pointer(instruction.type):
                    self._join(self._values[instruction.function, instruction.reference], made)

    def _join(self, known: _Targets, more: _Targets) -> None:
        for target, offset in list(more.items()):
            if target not in known or known[target] not in (None, offset):
                known[target] = None if target in known else offset
                self._is_solved = False

    def _targets(self, function: ir.Function, value: ir.Value) -> _Targets:
        if value.type == _SHARED and value.is_global:
            return {_Object("shared", None, value.text): 0}
        is_followed = value.type in (SPIR.generic, SPIR.stack, _SHARED)
        if isinstance(value.type, ir.PointerType) and not is_followed:
            return {_Object(SPIR.names.get(value.type.address_space, "generic")): None}
        if value.is_local:
            return self._values[function, value.text]
        expression = function.definition(value)
        return self._run(expression) if expression else {}

    def _run(self, instruction: ir.Instruction) -> _Targets:
        """Applies an instruction to memory and to callees, and returns its result's targets."""
        function, opcode = instruction.function, instruction.opcode
        if opcode == "alloca":
            space: Space = "param" if CAPTURES in instruction.metadata else "local"
            return {_Object(space, function, instruction.reference or ""): 0}
        given = [self._targets(function, each) for each in instruction.operands]
        if instruction.is_call:
            return self._call(instruction, given)
        if not any(given):
            return {}
        if opcode in ("load", "store", "atomicrmw", "cmpxchg"):
            assert instruction.element_type
            if not _can_hold_pointer(instruction.element_type):
                return {}
            size = self._module.layout.store_size(instruction.element_type)
            place, stored = given[::-1] if opcode == "store" else (given[0], given[-1])
            if opcode != "load":
                self._store(place, size, stored)
            return self._load(place, size)
        if opcode == "ret":
            self._join(self._results[function], given[0])
        elif opcode == "getelementptr":
            step = ir.step_of(instruction)
            return {
                target: None if offset is None or step.terms else offset + step.constant
                for target, offset in given[0].items()
            }
        elif opcode == "addrspacecast":
            return given[0]
        return _anywhere_in(given)

    def _call(self, call: ir.Instruction, given: list[_Targets]) -> _Targets:
        name = call.callee or ""
        if name.startswith(("llvm.memcpy.", "llvm.memmove.")):
            self._copy(given[0], given[1], call.arguments[2].as_int)
            return {}
        named = self._module.function(name)
        if named and named.is_declaration:
            result = _anywhere_in(given)  # such as a cast, or a broadcast to a group
            if "Atomic" in name:
                self._store(given[0], _POINTER_BYTES, _anywhere_in(given[1:]))
                result = self._load(given[0], _POINTER_BYTES)
            return result
        callees = [named] if named else self._by_type[call.element_type]
        for callee in callees:
            for parameter, targets in zip(callee.parameters, given, strict=False):
                self._join(self._values[callee, parameter.reference], targets)
        return _anywhere_in([self._results[callee] for callee in callees])

    @cached_property
    def _by_type(self) -> defaultdict[ir.Type | None, list[ir.Function]]:
        found: defaultdict[ir.Type | None, list[ir.Function]] = defaultdict(list)
        for function in self._module.definitions:
            found[function.type].append(function)
        return found

    def _load(self, place: _Targets, size: int | None) -> _Targets:
        found: _Targets = {}
        for holder, offset in place.items():
            start, end = _extent(offset, size)
            for (first, last), targets in self._contents[holder].items():
                if first < end and start < last:
                    for target, at in targets.items():
                        found[target] = at if found.get(target, at) == at else None
        return found

    def _store(self, place: _Targets, size: int | None, stored: _Targets) -> None:
        for holder, offset in list(place.items()) if stored else ():
            self._join(self._contents[holder].setdefault(_extent(offset, size), {}), stored)

    def _copy(self, to: _Targets, source: _Targets, size: int | None) -> None:
        for holder, start in list(source.items()):
            if start is None or size is None:
                self._store(to, size, self._load({holder: start}, size))
                continue
            for (first, last), targets in list(self._contents[holder].items()):
                first, last = max(first, start), min(last, start + size)
                if first < last:
                    moved = {o: None if at is None else at + first - start for o, at in to.items()}
                    self._store(moved, last - first, targets)


def _can_hold_pointer(type: ir.Type) -> bool:
    if isinstance(type, ir.IntType):
        return type.bits >= 8 * _POINTER_BYTES
    return not isinstance(type, ir.FloatType)


def _extent(offset: int | None, size: int | None) -> tuple[int, int]:
    return _EVERYWHERE if offset is None or size is None else (offset, offset + size)


def _anywhere_in(values: list[_Targets]) -> _Targets:
    return {target: None for targets in values for target in targets}
