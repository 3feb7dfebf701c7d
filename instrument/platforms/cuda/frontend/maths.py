"""Sends the maths builtins, such as `__builtin_logb`, to libdevice, as nvcc does.

clang leaves them as calls into a C library that the device lacks, or as instructions that LLVM's
back end cannot select or only approximates.
"""

from __future__ import annotations

import re

from instrument import ir

_FUNCTIONS = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp10 exp2
    expm1 fabs fdim floor fma fmax fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log
    log10 log1p log2 logb modf nan nearbyint nextafter pow powi remainder remquo rint round
    scalbn sin sincos sinh sqrt tan tanh tgamma trunc
"""
_IN_LIBDEVICE = {name: name for name in _FUNCTIONS.split()}
_IN_LIBDEVICE |= {"lrint": "llrint", "lround": "llround"}
_EXACT_INTRINSICS = {"ceil", "copysign", "fabs", "floor", "fma", "nearbyint", "rint", "round"}
_EXACT_INTRINSICS |= {"sqrt", "trunc"}
_NAMES = "|".join(_IN_LIBDEVICE)
_CALLED = re.compile(rf"\ndeclare [^@\n]*@((?:llvm\.({_NAMES})\.[\w.]+)|({_NAMES})[fl]?)\(")
_REALS = (ir.FLOAT, ir.DOUBLE)


def use_libdevice(text: str) -> str:
    wanted = {
        found[1]: _IN_LIBDEVICE[found[2] or found[3]]
        for found in _CALLED.finditer(text)
        if found[2] not in _EXACT_INTRINSICS
    }
    if not wanted and " = frem " not in text:
        return text
    module, replacements = ir.Module(text), {}
    for name, stem in wanted.items():
        declared = module.function(name)
        assert declared
        if stand_in := _stand_in(declared, stem):
            replacements[name] = stand_in.value.text
            module.erase(declared)
    module.replace_symbols(replacements)
    for function in module.definitions:
        for each in function.instructions if " = frem " in str(function) else ():
            if each.opcode == "frem" and each.type in _REALS:
                exact = _name("fmod", each.type)
                each.replace_with(ir.Builder.before(each).call(exact, each.operands, each.type))
    return str(module)


def _name(stem: str, real: ir.Type) -> str:
    return f"__nv_{stem}{'f' if real == ir.FLOAT else ''}"


def _stand_in(declared: ir.Function, stem: str) -> ir.Function | None:
    """Returns a function of the same type, unless libdevice has none for its kind of number."""
    module, type = declared.module, declared.type
    real = next((each for each in (*type.parameters, type.result) if each in _REALS), None)
    if not real:
        return None
    name = _name(stem, real)
    if not isinstance(type.result, ir.StructType):
        return module.declare(name, type)
    # An intrinsic returns as a pair what the C function stores through pointers.
    wrapper = module.add_function(
        f"define internal {type.result} @{module.unused_name(stem + '.pair')}({real} %x) "
        f"alwaysinline nounwind {{\n  ret {type.result} poison\n}}"
    )
    end = wrapper.blocks[0].terminator
    builder, stored = ir.Builder.before(end), type.result.fields[stem != "sincos" :]
    slots = [builder.alloca(each) for each in stored]
    given = [wrapper.parameters[0].value, *slots]
    returned = builder.call(name, given, ir.VOID if stem == "sincos" else real)
    parts = [returned, *map(builder.load, stored, slots)][-2:]
    for index, part in enumerate(parts):
        end.set_operand(
            0, builder.emit(f"insertvalue {end.operands[0]}, {part}, {index}", type.result)
        )
    return wrapper
