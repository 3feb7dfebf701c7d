"""Builds the two libraries that bring tools into a program that we did not build.

Every process of a run preloads the first, which is small. Only one that calls CUDA loads the
second, the interposer, which has the runtime and the tools' host code as a built library would.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from instrument.dialects import cuda_api
from instrument.frameworks import bridge
from instrument.interposer.host_unit import host_unit
from instrument.pipeline.recipe import Recipe
from instrument.platforms import host_runtime
from instrument.platforms.cuda import components
from instrument.platforms.cuda.platform import CudaPlatform, cuda_platform
from instrument.support import cache
from instrument.toolchain import native
from instrument.toolchain.commands import Word

CUDA_RUNTIME, DRIVER = "libcudart.so.13", "libcuda.so.1"
_MARK = "__instrument_is_interposer"  # runtime/host/interposing.cpp looks for it
_FOR_POOLS = ("instrument_memcheck_pool_allocate", "instrument_memcheck_pool_free")  # see pool.h
_WITH_LIBC_ALONE = (
    *("-fno-exceptions", "-fno-threadsafe-statics", "-ftls-model=initial-exec"),
    "-fvisibility=hidden",
)

# Jumps to where a function says, with the call's arguments and its return address as they were.
_DISPATCH = """
    .macro dispatch chooser, setup:vararg
    .cfi_startproc
    .irp register, rax, rdi, rsi, rdx, rcx, r8, r9
    push %\\register
    .cfi_adjust_cfa_offset 8
    .endr
    \\setup
    call \\chooser
    mov %rax, %r11
    .irp register, r9, r8, rcx, rdx, rsi, rdi, rax
    pop %\\register
    .cfi_adjust_cfa_offset -8
    .endr
    jmp *%r11
    .cfi_endproc
    .endm

    .macro entry_and_caller
    mov %r11, %rdi
    mov 56(%rsp), %rsi
    .endm

    .text
    .Lenter: dispatch __instrument_choose, entry_and_caller
    .globl dlsym
    .type dlsym, @function
    dlsym: dispatch __instrument_choose_lookup
"""


def preloaded(device: str) -> Path:
    """Returns the library to preload. On the CPU device it stands in for CUDA's runtime."""
    platform = cuda_platform(device)
    archives = [host_runtime.library("interposer", _WITH_LIBC_ALONE)]
    offered = [platform.cuda_runtime()] if platform.is_emulated else []
    key = cache.digest("preloaded", cache.own_digest(), [each.name for each in archives + offered])

    def make() -> bytes:
        inputs: list[Word] = ["-shared", "-Wl,--as-needed", "-Wl,-Bsymbolic"]
        inputs += ["-Wl,--whole-archive", *archives, "-Wl,--no-whole-archive"]
        names = [*cuda_api.PRELOAD_HOOKS, *cuda_api.driver_wrappers()]
        if offered:
            functions = components.runtime_functions(*offered)
            names = [each for each in functions if each.startswith(("cu", "__cuda"))]
            # A program asks for the runtime's functions with the library's name as their version.
            script = f"{CUDA_RUNTIME} {{ global: *cuda*; }};".encode()
            inputs += [f"-Wl,-soname,{CUDA_RUNTIME}", "-Wl,--version-script", "-Xlinker", script]
        stubs = _stubs([*names, *_FOR_POOLS, *bridge.FUNCTIONS], platform)
        inputs.append(native.assemble("\n".join([_DISPATCH, *stubs])))
        return native.link(inputs, what="linking the library to preload").data

    return cache.obtain_file(f"{key}.so", make)


def driver_stand_in() -> Path:
    """Returns an empty library, with which a program that links to the driver starts without it."""
    words = ["-shared", "-nostdlib", f"-Wl,-soname,{DRIVER}"]
    return cache.obtain_file(
        f"{cache.digest(words)}.so", lambda: native.link([*words, native.assemble("")]).data
    )


def interposer(recipe: Recipe) -> Path:
    with ThreadPoolExecutor() as pool:
        runtime = pool.submit(components.runtime, cuda_platform(recipe.device))
        tools = pool.map(components.tool, recipe.plugins)
        objects = [host_unit(recipe).data, *(each.data for each in tools if each), runtime.result()]

    def make() -> bytes:
        mark = native.assemble(f".data\n.globl {_MARK}\n{_MARK}:")
        return native.link(["-shared", *objects, mark], what="linking the interposer").data

    return cache.obtain_file(f"{cache.digest('interposer', *objects)}.so", make)


def _stubs(names: Sequence[str], platform: CudaPlatform) -> Iterator[str]:
    """Yields the exported functions, and their table: see `Entry` in runtime/interposer."""
    wrappers = cuda_api.driver_wrappers()
    yield ".section .rodata\n.globl __instrument_is_for_cpu\n.hidden __instrument_is_for_cpu"
    yield f"__instrument_is_for_cpu: .byte {int(platform.is_emulated)}"
    yield ".data\n.balign 8\n.globl __instrument_entries, __instrument_entries_end"
    yield ".hidden __instrument_entries, __instrument_entries_end\n__instrument_entries:"
    for name in names:
        hook = (
            name in cuda_api.PRELOAD_HOOKS and f"__instrument_hook_{cuda_api.PRELOAD_HOOKS[name]}"
        )
        wrapper = name in wrappers and f".Lwrapper_{name}"
        yield f"""
            .data
            .Lentry_{name}: .quad .Lname_{name}, .Lstub_{name}, {hook or 0}, {wrapper or 0}
            .quad {cuda_api.forwarding_flags(name)}, 0, 0
            .section .rodata
            .Lname_{name}: .asciz "{name}"
            .Lwrapper_{name}: .asciz "{wrappers.get(name, "")}"
            .text
            .globl {name}
            .type {name}, @function
            {name}: .Lstub_{name}: lea .Lentry_{name}(%rip), %r11
            jmp .Lenter
        """
    yield ".data\n__instrument_entries_end:"
