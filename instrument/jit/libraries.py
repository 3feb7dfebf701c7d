"""Links shared libraries for this process: a device's runtime, and code that calls it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from instrument.platforms import host_runtime
from instrument.platforms.cuda import components
from instrument.platforms.cuda.platform import CudaPlatform
from instrument.support import cache
from instrument.toolchain import RUNTIME, native
from instrument.toolchain.commands import Word


@dataclass(frozen=True)
class Runtime:
    """This is one device's runtime, as a shared library.

    Its functions have names of their own, or callers would get PyTorch's CUDA runtime.
    """

    file: Path
    suffix: str
    functions: Sequence[str]

    def link(self, objects: Sequence[bytes], exports: Sequence[str] = ()) -> bytes:
        names = {each: each + self.suffix for each in self.functions}
        renamed = [native.rename_symbols(data, names) for data in objects]
        return _link([*renamed, self.file], exports)


def runtime(platform: CudaPlatform) -> Runtime:
    header = cache.digest(*map(cache.digest_file, sorted((RUNTIME / "host").glob("*.h"))))
    archives = [
        host_runtime.library("jit", [f"-DINSTRUMENT_RUNTIME_H={header}"]),
        host_runtime.library("host"),
        platform.cuda_runtime(),
    ]
    key = cache.digest("jit", cache.own_digest(), *map(cache.digest_file, archives))
    suffix = f"_for_{platform.name}"

    def list_functions() -> cache.Product:
        return cache.Product(" ".join(components.runtime_functions(*archives)).encode())

    functions = cache.obtain(key, list_functions).data.decode().split()

    def make() -> bytes:
        lines = [components.note(0), ".text"]  # the interposer leaves its calls alone
        for each in functions:
            lines += [f".globl {each}{suffix}", f".type {each}{suffix}, @function"]
            lines += [f"{each}{suffix}: jmp {each}@PLT"]
        inputs: list[Word] = [native.assemble("\n".join(lines)), f"-Wl,-soname,{key}.so"]
        inputs += ["-Wl,--whole-archive", *archives, "-Wl,--no-whole-archive"]
        return _link(inputs, [f"*{suffix}"])

    return Runtime(cache.obtain_file(f"{key}.so", make), suffix, functions)


def _link(inputs: Sequence[Word], exports: Sequence[str]) -> bytes:
    words = ["-shared", "-Wl,--as-needed", *inputs]
    return native.link(words, exports=exports, what="linking code for this process").data
