"""Shared libraries for this process: a device's runtime, and code that calls it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from instrument.platforms import target_for
from instrument.platforms.cuda import components
from instrument.support import cache, process
from instrument.support.files import write_atomically
from instrument.toolchain import RUNTIME, Toolchain, native


@dataclass(frozen=True)
class Runtime:
    """Its functions have names of their own, or callers would get PyTorch's CUDA runtime."""

    toolchain: Toolchain
    file: Path
    suffix: str
    functions: Sequence[str]

    def link(self, objects: Sequence[bytes], exported: str = "") -> bytes:
        with tempfile.TemporaryDirectory() as name:
            renames = Path(name, "renames")
            renames.write_text("".join(f"{each} {each}{self.suffix}\n" for each in self.functions))
            files = [Path(name, f"{index}.o") for index in range(len(objects))]
            for file, data in zip(files, objects, strict=True):
                file.write_bytes(data)
                _run("objcopy", f"--redefine-syms={renames}", file)
            return _link(self.toolchain, [*files, self.file], exported, Path(name))


def runtime(toolchain: Toolchain, device: str) -> Runtime:
    header = cache.digest_file(RUNTIME / "host" / "runtime.h")
    archives = [
        native.runtime_library(toolchain, "jit", [f"-DINSTRUMENT_RUNTIME_H={header}"]),
        native.runtime_library(toolchain, "host"),
        target_for(device).cuda_runtime(toolchain),
    ]
    key = cache.digest("jit", cache.own_digest(), *map(cache.digest_file, archives))
    suffix = f"_for_{device}"

    def list_functions() -> cache.Product:
        return cache.Product(" ".join(components.runtime_functions(*archives)).encode())

    functions = cache.obtain(key, list_functions).data.decode().split()

    def make() -> bytes:
        lines = [".text"]
        for each in functions:
            lines += [f".globl {each}{suffix}", f".type {each}{suffix}, @function"]
            lines += [f"{each}{suffix}: jmp {each}@PLT"]
        with tempfile.TemporaryDirectory() as name:
            (entries := Path(name, "entries.o")).write_bytes(
                native.assemble(toolchain, "\n".join(lines), {})
            )
            inputs: list[str | Path] = [entries, "-Wl,--whole-archive", *archives]
            inputs += [
                "-Wl,--no-whole-archive",
                "-pthread",
                "-ldl",
                "-lrt",
                f"-Wl,-soname,{key}.so",
            ]
            return _link(toolchain, inputs, f"*{suffix}", Path(name))

    return Runtime(toolchain, stored(key, make), suffix, functions)


def stored(key: str, make: Callable[[], bytes]) -> Path:
    file = cache.directory("products") / f"{key}.so"
    with cache.locked(file.with_suffix(".lock")):
        if not file.exists():
            write_atomically(file, make())
        file.touch()
    return file


def _link(
    toolchain: Toolchain, inputs: Sequence[str | Path], exported: str, scratch: Path
) -> bytes:
    script, output = scratch / "exports", scratch / "library.so"
    script.write_text(f"{{ {exported and f'global: {exported};'} local: *; }};")
    options = ["-shared", "-Wl,--as-needed", "-Xlinker", f"--version-script={script}"]
    _run(toolchain.host_compiler, *options, *inputs, "-o", output)
    return output.read_bytes()


def _run(*command: str | Path) -> None:
    process.run_tool(command, "linking code for this process")
