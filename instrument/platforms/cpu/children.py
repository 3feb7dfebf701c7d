"""Dynamic parallelism. `runtime/cpu/children.cpp` has the functions that kernels call."""

from __future__ import annotations

from instrument import ir
from instrument.dialects.device_runtime import PREFIX
from instrument.platforms.cpu import abi

_PROVIDED = (
    *("GetParameterBuffer", "GetParameterBufferV2", "LaunchDevice", "LaunchDeviceV2"),
    *("GetLastError", "PeekAtLastError", "GetErrorName", "GetErrorString"),
    *("StreamCreateWithFlags", "StreamDestroy", "StreamWaitEvent"),
    *("EventCreateWithFlags", "EventRecord", "EventRecordWithFlags", "EventDestroy"),
    *("MemcpyAsync", "Memcpy2DAsync", "MemsetAsync", "Memset2DAsync"),
    *("GetDevice", "GetDeviceCount", "DeviceGetAttribute", "DeviceGetLimit", "RuntimeGetVersion"),
    *("FuncGetAttributes", "OccupancyMaxActiveBlocksPerMultiprocessor"),
    "OccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
)
RUNTIME_CALLS = {
    f"{PREFIX}{name}{suffix}": f"{abi.RUNTIME_PREFIX}device{name}"
    for name in _PROVIDED
    for suffix in ("", "_ptsz")
}


def pass_structs_by_address(module: ir.Module) -> None:
    """Drops `byval` from calls of the runtime, which on x86-64 would look for it in registers."""
    for function in module.definitions:
        if not function.mentioned_symbols().isdisjoint(RUNTIME_CALLS):
            for call in function.instructions:
                if call.callee in RUNTIME_CALLS:
                    for word in {word for each in call.argument_attributes for word in each}:
                        if word.startswith("byval("):
                            call.text = call.text.replace(f" {word}", "")


def make_handles(module: ir.Module) -> dict[ir.Function, ir.Value]:
    """Gives each child kernel a handle, so that naming it for a launch looks like no call."""
    handles = {
        kernel: module.add_variable(
            f"@{module.unused_name('cpu.handle')} = private global i8 0"
        ).value
        for kernel in module.child_kernels
    }
    if handles:
        module.replace_symbols({kernel.name: handle.text for kernel, handle in handles.items()})
    return handles
