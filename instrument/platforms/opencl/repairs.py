"""Rewrites the calls of OpenCL builtins that LLVM 22's SPIR-V back end gets wrong.

It extends and saturates integers by the sign of the result and not of the operand, gives `any` and
`all` integers where SPIR-V wants booleans, aborts on a string passed to `printf`, and lacks or
mistypes a few overloads.
"""

from __future__ import annotations

from collections.abc import Sequence

from instrument import ir
from instrument.dialects import mangling


def repair(module: ir.Module) -> None:
    for function in module.definitions:
        for call in function.instructions:
            callee = module.function(call.callee)
            if callee and callee.is_declaration and (value := _repaired(call, callee.name)):
                call.replace_with(value)


def _repaired(call: ir.Instruction, callee: str) -> ir.Value | None:
    (name, parameters), arguments = mangling.split(callee), call.arguments
    if name in ("any", "all"):
        return _any_or_all(call, "or" if name == "any" else "and")
    if name == "printf":  # as an overload that has a parameter for each argument
        return _call(call, "__spirv_ocl_printf", arguments)
    if name in ("atom_min", "atom_max"):
        return _call(call, name.replace("atom", "atomic"), arguments, parameters)
    if name == "vloada_half3":  # it would step by three elements, and not four
        builder, (offset, start) = ir.Builder.before(call), arguments
        halves = builder.binary("mul", offset, 4)
        address = builder.emit(f"getelementptr half, {start}, {halves}", start.type)
        return _call(call, "vload_half3", [ir.Value.integer(ir.I64, 0), address], parameters)
    if name == "ldexp" and isinstance(call.type, ir.VectorType) and arguments[1].type == ir.I32:
        builder, type = ir.Builder.before(call), ir.VectorType(call.type.count, ir.I32)
        exponents = ir.Value(type, "zeroinitializer")
        for index in range(type.count):
            exponents = builder.emit(
                f"insertelement {exponents}, {arguments[1]}, i32 {index}", type
            )
        return _call(call, name, [arguments[0], exponents])
    if name.startswith("convert_"):
        if all(isinstance(_element(each), ir.IntType) for each in (call.type, arguments[0].type)):
            return _convert(call, name, mangling.is_unsigned(parameters))
        return arguments[0] if arguments[0].type == call.type else None
    return None


def _element(type: ir.Type) -> ir.Type:
    return type.element if isinstance(type, ir.VectorType) else type


def _any_or_all(call: ir.Instruction, opcode: str) -> ir.Value:
    """Spells out `any` and `all`, which test each element's highest bit."""
    builder, (value,) = ir.Builder.before(call), call.arguments
    merged = value
    if isinstance(value.type, ir.VectorType):
        merged = builder.extract(value, 0)
        for index in range(1, value.type.count):
            merged = builder.binary(opcode, merged, builder.extract(value, index))
    return builder.cast("zext", builder.compare("slt", merged, 0), call.type)


def _convert(call: ir.Instruction, name: str, is_unsigned: bool) -> ir.Value:
    builder, (value,) = ir.Builder.before(call), call.arguments
    source, result = _element(value.type), _element(call.type)
    assert isinstance(source, ir.IntType) and isinstance(result, ir.IntType)
    if "_sat" in name:
        low, high = _range(source.bits, is_unsigned)
        least, most = _range(result.bits, name.startswith("convert_u"))
        limits = [("slt", least)] if least > low else []
        limits += [("ugt" if is_unsigned else "sgt", most)] if most < high else []
        for predicate, number in limits:
            limit = ir.Value.integer(source, number)
            limit = limit if value.type == source else ir.Value(value.type, f"splat ({limit})")
            value = builder.select(builder.compare(predicate, value, limit), limit, value)
    extension = "zext" if is_unsigned else "sext"
    return builder.cast("trunc" if result.bits < source.bits else extension, value, call.type)


def _range(bits: int, is_unsigned: bool) -> tuple[int, int]:
    return (0, (1 << bits) - 1) if is_unsigned else (-1 << bits - 1, (1 << bits - 1) - 1)


def _call(
    old: ir.Instruction, name: str, arguments: Sequence[ir.Value], parameters: str = ""
) -> ir.Value:
    """Calls another builtin. `parameters` are mangled; by default, from the arguments' types."""
    module = old.function.module
    parameters = parameters or "".join(mangling.code_of(each.type) for each in arguments)
    head = f"spir_func {old.type} @_Z{len(name)}{name}{parameters}"
    if not module.function(head.partition("@")[2]):
        module.add_function(f"declare {head}({', '.join(str(each.type) for each in arguments)})")
    return ir.Builder.before(old).emit(f"call {head}({', '.join(map(str, arguments))})", old.type)
