"""Supplies `__managed__` variables, which clang lacks.

nvcc_dialect.h makes each a `__device__` variable in a section that marks it. As with nvcc, the host
then reaches it through a pointer that the CUDA runtime sets when it loads the module.
"""

from __future__ import annotations

from instrument import ir
from instrument.ir.reader import symbols_in
from instrument.support.errors import InstrumentError
from instrument.support.names import demangle

_SECTION = "instrument.managed"
_MARK = f', section "{_SECTION}"'
_LISTS = ("llvm.", "__clang_gpu_used_external")  # of what must be kept; nothing reads them
_REGISTER = "__cudaRegisterManagedVar"
_FAILURE = b"instrument: error: CUDA could not provide a __managed__ variable\n"


def on_device(text: str) -> str:
    if _MARK not in text:
        return text
    module = ir.Module(text)
    for variable in _unmark(module):
        module.metadata.append("!nvvm.annotations", f'!{{{variable.value}, !"managed", i32 1}}')
    return str(module)


def on_host(text: str) -> str:
    if _MARK not in text:
        return text
    module = ir.Module(text)
    for variable in _unmark(module):
        for other in module.variables:
            if variable.name in other.mentioned_symbols() and not other.name.startswith(_LISTS):
                raise _used_as_constant(module, variable, other.name)
        accessor = f"{variable.name}.managed"
        users = [each for each in module.definitions if variable.name in each.mentioned_symbols()]
        for function in users:
            for instruction in function.instructions:
                if instruction.callee == "__cudaRegisterVar":
                    if instruction.arguments[1].name == variable.name:
                        _register(instruction, variable, accessor)
                else:
                    _redirect(instruction, variable, accessor)
    return str(module)


def _unmark(module: ir.Module) -> list[ir.Variable]:
    marked = [each for each in module.variables if _MARK in str(each)]
    return [module.add_variable(str(each).replace(_MARK, "")) for each in marked]


def _used_as_constant(module: ir.Module, variable: ir.Variable, user: str) -> InstrumentError:
    return InstrumentError(
        f"{module.source_filename}: the address of the __managed__ variable "
        f"{demangle(variable.name)} is used as a constant, in {demangle(user)}",
        "assign it in a statement of its own",
    )


def _register(call: ir.Instruction, variable: ir.Variable, accessor: str) -> None:
    """Registers a managed variable.

    The plain registration stays, since tools find a variable by it.
    """
    module = call.function.module
    address, loader = (
        module.add_variable(f'@"{accessor}.{part}" = internal global ptr null').value
        for part in ("address", "module")
    )
    handle, _, *description = call.arguments
    # clang declares it as HIP has it.
    module.add_function(f"declare void @{_REGISTER}(ptr, ptr, ptr, ptr, i32, i64, i32, i32)")
    builder = ir.Builder.after(call)
    builder.store(handle, loader)
    builder.call(_REGISTER, [handle, address, *description])
    module.declare("__cudaInitModule", ir.FunctionType(ir.I8, (ir.PTR,)))
    module.declare("dprintf", ir.FunctionType(ir.I32, (ir.I32, ir.PTR), True))
    module.declare("llvm.trap", ir.FunctionType(ir.VOID, ()))
    linkage = {"external": "", "internal": "internal"}.get(variable.linkage, "weak")
    module.add_function(f"""define {linkage} ptr @"{accessor}"() nounwind {{
start:
  %known = load atomic ptr, {address} acquire, align 8
  %is_new = icmp eq ptr %known, null
  br i1 %is_new, label %load, label %done
load:
  %handle = load ptr, {loader}
  %status = call i8 @__cudaInitModule(ptr %handle)
  %loaded = load atomic ptr, {address} acquire, align 8
  %has_failed = icmp eq ptr %loaded, null
  br i1 %has_failed, label %fail, label %done
fail:
  %length = call i32 (i32, ptr, ...) @dprintf(i32 2, {module.add_string(_FAILURE)})
  call void @llvm.trap()
  unreachable
done:
  %result = phi ptr [ %known, %start ], [ %loaded, %load ]
  ret ptr %result
}}""")


def _redirect(instruction: ir.Instruction, variable: ir.Variable, accessor: str) -> None:
    """Computes each operand that rests on the variable's address from where it now is."""

    def computed(value: ir.Value, builder: ir.Builder) -> ir.Value:
        if value.text == variable.value.text:
            return builder.call(accessor, [], ir.PTR)
        if variable.value.text not in symbols_in(value.text, "@"):
            return value
        if not (expression := instruction.function.definition(value)):
            raise _used_as_constant(
                instruction.function.module, variable, instruction.function.name
            )
        return builder.compute(
            expression, [computed(each, builder) for each in expression.operands]
        )

    if variable.value.text not in instruction.text:
        return
    for index, operand in enumerate(instruction.operands):
        if variable.value.text in symbols_in(operand.text, "@"):
            place = instruction
            if instruction.opcode == "phi":
                place = next(b for value, b in instruction.incoming if value == operand).terminator
            instruction.set_operand(index, computed(operand, ir.Builder.before(place)))
