"""Keeps SYCL code that was compiled at -O0 as Intel's CPU device and gdb expect it."""

from __future__ import annotations

from instrument import ir
from instrument.analysis.generic_pointers import CAPTURES
from instrument.dialects import mangling
from instrument.pipeline.debugging import parse_record
from instrument.pipeline.job import Job

_IN_GENERIC_SPACE = "!DIExpression(DW_OP_constu, 4, DW_OP_swap, DW_OP_xderef)"
_BEHIND_POINTER = "!DIExpression(DW_OP_constu, 4, DW_OP_swap, DW_OP_xderef, DW_OP_deref)"
_UNOPTIMISED = '"sycl-optlevel"="0"'
_AGAINST_OPTNONE = ("alwaysinline", "minsize", "optsize")
_HOLD = "__instrument_hold"
_MEETINGS = ("__spirv_ControlBarrier", "__spirv_Group", "__spirv_Subgroup")


def prepare(module: ir.Module, job: Job) -> None:
    """Readies debug records for the tools. It follows `mark_captures`."""
    for function in module.definitions if module.is_debuggable else ():
        for instruction in function.instructions:
            if records := instruction.debug_records:
                instruction.debug_records = tuple(_plain(each, function) for each in records)
                instruction.text = instruction.text  # so that its function is printed anew
            if job.flags.is_device_debuggable and CAPTURES in instruction.metadata:
                # gdb finds what a kernel captures through `this`, so the object must stay whole.
                ir.Builder.after(instruction).call(_HOLD, [instruction.value])


def _plain(record: str, function: ir.Function) -> str:
    """Returns a debug record in its plainest form.

    LLVM can follow a variable into registers only if it is declared at its own address.
    """
    if not record.lstrip().startswith("#dbg_declare("):
        return record
    kind, (place, variable, expression, location) = parse_record(record)
    type, _, text = place.rpartition(" ")
    if expression not in (_IN_GENERIC_SPACE, _BEHIND_POINTER) or not text.startswith("%"):
        return record
    address = ir.Value(ir.parse_type(type), text)
    if expression == _BEHIND_POINTER:  # a struct that is passed by value
        stores = [user for user in function.users(address) if user.opcode == "store"]
        if len(stores) != 1:
            return record
        address = stores[0].operands[0]
    while (cast := function.definition(address)) and cast.opcode == "addrspacecast":
        address = cast.operands[0]
    return f"    {kind}({address}, {variable}, !DIExpression(), {location})"


def finish(module: ir.Module, job: Job) -> None:
    for function in module.definitions:
        # Without `optnone`, which we remove to inline, the device miscompiles sub-groups at -O0.
        if _UNOPTIMISED in function.attributes:
            kept = (word for word in function.attributes if word not in _AGAINST_OPTNONE)
            function.attributes = [*kept, "noinline", "optnone"]
        if job.flags.is_device_debuggable:
            for instruction in function.instructions:
                if instruction.callee == _HOLD or _shows_opaque_value(instruction):
                    instruction.erase()
            _touch_variables_after_meetings(function, job)
    if hold := module.function(_HOLD):
        module.erase(hold)


def _shows_opaque_value(instruction: ir.Instruction) -> bool:
    """Recognises a store for gdb of an event or the like, which crashes the device's compiler."""
    is_added = instruction.opcode == "store" and "volatile" in instruction.flags
    return is_added and str(instruction.element_type).startswith("target(")


def _touch_variables_after_meetings(function: ir.Function, job: Job) -> None:
    """A thread changes work-items at a barrier. Until the new one uses a variable, gdb would show
    that of the last."""
    module = function.module
    slots = []
    for record in (record for each in function.instructions for record in each.debug_records):
        kind, (place, *_, location) = parse_record(record)
        if kind == "#dbg_declare" and place.startswith("ptr %"):
            slot = function.definition(ir.Value(ir.PTR, place.removeprefix("ptr ")))
            is_users = job.is_users(module.metadata.stack(location)[0].file)
            if slot and slot.opcode == "alloca" and is_users:
                slots.append(slot.value)
    for call in (each for each in function.instructions if each.is_call):
        callee = module.function(call.callee)
        if not (callee and callee.is_declaration) or mangling.split(callee.name)[0].startswith(
            _MEETINGS
        ):
            builder = ir.Builder.after(call)
            for address in dict.fromkeys(slots):
                builder.emit(f"load volatile i8, {address}", ir.I8)
