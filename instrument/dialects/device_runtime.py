"""CUDA's device runtime: the calls through which a kernel launches others."""

from __future__ import annotations

from instrument import ir

PREFIX = "__cudaCDP2"
_GET_BUFFER, _LAUNCH = "_ZL22cudaGetParameterBuffer", "_ZL16cudaLaunchDevice"  # CUDA's wrappers
_STAGE, _LAUNCH_STAGED = f"{PREFIX}GetParameterBufferOnStack", f"{PREFIX}LaunchFromStack"
_BUFFERS = (f"{PREFIX}GetParameterBuffer", "cudaGetParameterBuffer", _GET_BUFFER)
_DIM3 = "ptr byval({ i32, i32, i32 }) align 4"
_UNSEEN_ACCESSES = (f"{PREFIX}Memcpy", f"{PREFIX}Memset")
_PER_THREAD = "_ptsz"
_MEMCPY = "llvm.memcpy.p0.p0.i64"
_OUT_OF_MEMORY = 2


def gives_parameter_buffer(instruction: ir.Instruction) -> bool:
    """Returns whether it gives the buffer for a launch's arguments, whose stores are no sites."""
    return (instruction.callee or "").startswith(_BUFFERS)


def makes_unseen_accesses(callee: str) -> bool:
    return callee.startswith(_UNSEEN_ACCESSES)


def define_allocation(module: ir.Module) -> None:
    """Defines the device's `cudaMalloc` and `cudaFree` by `malloc` and `free`, which tools see."""
    if module.function(f"{PREFIX}Malloc"):
        module.declare("malloc", ir.FunctionType(ir.PTR, (ir.I64,)))
        module.add_function(
            f"define internal i32 @{PREFIX}Malloc(ptr %result, i64 %size) alwaysinline {{\n"
            "  %memory = call ptr @malloc(i64 %size)\n"
            "  store ptr %memory, ptr %result, align 8\n"
            "  %failed = icmp eq ptr %memory, null\n"
            f"  %status = select i1 %failed, i32 {_OUT_OF_MEMORY}, i32 0\n"
            "  ret i32 %status\n}"
        )
    if module.function(f"{PREFIX}Free"):
        module.declare("free", ir.FunctionType(ir.VOID, (ir.PTR,)))
        module.add_function(
            f"define internal i32 @{PREFIX}Free(ptr %memory) alwaysinline {{\n"
            "  call void @free(ptr %memory)\n"
            "  ret i32 0\n}"
        )


def stage_launches(module: ir.Module) -> None:
    """Keeps the arguments of each device launch on the stack, for `define_launches` to pass on.

    clang launches through calls that refuse the tail stream. Those that nvcc uses need the grid
    before they give a buffer.
    """
    for launch in module.calls_to(f.name for f in module.functions if f.name.startswith(_LAUNCH)):
        getter = launch.function.definition(launch.arguments[1])
        if getter and (getter.callee or "").startswith(_GET_BUFFER):
            _stage(getter, launch)


def _stage(getter: ir.Instruction, launch: ir.Instruction) -> None:
    function, size = getter.function, getter.arguments[1]
    if size.as_int is None:
        return
    slot = ir.Builder.before(getter).alloca(ir.ArrayType(size.as_int + 1, ir.I8), 64)
    wrapper = function.module.function(launch.callee)
    is_per_thread = wrapper and any(_PER_THREAD in name for name in wrapper.mentioned_symbols())
    name = _LAUNCH_STAGED + _PER_THREAD if is_per_thread else _LAUNCH_STAGED
    launch.replace_with(ir.Builder.before(launch).call(name, [*launch.arguments, size], ir.I32))
    getter.replace_with(ir.Builder.before(getter).call(_STAGE, [slot], ir.PTR))


def define_launches(module: ir.Module) -> None:
    """Defines the staged launches. Call it once tools have run, so that they see none of this."""
    if module.function(_STAGE):
        module.add_function(
            f"define internal ptr @{_STAGE}(ptr %slot) alwaysinline {{\n  ret ptr %slot\n}}"
        )
    for suffix in ("", _PER_THREAD):
        if module.function(_LAUNCH_STAGED + suffix):
            _define_launch(module, suffix)


def _define_launch(module: ir.Module, suffix: str) -> None:
    get, launch = f"{PREFIX}GetParameterBufferV2", f"{PREFIX}LaunchDeviceV2{suffix}"
    if not module.function(get):
        module.add_function(f"declare ptr @{get}(ptr, {_DIM3}, {_DIM3}, i32)")
    module.declare(launch, ir.FunctionType(ir.I32, (ir.PTR, ir.PTR)))
    module.declare(_MEMCPY, ir.FunctionType(ir.VOID, (ir.PTR, ir.PTR, ir.I64, ir.I1)))
    parameters = "ptr %kernel, ptr %slot, ptr %grid, ptr %block, i32 %bytes, ptr %stream, i64 %size"
    name = _LAUNCH_STAGED + suffix
    module.add_function(f"""define internal i32 @{name}({parameters}) alwaysinline {{
start:
  %buffer = call ptr @{get}(ptr %kernel, {_DIM3} %grid, {_DIM3} %block, i32 %bytes)
  %has_failed = icmp eq ptr %buffer, null
  br i1 %has_failed, label %done, label %launch
launch:
  call void @{_MEMCPY}(ptr align 8 %buffer, ptr align 8 %slot, i64 %size, i1 false)
  %status = call i32 @{launch}(ptr %buffer, ptr %stream)
  br label %done
done:
  %result = phi i32 [ {_OUT_OF_MEMORY}, %start ], [ %status, %launch ]
  ret i32 %result
}}""")
