"""The CUDA calls that our host runtime stands between, and the host lines that lead to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from instrument import ir
from instrument.sites import Kind, Site

# Calls of the same shape share a wrapper, `__instrument_NAME` in runtime/host.
_WRAPPERS: dict[Kind | None, dict[str, tuple[str, ...]]] = {
    "allocate": {
        "malloc": ("cudaMalloc", "cuMemAlloc_v2"),
        "malloc_host": ("cudaMallocHost", "cuMemAllocHost_v2"),
        "host_alloc": ("cudaHostAlloc", "cuMemHostAlloc"),
        "malloc_managed": ("cudaMallocManaged", "cuMemAllocManaged"),
        "malloc_pitch": ("cudaMallocPitch",),
        "driver_malloc_pitch": ("cuMemAllocPitch_v2",),
        "malloc_3d": ("cudaMalloc3D",),
        "malloc_async": ("cudaMallocAsync", "cuMemAllocAsync"),
        "malloc_from_pool": ("cudaMallocFromPoolAsync", "cuMemAllocFromPoolAsync"),
        "graph_add_allocation": ("cudaGraphAddMemAllocNode",),
        "host_register": ("cudaHostRegister", "cuMemHostRegister_v2"),
    },
    "free": {
        "free": ("cudaFree", "cuMemFree_v2"),
        "free_host": ("cudaFreeHost", "cuMemFreeHost"),
        "free_async": ("cudaFreeAsync", "cuMemFreeAsync"),
        "host_unregister": ("cudaHostUnregister", "cuMemHostUnregister"),
    },
    "copy": {
        "memcpy": ("cudaMemcpy",),
        "memcpy_async": ("cudaMemcpyAsync",),
        "memcpy_2d": ("cudaMemcpy2D",),
        "memcpy_2d_async": ("cudaMemcpy2DAsync",),
        "memcpy_3d": ("cudaMemcpy3D",),
        "memcpy_3d_async": ("cudaMemcpy3DAsync",),
        "memcpy_peer": ("cudaMemcpyPeer",),
        "memcpy_peer_async": ("cudaMemcpyPeerAsync",),
        "memcpy_to_symbol": ("cudaMemcpyToSymbol",),
        "memcpy_to_symbol_async": ("cudaMemcpyToSymbolAsync",),
        "memcpy_from_symbol": ("cudaMemcpyFromSymbol",),
        "memcpy_from_symbol_async": ("cudaMemcpyFromSymbolAsync",),
        "driver_memcpy": ("cuMemcpy", "cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2", "cuMemcpyDtoD_v2"),
        "driver_memcpy_async": (
            *("cuMemcpyAsync", "cuMemcpyHtoDAsync_v2"),
            *("cuMemcpyDtoHAsync_v2", "cuMemcpyDtoDAsync_v2"),
        ),
        "memset": ("cudaMemset", "cuMemsetD8_v2"),
        "memset_async": ("cudaMemsetAsync", "cuMemsetD8Async"),
        "memset_16": ("cuMemsetD16_v2",),
        "memset_16_async": ("cuMemsetD16Async",),
        "memset_32": ("cuMemsetD32_v2",),
        "memset_32_async": ("cuMemsetD32Async",),
        "memset_2d": ("cudaMemset2D",),
        "memset_2d_async": ("cudaMemset2DAsync",),
        "memset_3d": ("cudaMemset3D",),
        "memset_3d_async": ("cudaMemset3DAsync",),
        "graph_add_memcpy": ("cudaGraphAddMemcpyNode",),
        "graph_add_memcpy_1d": ("cudaGraphAddMemcpyNode1D",),
        "graph_add_memset": ("cudaGraphAddMemsetNode",),
    },
    "launch": {
        "launch": ("cudaLaunchKernel", "cudaLaunchCooperativeKernel", "__cudaLaunchKernel"),
        "launch_ex": ("cudaLaunchKernelExC",),
        "graph_launch": ("cudaGraphLaunch", "cuGraphLaunch"),
    },
    None: {
        "device_reset": ("cudaDeviceReset",),
        "device_synchronize": ("cudaDeviceSynchronize",),
        "stream_synchronize": ("cudaStreamSynchronize", "cudaEventSynchronize"),
        "begin_capture": ("cudaStreamBeginCapture",),
        "graph_add_kernel": ("cudaGraphAddKernelNode",),
        "graph_set_kernel": ("cudaGraphKernelNodeSetParams",),
        "graph_update_kernel": ("cudaGraphExecKernelNodeSetParams",),
        "graph_add_node": ("cudaGraphAddNode",),
        "graph_set_node": ("cudaGraphNodeSetParams",),
        "graph_update_node": ("cudaGraphExecNodeSetParams",),
        "get_function": ("cudaGetFuncBySymbol", "cudaGetKernel"),
    },
}
_CALLS = {
    call: (wrapper, kind)
    for kind, wrappers in _WRAPPERS.items()
    for wrapper, calls in wrappers.items()
    for call in calls
}
_PER_THREAD_SUFFIXES = ("_ptsz", "_ptds")
_CONFIGURE_LAUNCH = "__cudaPushCallConfiguration"
_STUB_PROLOGUE = "__cudaPopCallConfiguration"


def uses_per_thread_stream(name: str) -> bool:
    return name.endswith(_PER_THREAD_SUFFIXES)


def _entry(name: str) -> tuple[str, Kind | None] | None:
    return _CALLS.get(name[:-5] if uses_per_thread_stream(name) else name)


def wrapper_of(name: str) -> str | None:
    entry = _entry(name)
    return f"__instrument_{entry[0]}" if entry else None


def is_wrapped_by_runtime(name: str) -> bool:
    """Our runtime defines the runtime API's names. Driver calls are wrapped one by one."""
    return name.startswith(("cuda", "__cuda")) and bool(_entry(name))


