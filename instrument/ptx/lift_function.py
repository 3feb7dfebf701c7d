"""Lifts one function: its variables, its control flow and its calls."""

from __future__ import annotations

import struct
from typing import Protocol

from instrument.ptx import anchors, instructions, interfaces, lift_assembly, lift_instructions
from instrument.ptx import lift_memory as lift_memory  # which registers its instructions
from instrument.ptx import syntax as ptx
from instrument.ptx.body import (
    COMPILER_BARRIER,
    ENDS_BLOCK,
    GENERIC_SPACES,
    Block,
    Body,
    Statement,
    names_in,
)
from instrument.ptx.declarations import Variable
from instrument.ptx.emitter import Unsupported
from instrument.ptx.exchanges import follow_exchanges
from instrument.ptx.flow import PIN, Flow
from instrument.ptx.frames import split_frame
from instrument.ptx.interfaces import Interface, Passing, Slot, array_type
from instrument.ptx.lift_values import Shared, Values
from instrument.ptx.lines import Lines
from instrument.ptx.module import Function
from instrument.ptx.nodes import GENERIC, VOID, BasicBlock, Node, Printer, live_nodes
from instrument.ptx.symbols import storage_type

MISFITS = (LookupError, ValueError, ArithmeticError, StopIteration, struct.error)
"""These are raised by operands that do not suit their instruction, which nothing has checked."""
_FUSED_IF_OPTIMISED = {f"{name}.f{bits}" for name in ("add", "sub", "mul") for bits in (32, 64)}


class Program(Shared, Protocol):
    """What a function needs of the module that it is lifted into."""

    lines: Lines
    attribute_groups: dict[str, str]
    waits_for_grids: bool
    """Some function has `griddepcontrol.wait`, above which no load may be moved."""

    def interface(self, function: Function) -> Interface: ...


