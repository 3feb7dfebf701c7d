"""Lets several modules use one copy of a device variable."""

from __future__ import annotations

from collections.abc import Sequence

from instrument import ir
from instrument.pipeline.table import Table
from instrument.support.errors import InstrumentError
from instrument.support.names import demangle

IMPORTS = "__instrument_imports"
SPACES = (1, 4)
"""The host can look up variables in these address spaces: global and constant."""


def shared(module: ir.Module) -> list[ir.Variable]:
    """Returns the variables of which the program must have one copy."""
    return [
        variable
        for variable in module.variables
        if variable.address_space in SPACES
        and not variable.is_declaration
        and (not variable.is_constant or "externally_initialized" in str(variable))
    ]


def export(module: ir.Module) -> None:
    """Lets the runtime look up even static variables by name."""
    for variable in shared(module):
        if variable.linkage == "internal":
            module.add_variable(str(variable).replace(" = internal ", " = ", 1))
    module.keep(shared(module))


def import_by_table(module: ir.Module, names: list[str]) -> None:
    """Makes functions reach the named variables through a table that the runtime fills in."""
    table = module.add_variable(
        f"@{IMPORTS} = addrspace(4) externally_initialized global [{len(names)} x ptr] "
        "zeroinitializer"
    )

    def rebuilt(value: ir.Value, builder: ir.Builder) -> ir.Value:
        expression = None if value.is_local else builder.function.definition(value)
        is_cast = expression and expression.opcode == "addrspacecast"
        name = expression.operands[0].name if expression and is_cast else value.name
        if not value.is_local and name in names:
            entry = builder.offset(table.value, 8 * names.index(name))
            return builder.convert(builder.load(ir.PointerType(1), entry), value.type)
        operands = [rebuilt(each, builder) for each in expression.operands] if expression else []
        if not expression or operands == list(expression.operands):
            return value
        return builder.compute(expression, operands)

    for function in module.definitions:
        if not function.mentioned_symbols().isdisjoint(names):
            builder = ir.Builder.at_start(function.blocks[0])
            for instruction in function.instructions:
                for index, operand in enumerate(
                    instruction.operands if "@" in instruction.text else ()
                ):
                    if (replacement := rebuilt(operand, builder)) != operand:
                        instruction.set_operand(index, replacement)


def give_up(module: ir.Module, names: Sequence[str], table: Table) -> None:
    """Makes a module use another's copy of some variables, in place of its own."""
    if not names:
        return
    import_by_table(module, list(names))
    module.keep(filter(None, [module.variable(IMPORTS)]))
    table.added_variables[IMPORTS] = 8 * len(names)
    for variable in filter(None, map(module.variable, names)):
        module.add_variable(f"{variable.value.text} = internal addrspace(1) global i8 0")
    for variable in module.variables:
        for name in variable.mentioned_symbols() & {*names} - {variable.name}:
            raise InstrumentError(
                f"the initial value of {demangle(variable.name)} has the address of "
                f"{demangle(name)}, which was compiled earlier",
                "assign it in a kernel",
            )