def loads_kernels(name: str) -> bool:
    """From PTX or a binary, as after NVRTC, so they have not been through our passes."""
    return name.startswith(("cuModuleLoad", "cuLibraryLoad", "cudaLibraryLoad"))


def is_cuda_call(name: str) -> bool:
    """Or a call into a tool's host code, which may want to know the calling line too."""
    return name.startswith(("cuda", "instrument_")) or (
        name.startswith("cu") and name[2:3].isupper()
    )


def runtime_calls(
    module: ir.Module, is_users: Callable[[str], bool]
) -> Iterator[tuple[ir.Instruction, list[Site]]]:
    """Each call in the user's code that leads to CUDA, with a site for each kind of event."""
    mentions = {function: function.mentioned_symbols() for function in module.definitions}
    users = {
        function
        for function, mentioned in mentions.items()
        if (location := function.location)
        and is_users(location.file)
        and _STUB_PROLOGUE not in mentioned
    }
    effects = _effects(module, {f: names for f, names in mentions.items() if f not in users})
    for function, mentioned in mentions.items():
        if function not in users or effects.keys().isdisjoint(mentioned):
            continue
        for call in function.instructions:
            if not call.is_call or call.callee == _CONFIGURE_LAUNCH or "musttail" in call.text:
                continue
            launches_by_pointer = _CONFIGURE_LAUNCH in mentioned and not call.callee
            kinds = {"launch"} if launches_by_pointer else effects.get(call.callee or "")
            if kinds is not None and not call.assembly:
                name = call.callee or "launch"
                present = (kind for kind in _WRAPPERS if kind and kind in kinds)
                yield call, [Site(kind, call, name, "host", "host") for kind in present]


def _effects(module: ir.Module, library: dict[ir.Function, set[str]]) -> dict[str, set[str]]:
    """For each function that reaches CUDA without passing through user code, the events."""
    effects: dict[str, set[str]] = {}
    for function in module.functions:
        if function.is_declaration and is_cuda_call(function.name):
            entry = _entry(function.name)
            effects[function.name] = {entry[1]} if entry and entry[1] else set()
    effects[_CONFIGURE_LAUNCH] = {"launch"}
    callers: dict[str, list[str]] = {}
    for function, mentioned in library.items():
        for name in mentioned:
            callers.setdefault(name, []).append(function.name)
    pending = list(effects)
    while pending:
        callee = pending.pop()
        for caller in callers.get(callee, ()):
            if caller not in effects or not effects[callee] <= effects[caller]:
                effects.setdefault(caller, set()).update(effects[callee])
                pending.append(caller)
    return effects