class LiftedFunction:
    """A function as nodes, which is printed once the whole module's pointers are known."""

    def __init__(self, program: Program, function: Function) -> None:
        self._program, self._function = program, function
        self._attributes = interfaces.attributes(function)
        self._body = body = Body(function, program.lines)
        split_frame(body)
        self._subprogram = program.lines.subprogram
        self.shared_variables = [v for v in body.variables.values() if v.space == "shared"]
        addressed = self._addressed_parameters()
        self.interface = (
            interfaces.of_kernel(function, addressed)
            if function.is_kernel
            else program.interface(function)
        )
        slots = self.interface.parameters
        addressed |= {each.variable.name for each in slots if each.passing != Passing.SCALAR}
        registers = {
            name: each
            for name, each in body.variables.items()
            if each.space in ("reg", "param") and not each.dimensions and name not in addressed
        }
        self._values = Values(program, function.module, registers)
        widths = {name: each.type.bits for name, each in registers.items() if each.type}
        self._flow = Flow(body.blocks, widths)
        self._values.used = {r for b in self._flow.order for s in b.statements for r in s.reads}
        reached = set(self._flow.order)
        self._blocks = {b: BasicBlock(f"b{n}") for n, b in enumerate(body.blocks) if b in reached}
        self._typed_late: list[tuple[Node, list[Node]]] = []
        """Each call or return, with the parameters or the result whose types it must have."""
        self._dominators: set[Block] = set()
        """These dominate the block that is being lifted, so a jump to one repeats a loop."""
        self._loops: dict[Block, str] = {}
        self._enter()
        self._lift_blocks()
        live = live_nodes(self.blocks)
        for block in self.blocks:
            block.phis = [each for each in block.phis if each in live]
            block.nodes = [each for each in block.nodes if each in live]

    @property
    def blocks(self) -> list[BasicBlock]:
        return [self._blocks[each] for each in self._flow.order]

    def _addressed_parameters(self) -> set[str]:
        operations = (each.operation for block in self._body.blocks for each in block.statements)
        taken = (each.operands[1:] for each in operations if each.opcode in ("mov", "cvta"))
        names = {name for operands in taken for name in names_in(operands)}
        return {each.name for each in self._function.parameters if each.space == "param"} & names

    def _enter(self) -> None:
        """Makes the variables that are in memory, and takes the parameters."""
        values, symbols = self._values, self._program.symbols
        values.block = self._blocks[self._flow.order[0]]
        values.location = self._body.entry_location
        slots = {each.variable: each for each in self.interface.parameters}
        for name, variable in self._body.variables.items():
            if variable.space == "shared":
                symbols.add(variable)
                values.places[name] = symbols.address(variable)
            elif variable in slots and slots[variable].passing == Passing.BY_VALUE:
                values.places[name] = slots[variable].node
            elif variable.space != "reg" and name not in values.registers:
                type = storage_type(variable) if variable.space == "local" else array_type(variable)
                form = f"alloca {type}, align {variable.alignment}"
                values.places[name] = values.add("alloca", GENERIC, form)
        for name, place in values.places.items():
            variable = self._body.variables[name]
            if variable.space == "param" and variable not in slots:  # its padding is copied too
                self._store(Node("undef", array_type(variable)), place, variable)
        for slot in self.interface.parameters:
            if slot.passing != Passing.BY_VALUE:
                given = slot.node
                if given.opcode == "fixed":  # this copy may become a pointer
                    given = values.add("fixed", given.type, "", (given, given.type))
                self._give(slot.variable.name, given)

    def _store(self, value: Node, place: Node, variable: Variable) -> None:
        form = f"store {{0}}, {{1}}, align {variable.alignment}"
        self._values.effect("store", VOID, form, (value, value.type), (place, GENERIC))

    def _give(self, name: str, value: Node) -> None:
        """Sets a parameter or a result, whether that is a register or in memory."""
        if name in self._values.places:
            self._store(value, self._values.places[name], self._body.variables[name])
        else:
            self._values.write(ptx.Name(name), value)

    def _take(self, operand: ptx.Operand, slot: Slot) -> Node:
        """Returns an argument or a result, as it is passed."""
        values, node = self._values, slot.node
        if slot.passing == Passing.SCALAR and values.places.keys().isdisjoint(names_in([operand])):
            value = values.read(operand, node.bits)
            node.links.append(value)
            return value
        (name,) = names_in((operand,))
        if slot.passing == Passing.BY_VALUE:
            return values.places[name]
        form = f"load {{type}}, {{0}}, align {self._body.variables[name].alignment}"
        return values.add("load", node.type, form, (values.places[name], GENERIC))

    def _lift_blocks(self) -> None:
        """Walks the dominator tree, so that each register holds the value that reaches a block."""
        values, flow = self._values, self._flow
        for block, lifted in self._blocks.items():
            lifted.phis = [Node("phi", values.type_of(each)) for each in flow.phis[block]]
        pending: list[tuple[Block, int | None]] = [(flow.order[0], None)]
        while pending:
            block, logged = pending.pop()
            if logged is None:
                pending.append((block, len(values.overwritten)))
                pending += ((each, None) for each in reversed(flow.dominated[block]))
                self._dominators.add(block)
                self._lift_block(block)
                continue
            self._dominators.remove(block)
            while len(values.overwritten) > logged:
                register, old = values.overwritten.pop()
                if old:
                    values.held[register] = old
                else:
                    del values.held[register]

    def _lift_block(self, block: Block) -> None:
        values = self._values
        lifted = values.block = self._blocks[block]
        for register, phi in zip(self._flow.phis[block], lifted.phis, strict=True):
            values.set(register, phi)
        for statement in block.statements:
            values.location = statement.location
            try:
                self._lift(statement, block)
            except MISFITS:
                mnemonic = statement.operation.mnemonic
                raise Unsupported(f"the PTX instruction {mnemonic} with such operands") from None
        if not block.statements or block.statements[-1].operation.opcode not in ENDS_BLOCK:
            self._jump(block, "br label %{}")
        for successor in block.successors:
            following = self._blocks[successor]
            following.predecessors.append(lifted)
            for register, phi in zip(self._flow.phis[successor], following.phis, strict=True):
                phi.arguments.append(values.get(register))

    def _lift(self, statement: Statement, block: Block) -> None:
        values, operation = self._values, statement.operation
        if operation.opcode in ENDS_BLOCK:
            self._end(operation, block)
        elif operation.opcode == "call":
            self._call(operation)
        elif operation.opcode == COMPILER_BARRIER:
            values.assembly("", [], [], (), "nounwind")
        elif operation.opcode == PIN:
            (register,) = statement.writes
            type = values.type_of(register)
            attributes = "nounwind memory(inaccessiblemem: readwrite)"
            values.set(
                register,
                *values.assembly("", [type], [(values.get(register), type)], [0], attributes),
            )
        else:
            self._compute(statement)

    def _compute(self, statement: Statement) -> None:
        values, operation = self._values, statement.operation
        if self._function.module.is_debug and operation.mnemonic in _FUSED_IF_OPTIMISED:
            operation = ptx.Operation(
                operation.opcode,
                ("rn", *operation.modifiers),
                operation.operands,
                operation.predicate,
            )
        guard, lifter = operation.predicate, lift_instructions.find(operation.mnemonic)
        if operation.opcode in ("ld", "st") and GENERIC_SPACES.isdisjoint(operation.modifiers):
            must_stay = self._program.waits_for_grids and "nc" in operation.modifiers
            lifter = None if statement.is_inline or must_stay else lifter
        elif operation.opcode == "setp" and statement.is_inline and self._tests_bit(operation):
            lifter = None  # LLVM would add a shift, which is often why this was written by hand
        if guard and operation.opcode in ("mov", "cvta"):  # through which pointers are followed
            values.guard, guard = values.read(guard, 1), None
        if guard and (holds := values.read(guard, 1).number) is not None:
            if holds:  # Triton guards its accesses even where it knows their masks
                lift_assembly.lift(values, operation, None)
        elif lifter and not guard:
            lifter(values, operation)
        else:
            lift_assembly.lift(values, operation, guard)
        values.guard = None

    def _tests_bit(self, comparison: ptx.Operation) -> bool:
        tested = self._values.held.get(next(names_in(comparison.operands[1:]), ""))
        mask = tested.arguments[1].number if tested and tested.opcode == "and" else None
        return (mask or 0).bit_count() == 1

    def _jump(self, block: Block, form: str, *arguments: tuple[Node, str]) -> None:
        """Ends a block. In `form`, each `{}` stands for the label of the next successor."""
        text = form.format(*(self._blocks[each].label for each in block.successors))
        if headers := [each for each in block.successors if each in self._dominators]:
            # Its compiler has unrolled the loop already. Only the first word reaches ptxas.
            directives = self._function.directives + self._function.module.pragmas
            is_forbidden = headers[0].forbids_unrolling or '"nounroll"' in directives
            word = "unroll.disable" if is_forbidden else "disable_nonforced"
            metadata = self._program.metadata
            option, loop = metadata.add(f'!{{!"llvm.loop.{word}"}}'), metadata.add("distinct !{}")
            metadata[loop] = f"distinct !{{{loop}, {option}}}"
            text += f", !llvm.loop {self._loops.setdefault(headers[0], loop)}"
        self._values.effect("br", VOID, text, *arguments)

    def _end(self, operation: ptx.Operation, block: Block) -> None:
        values, opcode = self._values, operation.opcode
        if opcode == "brx":
            cases = (f"    i32 {n}, label %{{}}\n" for n in range(1, len(block.successors)))
            index = values.read(operation.operands[0], 32), "i32"
            self._jump(block, f"switch {{{{0}}}}, label %{{}} [\n{''.join(cases)}  ]", index)
        elif opcode == "bra" and operation.predicate:
            condition = values.read(operation.predicate, 1), "i1"
            self._jump(block, "br {{0}}, label %{}, label %{}", condition)
        elif opcode == "bra":
            self._jump(block, "br label %{}")
        elif opcode == "trap" or (opcode == "exit" and not self._function.is_kernel):
            values.intrinsic("trap" if opcode == "trap" else "nvvm.exit", VOID)
            values.effect("unreachable", VOID, "unreachable")
        elif result := self.interface.result:
            value = self._take(ptx.Name(result.variable.name), result)
            end = values.effect("ret", VOID, "ret {0}", (value, result.node.type))
            self._typed_late.append((end, [result.node]))
        else:
            values.effect("ret", VOID, "ret void")

    def _call(self, operation: ptx.Operation) -> None:
        values, operands = self._values, list(operation.operands)
        results = [*names_in([operands.pop(0)])] if isinstance(operands[0], ptx.Group) else []
        (name,) = names_in([operands.pop(0)])
        given = [*instructions.leaves(operands[:1])] if operands else []
        callee = self._program.symbols.find(self._function.module, name)
        if isinstance(callee, Function) and not callee.is_kernel:
            interface = self._program.interface(callee)
        else:
            given = given if isinstance(operands[0], ptx.Group) else []
            prototype = self._body.prototypes[next(names_in(operands[-1:]))]
            interface = interfaces.of_function(
                prototype.results, prototype.parameters, is_fixed=True
            )
        slots, result = interface.parameters, interface.result
        pairs = zip(given, slots, strict=True)
        arguments = [(self._take(each, slot), slot.node.type) for each, slot in pairs]
        listed = ", ".join(
            f"{{{n}.type}}{each.attributes} {{{n}.name}}" for n, each in enumerate(slots)
        )
        form = f"call {{type}} {{{len(slots)}.name}}({listed}) convergent nounwind"
        opcode = "fixed" if result and result.node.opcode == "fixed" else "call"
        call = values.effect(
            opcode, interface.result_type, form, *arguments, (values.named(name), GENERIC)
        )
        self._typed_late.append((call, [each.node for each in slots]))
        if result:
            call.links.append(result.node)
        if results:
            self._give(results[0], call)

    def text(self) -> str:
        for node, slots in self._typed_late:
            node.wants[: len(slots)] = [each.type for each in slots]
        function = self._function
        if function.is_kernel:
            follow_exchanges(self.blocks, interfaces.required_threads(function))
        anchors.mark(self.blocks, self._program.metadata.add("!{}"))
        parameters = ", ".join(f"{each} {each.node.name}" for each in self.interface.parameters)
        words = ["ptx_kernel"] if function.is_kernel else [] if function.linkage else ["internal"]
        words[:0] = ["weak_odr"] if function.linkage == "weak" else []
        words += [
            self.interface.result_type,
            f"{self._program.symbols.spelling(function)}({parameters})",
        ]
        attributes = ["convergent", "nounwind", "null_pointer_is_valid", *self._attributes]
        if not function.is_kernel and not function.module.is_debug:  # its compiler chose so
            attributes.append("noinline")
        groups = self._program.attribute_groups
        words.append(groups.setdefault(" ".join(attributes), f"#{len(groups)}"))
        words += [f"!dbg {self._subprogram}"] if self._subprogram else []
        lines = Printer().body(self.blocks, self._blocks.values())
        return "\n".join([f"define {' '.join(words)} {{", *lines, "}"])
