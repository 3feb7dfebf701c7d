"""SYCL's asynchronous copies, spelled out as OpenCL's are so that tools see their accesses."""

from __future__ import annotations

from instrument import ir
from instrument.dialects import group_copies, mangling

_WORK_GROUP = 2
_ALL_MEMORY_IN_ORDER = 0x310
# Less their first operand, the scope, these are OpenCL's functions.
_AS_IN_OPENCL = {
    "__spirv_GroupAsyncCopy": "_Z29async_work_group_strided_copy",
    "__spirv_GroupWaitEvents": "_Z17wait_group_events",
}
# What `group_copies` calls, in the spelling that DPC++ knows.
_AS_IN_SPIRV = {
    "_Z12get_local_idj": "_Z32__spirv_BuiltInLocalInvocationIdi",
    "_Z14get_local_sizej": "_Z28__spirv_BuiltInWorkgroupSizei",
    "_Z7barrierj": "_Z22__spirv_ControlBarrieriii",
}


def define(module: ir.Module) -> None:
    """Spells out all the copies and waits, or none: a copy that stays needs the real wait."""
    calls = [
        (call, *mangling.split(call.callee or ""))
        for function in module.definitions
        if any(name in str(function) for name in _AS_IN_OPENCL)
        for call in function.instructions
    ]
    calls = [each for each in calls if each[1] in _AS_IN_OPENCL]
    if not calls or not all(
        call.arguments[0].as_int == _WORK_GROUP
        and (name.endswith("Events") or mangling.first_pointee(parameters[1:]))
        for call, name, parameters in calls
    ):
        return
    for call, name, parameters in calls:
        _redirect(call, _AS_IN_OPENCL[name] + parameters[1:], list(call.arguments[1:]))
    group_copies.define(module)
    barrier = [
        ir.Value.integer(ir.I32, n) for n in (_WORK_GROUP, _WORK_GROUP, _ALL_MEMORY_IN_ORDER)
    ]
    for function in module.definitions:
        if not function.mentioned_symbols().isdisjoint(_AS_IN_SPIRV):
            for call in function.instructions:
                if builtin := _AS_IN_SPIRV.get(call.callee or ""):
                    _redirect(
                        call, builtin, barrier if call.type == ir.VOID else list(call.arguments)
                    )


def _redirect(call: ir.Instruction, callee: str, arguments: list[ir.Value]) -> None:
    module, head = call.function.module, f"spir_func {call.type} @{callee}"
    if not module.function(callee):
        types = ", ".join(str(each.type) for each in arguments)
        module.add_function(f"declare {head}({types}) convergent nounwind")
    result = ir.Builder.before(call).emit(
        f"call {head}({', '.join(map(str, arguments))})", call.type
    )
    if call.reference:
        call.replace_with(result)
    else:
        call.erase()
