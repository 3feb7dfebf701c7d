"""How much stack a kernel needs, and checks where that has no bound."""

from __future__ import annotations

from instrument import ir
from instrument.analysis import CallGraph, alloca_size
from instrument.platforms.cpu import abi
from instrument.platforms.cpu.emitter import CpuEmitter
from instrument.ptx.emitter import Word


class Stacks:
    """The stack that each function needs, measured before lowering adds slots of its own."""

    def __init__(self, calls: CallGraph) -> None:
        self._calls = calls
        self._frame_bytes: dict[ir.Function, int] = {}
        self._dynamic: dict[ir.Function, list[ir.Instruction]] = {}
        self._deepest: dict[ir.Function, int] = {}
        for function in calls.callees:
            layout = function.module.layout
            copied = (parameter.by_value for parameter in function.parameters)
            size = 0 if function.is_kernel else sum(layout.size(type) for type in copied if type)
            self._dynamic[function] = []
            for alloca in (i for i in function.instructions if i.opcode == "alloca"):
                own = alloca_size(alloca)
                if own is None or alloca.block is not function.blocks[0]:
                    self._dynamic[function].append(alloca)
                else:
                    size += own
            self._frame_bytes[function] = size
        self._recursive = set(filter(calls.is_recursive, calls.callees))
        self.growing = calls.reaching(lambda f: f in self._recursive or bool(self._dynamic[f]))

    def local_bytes(self, function: ir.Function) -> int:
        """Returns the bytes of its deepest chain of calls, going round each recursion once."""
        if function not in self._deepest:
            cycle = {function}
            if function in self._recursive:
                reached = self._calls.reached_from
                cycle = {other for other in reached(function) if function in reached(other)}
            below = set().union(*(self._calls.callees[member] for member in cycle)) - cycle
            own = sum(self._frame_bytes[member] for member in cycle)
            self._deepest[function] = own + max(map(self.local_bytes, below), default=0)
        return self._deepest[function]

    def add_checks(self) -> None:
        for function, allocas in self._dynamic.items():
            needed = self.local_bytes(function)
            if function in self._recursive:
                code = CpuEmitter(_at_declaration(function))
                _check(code, code.integer(needed, 64))
            for alloca in allocas:
                code = CpuEmitter.before(alloca)
                count = code.word(alloca.operands[0]) if alloca.operands else code.integer(1)
                assert alloca.element_type
                size = count.resize(64) * code.module.layout.size(alloca.element_type)
                _check(code, size.intrinsic("uadd.sat", needed))


def _at_declaration(function: ir.Function) -> ir.Builder:
    """Returns a builder at the function's start, with the line of its name."""
    entry, location = function.blocks[0], None
    first = next(i for i in entry.instructions if i.opcode != "alloca" or i.operands)
    if frame := function.location:
        node = f"!DILocation(line: {frame.line}, scope: {function.subprogram})"
        location = function.module.metadata.add(node)
    return ir.Builder(entry, first, location)


def _check(code: CpuEmitter, needed: Word) -> None:
    """Checks that the stack, which grows down, stays clear of the position, which grows up."""
    top = code.word(code.builder.call("llvm.stacksave.p0", [], ir.PTR)).as_integer()
    floor = code.get(abi.POSITION_END).as_integer() + abi.STACK_SLACK_BYTES
    with code.when(top.compare("ult", floor.intrinsic("uadd.sat", needed)), likely=False):
        code.runtime("stack_overflow")
