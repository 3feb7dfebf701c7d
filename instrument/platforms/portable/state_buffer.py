"""Tells hooks where their state is, on platforms that keep it all in one buffer.

Hooks call `ACCESSOR`, which nothing defines until one of these has run.
"""

from __future__ import annotations

from dataclasses import replace

from instrument import ir
from instrument.analysis import CallGraph

ACCESSOR = "__instrument_buffer"
VARIABLE = "__instrument_buffer_address"
_POINTER = ir.PointerType(1)
# What OpenCL's lists say of the new argument.
_DESCRIPTIONS = {
    "!kernel_arg_addr_space": "i32 1",
    "!kernel_arg_access_qual": '!"none"',
    "!kernel_arg_type": '!"ulong*"',
    "!kernel_arg_base_type": '!"ulong*"',
    "!kernel_arg_type_qual": '!""',
    "!kernel_arg_name": '!"instrument_state"',
}


def pass_as_argument(module: ir.Module) -> None:
    """Makes every kernel take it last, and hand it to the functions that need it."""
    calls = CallGraph(module)
    users = calls.reaching(lambda each: each.is_kernel or ACCESSOR in calls.mentions[each])
    needing = {each.name for each in users}
    for function in (each for each in module.definitions if each.name in needing):
        state = _add_parameter(function)
        for call in function.instructions:
            if call.callee == ACCESSOR:
                call.replace_with(state)
            elif call.callee in needing:
                call.add_argument(state)
    forget_accessor(module)


def _add_parameter(function: ir.Function) -> ir.Value:
    parameter = ir.Parameter(_POINTER, function.new_reference())
    metadata, suffix = function.module.metadata, []
    for word in function.signature.suffix:
        kind, _, node = word.partition(" ")
        if kind in _DESCRIPTIONS:
            items = ", ".join([*metadata[node].items, _DESCRIPTIONS[kind]])
            word = f"{kind} {metadata.add(f'!{{{items}}}')}"
        suffix.append(word)
    parameters = (*function.parameters, parameter)
    function.set_signature(replace(function.signature, parameters=parameters, suffix=tuple(suffix)))
    return parameter.value


def forget_accessor(module: ir.Module) -> None:
    if accessor := module.function(ACCESSOR):
        module.erase(accessor)
