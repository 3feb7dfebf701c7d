"""OpenCL's asynchronous copies, spelled out so that tools see each element's accesses.

All the work-items of a group must reach both a copy and its wait. So they may share the elements
between them and copy at once, and the wait may be a barrier.
"""

from __future__ import annotations

from instrument import ir
from instrument.analysis import address_spaces
from instrument.dialects import mangling

_COPIES = ("async_work_group_copy", "async_work_group_strided_copy")
_LOCAL_ID, _LOCAL_SIZE, _BARRIER = "_Z12get_local_idj", "_Z14get_local_sizej", "_Z7barrierj"
_LOCAL_AND_GLOBAL_FENCE = 3


def define(module: ir.Module) -> None:
    """Gives the copies and waits bodies, which take their callers' lines."""
    builtins = [(f, *mangling.split(f.name)) for f in module.functions if f.is_declaration]
    copies = {f: mangling.first_pointee(rest) for f, name, rest in builtins if name in _COPIES}
    if not all(copies.values()):
        return  # one that stays needs the real wait, and will be reported as not decoded
    for function, element in copies.items():
        assert element
        _define_copy(function, element)
    for function, name, _ in builtins:
        if name == "wait_group_events":
            call = _call(module, ir.VOID, _BARRIER, _LOCAL_AND_GLOBAL_FENCE)
            _define(function, ["count", "events"], [call, "ret void"])


def _define_copy(function: ir.Function, element: ir.Type) -> None:
    module = function.module
    if isinstance(element, ir.VectorType) and element.count == 3:
        element = ir.VectorType(4, element.element)  # as the specification has it
    to, source, *_, event = (parameter.type for parameter in function.parameters)
    is_strided = len(function.parameters) == 5
    is_gather = to == ir.PointerType(3)  # the stride is on the side of global memory
    alignment = module.layout.size(element)
    body = [f"%id{axis} = {_call(module, ir.I64, _LOCAL_ID, axis)}" for axis in range(3)]
    body += [f"%size{axis} = {_call(module, ir.I64, _LOCAL_SIZE, axis)}" for axis in range(3)]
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
    _define(function, ["to", "source", "count", *stride, "event"], body)


def _convention(module: ir.Module) -> str:
    return "spir_func " if address_spaces.of(module).family == "spir" else ""


def _call(module: ir.Module, result: ir.Type, name: str, argument: int) -> str:
    head = f"{_convention(module)}{result} @{name}"
    if not module.function(name):
        module.add_function(f"declare {head}(i32) convergent nounwind")
    return f"call {head}(i32 {argument})"


def _define(function: ir.Function, names: list[str], body: list[str]) -> None:
    pairs = zip(function.parameters, names, strict=True)
    parameters = ", ".join(f"{parameter.type} %{name}" for parameter, name in pairs)
    lines = [line if line.endswith(":") else f"  {line}" for line in map(str.strip, body)]
    head = f"{_convention(function.module)}{function.type.result} {function.value.text}"
    defined = function.module.add_function(
        "\n".join([f"define internal {head}({parameters}) {{", "start:", *lines, "}"])
    )
    defined.attributes = ["alwaysinline", "convergent", "nounwind"]
