"""OpenCL's and SYCL's asynchronous copies, spelled out so that tools see each element's accesses.

All the work-items of a group must reach both a copy and its wait. So they may share the elements
between them and copy at once, and the wait may be a barrier.
"""

from __future__ import annotations

from typing import NamedTuple

from instrument import ir
from instrument.analysis import address_spaces
from instrument.dialects import mangling

_WORK_GROUP = 2


class Builtins(NamedTuple):
    """A language's names for the copies and their wait, and for what their bodies call."""

    copies: tuple[str, ...]
    wait: str
    local_id: str
    local_size: str
    barrier: str
    barrier_arguments: tuple[int, ...]
    """They ask for a fence on local and global memory."""
    leading: tuple[str, ...] = ()
    """The parameters that come before OpenCL's, each an `int`."""


OPENCL = Builtins(
    ("async_work_group_copy", "async_work_group_strided_copy"), "wait_group_events",
    "_Z12get_local_idj", "_Z14get_local_sizej", "_Z7barrierj", (3,),
)  # fmt: skip
SPIRV = Builtins(
    ("__spirv_GroupAsyncCopy",), "__spirv_GroupWaitEvents",
    "_Z32__spirv_BuiltInLocalInvocationIdi", "_Z28__spirv_BuiltInWorkgroupSizei",
    "_Z22__spirv_ControlBarrieriii", (_WORK_GROUP, _WORK_GROUP, 0x310), ("scope",),
)  # fmt: skip


def define(module: ir.Module, names: Builtins = OPENCL) -> None:
    """Gives the copies and waits bodies, which take their callers' lines."""
    declared = [(f, *mangling.split(f.name)) for f in module.functions if f.is_declaration]
    copies = {
        function: mangling.first_pointee(parameters[len(names.leading) :])
        for function, name, parameters in declared
        if name in names.copies
    }
    waits = [function for function, name, _ in declared if name == names.wait]
    scoped = module.calls_to(each.name for each in (*copies, *waits) if names.leading)
    if not all(copies.values()) or any(each.arguments[0].as_int != _WORK_GROUP for each in scoped):
        return  # one that stays needs the real wait, and will be reported as not decoded
    for function, element in copies.items():
        assert element
        _define_copy(function, element, names)
    for function in waits:
        call = _call(module, ir.VOID, names.barrier, *names.barrier_arguments)
        _define(function, [*names.leading, "count", "events"], [call, "ret void"])


def _define_copy(function: ir.Function, element: ir.Type, names: Builtins) -> None:
    module = function.module
    if isinstance(element, ir.VectorType) and element.count == 3:
        element = ir.VectorType(4, element.element)  # as the specification has it
    to, source, *counts, event = (each.type for each in function.parameters[len(names.leading) :])
    is_strided = len(counts) == 2
    is_gather = to == ir.PointerType(3)  # the stride is on the side of global memory
    alignment = module.layout.size(element)
    body = [f"%id{axis} = {_call(module, ir.I64, names.local_id, axis)}" for axis in range(3)]
    body += [f"%size{axis} = {_call(module, ir.I64, names.local_size, axis)}" for axis in range(3)]
    body += f"""%plane = mul i64 %id2, %size1
        %row = add i64 %plane, %id1
        %rows = mul i64 %row, %size0
        %first = add i64 %rows, %id0
        %area = mul i64 %size0, %size1
        %step = mul i64 %area, %size2
        br label %test
        test:
        %near = phi i64 [ %first, %start ], [ %next, %copy ]
        %more = icmp ult i64 %near, %count
        br i1 %more, label %copy, label %done
        copy:
        %far = mul i64 %near, {"%stride" if is_strided else 1}
        %here = getelementptr {element}, {source} %source, i64 {"%far" if is_gather else "%near"}
        %there = getelementptr {element}, {to} %to, i64 {"%near" if is_gather else "%far"}
        %value = load {element}, {source} %here, align {alignment}
        store {element} %value, {to} %there, align {alignment}
        %next = add i64 %near, %step
        br label %test
        done:
        ret {event} %event""".splitlines()
    stride = ["stride"] if is_strided else []
    _define(function, [*names.leading, "to", "source", "count", *stride, "event"], body)


def _convention(module: ir.Module) -> str:
    return "spir_func " if address_spaces.of(module).family == "spir" else ""


def _call(module: ir.Module, result: ir.Type, name: str, *arguments: int) -> str:
    head = f"{_convention(module)}{result} @{name}"
    if not module.function(name):
        types = ", ".join("i32" for _ in arguments)
        module.add_function(f"declare {head}({types}) convergent nounwind")
    return f"call {head}({', '.join(f'i32 {each}' for each in arguments)})"


def _define(function: ir.Function, names: list[str], body: list[str]) -> None:
    pairs = zip(function.parameters, names, strict=True)
    parameters = ", ".join(f"{parameter.type} %{name}" for parameter, name in pairs)
    lines = [line if line.endswith(":") else f"  {line}" for line in map(str.strip, body)]
    head = f"{_convention(function.module)}{function.type.result} {function.value.text}"
    defined = function.module.add_function(
        "\n".join([f"define internal {head}({parameters}) {{", "start:", *lines, "}"])
    )
    defined.attributes = ["alwaysinline", "convergent", "nounwind"]
