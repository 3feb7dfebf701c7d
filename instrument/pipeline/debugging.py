"""Keeps a debuggable build debuggable.

Tools need calls inlined and variables in registers, which loses both variables and whole lines.
Debug records note them meanwhile, unseen by tools, and become stores once the tools are done.
"""

from __future__ import annotations

from dataclasses import dataclass

from instrument import ir
from instrument.ir.reader import Reader
from instrument.pipeline.normalise import copy_to_stack

_LINE = '"instrument.line"'
_PLAIN, _FRAGMENT = "!DIExpression()", "!DIExpression(DW_OP_LLVM_fragment, "


@dataclass(frozen=True)
class _Assignment:
    record: str
    value: str
    offset: int
    location: str


def mark_lines(module: ir.Module) -> None:
    """Marks lines for `restore`.

    A line that only assigns a variable, or returns one, would be left with no code.
    """
    for function in module.definitions:
        for instruction in function.instructions if function.subprogram else ():
            location = instruction.metadata.get("dbg")
            if location and instruction.opcode in ("store", "ret"):
                place = module.metadata[location].fields
                # A variable, because the inliner drops labels.
                mark = module.metadata.add(
                    f"!DILocalVariable(name: {_LINE}, scope: {place['scope']}, "
                    f"line: {place['line']})"
                )
                instruction.debug_records += (
                    f"    #dbg_value(i8 0, {mark}, {_PLAIN}, {location})",
                )
                instruction.text = instruction.text  # so that its function is printed anew


def restore(module: ir.Module) -> None:
    """Gives each variable a place in memory again, and each marked line an instruction."""
    for function in module.definitions:
        if function.subprogram:
            _copy_described_parameters(function)
            _restore(function)


def _copy_described_parameters(function: ir.Function) -> None:
    """Copies struct parameters to the stack.

    A kernel's struct parameter lies in a space that the back end cannot describe.
    """
    for parameter in function.parameters if function.is_kernel else ():
        if parameter.by_value and not any("grid_constant" in each for each in parameter.attributes):
            copy_to_stack(function, parameter)
            for copying in function.users(parameter.value):
                copying.metadata = {}  # with no line, it is part of the prologue


def _restore(function: ir.Function) -> None:
    metadata = function.module.metadata
    start = next(each for each in function.blocks[0].instructions if each.opcode != "alloca")
    parameters = {str(each.value) for each in function.parameters}
    records = [(each, record) for each in function.instructions for record in each.debug_records]
    variables: dict[tuple[str, str], list[_Assignment | None]] = {}
    marks = {}
    for _, record in records:
        kind, operands = parse_record(record)
        if len(operands) != 4:
            continue
        if metadata[operands[1]].fields.get("name") == _LINE:
            marks[record] = operands[3]
        else:
            # One variable for each place where its function was inlined.
            key = operands[1], metadata[operands[3]].fields.get("inlinedAt", "")
            variables.setdefault(key, []).append(_assignment(record, kind, operands))

    def slot(size: int) -> ir.Instruction:
        text = f"{function.new_reference()} = alloca [{size} x i8], align 16"
        return function.blocks[0].insert(text, function.blocks[0].first)

    stores: dict[str, tuple[str, _Assignment]] = {}
    declarations, arguments = [], []
    for (variable, inlined_at), found in variables.items():
        assignments = [each for each in found if each]
        if len(assignments) == len(found):
            ends = (each.offset + _size(function.module, each.value) for each in assignments)
            place = slot(max(ends)).reference or ""
            stores |= {each.record: (place, each) for each in assignments}
            location = assignments[0].location
            if assignments[0].value in parameters and not inlined_at:
                arguments.append((place, assignments[0]))
            declarations.append(f"    #dbg_declare(ptr {place}, {variable}, {_PLAIN}, {location})")
    flow = ir.ControlFlow(function)
    scratch = slot(1).reference if marks else None
    for place, assignment in arguments:  # ahead of what tools have put at the function's start
        _store(place, assignment, start, flow)
    for instruction in dict.fromkeys(each for each, _ in records):
        given, instruction.debug_records = instruction.debug_records, ()
        for record in given:
            if record in marks:
                _insert(f"store volatile i8 0, ptr {scratch}, !dbg {marks[record]}", instruction)
            elif record in stores:
                _store(*stores[record], instruction, flow)
        instruction.debug_records = tuple(r for r in given if r not in marks and r not in stores)
    start.debug_records = (*declarations, *start.debug_records)


def parse_record(record: str) -> tuple[str, list[str]]:
    kind, _, rest = record.strip().partition("(")
    reader, operands = Reader(rest), []
    while reader.peek() != ")":
        start = reader.position
        while reader.peek() not in (",", ")"):
            reader.skip_group()
        operands.append(reader.text_from(start))
        reader.accept(",")
    return kind, operands


def _assignment(record: str, kind: str, operands: list[str]) -> _Assignment | None:
    """Returns None unless the record plainly gives the variable, or some of its bytes, a value."""
    value, _, expression, location = operands
    if kind != "#dbg_value" or value.startswith("!"):
        return None
    if expression == _PLAIN:
        return _Assignment(record, value, 0, location)
    if not expression.startswith(_FRAGMENT):
        return None
    bits = int(expression.removeprefix(_FRAGMENT).partition(",")[0])
    return None if bits % 8 else _Assignment(record, value, bits // 8, location)


def _size(module: ir.Module, value: str) -> int:
    return module.layout.size(Reader(value).type())


def _available(given: str, at: ir.Instruction, flow: ir.ControlFlow) -> ir.Value | None:
    """Returns the value in a form that can be used at an instruction, if there is one.

    A tool may have made the value's instruction conditional, and merged its result in a phi.
    """
    reader = Reader(given)
    value = reader.value(reader.type())
    source = at.function.definition(value) if value.is_local else None
    if not source:
        return None if value.text in ("poison", "undef") else value
    reachable = set(flow.order)
    for each in (source, *(user for user in at.function.users(value) if user.opcode == "phi")):
        if (
            each.block
            and at.block
            and {each.block, at.block} <= reachable
            and flow.dominates(each.block, at.block)
        ):
            return each.value
    return None


def _store(
    place: str, assignment: _Assignment, before: ir.Instruction, flow: ir.ControlFlow
) -> None:
    value = _available(assignment.value, before, flow)
    if not value:
        return
    if assignment.offset:
        step = f"getelementptr i8, ptr {place}, i64 {assignment.offset}"
        place = before.function.new_reference()
        _insert(f"{place} = {step}", before)
    alignment = ", align 1" if assignment.offset else ""
    _insert(f"store volatile {value}, ptr {place}{alignment}", before)


def _insert(text: str, before: ir.Instruction) -> None:
    """Inserts an instruction. With no line of its own, it belongs to the one before it."""
    assert before.block
    before.block.insert(text, before)
