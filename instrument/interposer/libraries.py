"""Builds the two libraries that bring tools into a program that we did not build.

Every process of a run preloads the first, which is small. Only one that calls CUDA loads the
second, the interposer, which has the runtime and the tools' host code as a built library would.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from instrument.dialects import cuda_api
from instrument.interposer.host_unit import host_unit
from instrument.pipeline.recipe import Recipe
from instrument.platforms import host_runtime
from instrument.platforms.cuda import components
from instrument.platforms.cuda.platform import CudaPlatform, cuda_platform
from instrument.support import cache, process
from instrument.toolchain import native
from instrument.toolchain.commands import Word

CUDA_RUNTIME, DRIVER = "libcudart.so.13", "libcuda.so.1"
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
        names = (
            [each for each in components.runtime_functions(*offered) if _is_cudas(each)]
            if offered
            else []
        )
        names = names or [*cuda_api.PRELOAD_HOOKS, *cuda_api.driver_wrappers()]
        stubs = native.assemble("\n".join([_DISPATCH, *_stubs(names, platform)]))
        inputs: list[Word] = ["-shared", "-Wl,--as-needed", "-Wl,-Bsymbolic", stubs]
        inputs += ["-Wl,--whole-archive", *archives, "-Wl,--no-whole-archive"]
        # A program asks for each of the runtime's functions by the library's name as its version.
        version = CUDA_RUNTIME if platform.is_emulated else ""
        inputs += [f"-Wl,-soname,{version}"] if version else []
        script = f"{version} {{ global: *cuda*; }};" if version else "{ global: *; };"
        inputs += ["-Xlinker", "--version-script", "-Xlinker", script.encode()]
        return native.link(inputs, what="linking the library to preload").data

    return cache.obtain_file(f"{key}.so", make)


def driver_stand_in() -> Path:
    """Returns an empty library, with which a program that links to the driver starts without it."""
    words = ["-shared", "-nostdlib", f"-Wl,-soname,{DRIVER}"]
    return cache.obtain_file(
        f"{cache.digest(words)}.so", lambda: native.link([*words, native.assemble("")]).data
    )


def interposer(recipe: Recipe) -> Path:
    platform = cuda_platform(recipe.device)
    runtime, unit, *tools = process.together(
        lambda: components.runtime(platform),
        lambda: host_unit(recipe).data,
        *(lambda each=each: getattr(components.tool(each), "data", b"") for each in recipe.plugins),  # type: ignore[misc]
    )
    objects = [unit, *filter(None, tools), runtime]

    def make() -> bytes:
        mark = native.assemble(
            ".data\n.globl __instrument_is_interposer\n__instrument_is_interposer:"
        )
        words: list[Word] = ["-shared", "-Wl,-z,nodelete", *objects, mark]
        return native.link(words, what="linking the interposer").data

    return cache.obtain_file(f"{cache.digest('interposer', *objects)}.so", make)


def _is_cudas(name: str) -> bool:
    return name.startswith(("cu", "__cuda"))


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
