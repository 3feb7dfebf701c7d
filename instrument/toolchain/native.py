"""Native objects: our runtime's C++, and data wrapped for the linker."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from instrument.support import cache, process
from instrument.support.files import write_atomically
from instrument.toolchain import RUNTIME, Toolchain


def read_dependencies(file: Path) -> list[Path]:
    """The prerequisites in a Make rule that a compiler's `-MD -MT x` wrote."""
    rule = os.fsdecode(file.read_bytes()).partition(":")[2].replace("\\\n", " ")
    words = re.findall(r"(?:\\[ #]|\S)+", rule)
    return [Path(re.sub(r"\\([ #])|\$(\$)", r"\1\2", word)).absolute() for word in words]


def runtime_library(toolchain: Toolchain, folder: str, flags: Sequence[str] = ()) -> Path:
    """A static library of the sources in one of the runtime's folders, built once."""
    sources = sorted(path for path in (RUNTIME / folder).iterdir() if path.suffix in (".cpp", ".S"))
    headers = sorted(
        path
        for place in (folder, "include")
        for path in (RUNTIME / place).rglob("*")
        if path.suffix in (".h", ".inc")
    )
    compiler = cache.identify_program(toolchain.host_compiler)
    key = cache.digest(compiler, toolchain.cuda, flags, *map(cache.digest_file, sources + headers))
    library = cache.directory("products") / f"{key}.a"
    with cache.locked(library.with_suffix(".lock")):
        if not library.exists():
            write_atomically(library, _archive(toolchain, sources, flags))
        library.touch()
    return library


def _archive(toolchain: Toolchain, sources: Sequence[Path], flags: Sequence[str]) -> bytes:
    def compile_one(source: Path) -> Path:
        output = scratch / f"{source.name}.o"
        output.write_bytes(compile_host(toolchain, source, flags).data)
        return output

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(os.cpu_count()) as pool:
        scratch = Path(name)
        objects = list(pool.map(compile_one, sources))
        process.run_tool(["ar", "rcsD", scratch / "library.a", *objects], "archiving the runtime")
        return (scratch / "library.a").read_bytes()


def compile_host(
    toolchain: Toolchain, source: Path | str, flags: Sequence[str] = (), what: str = "the runtime"
) -> cache.Product:
    """An object from a C++ file, or from C++ text, by the host compiler; cached."""
    includes = [f"-isystem{folder}" for folder in toolchain.cuda.include_directories]
    command: list[str | Path] = [toolchain.host_compiler, "-std=c++17", "-O2", "-fPIC", "-pthread"]
    command += ["-Wall", "-Wextra", f"-I{RUNTIME / 'include'}", *includes, *flags, "-c"]
    command += [source] if isinstance(source, Path) else ["-xc++", "-"]

    def make() -> cache.Product:
        with tempfile.TemporaryDirectory() as name:
            output, rule = Path(name, "out.o"), Path(name, "out.d")
            finished = process.run_tool(
                [*command, "-o", output, "-MD", "-MT", "x", "-MF", rule],
                f"compiling {what}",
                stdin=b"" if isinstance(source, Path) else os.fsencode(source),
            )
            return cache.Product(output.read_bytes(), read_dependencies(rule), finished.stderr)

    key = cache.digest(cache.identify_program(toolchain.host_compiler), command, source)
    return cache.obtain(key, make)


def assemble(toolchain: Toolchain, assembly: str, files: dict[str, bytes]) -> bytes:
    """An object from assembly that may `.incbin` the named files."""
    with tempfile.TemporaryDirectory() as name:
        for file, data in files.items():
            Path(name, file).write_bytes(data)
        text = assembly + '\n.section .note.GNU-stack,"",@progbits\n'
        command: process.Command = [toolchain.host_compiler, "-c", "-xassembler", "-", "-oout.o"]
        process.run_tool(command, "assembling", stdin=text.encode(), cwd=Path(name))
        return Path(name, "out.o").read_bytes()


def merge(objects: Iterable[bytes], private: Sequence[str] = ()) -> bytes:
    """One object from several. The `private` symbols, which tie them together, become local."""
    with tempfile.TemporaryDirectory() as name:
        inputs = []
        for index, data in enumerate(objects):
            inputs.append(Path(name, f"{index}.o"))
            inputs[-1].write_bytes(data)
        output = Path(name, "merged.o")
        process.run_tool(["ld", "-r", *inputs, "-o", output], "fusing host and device code")
        if private:
            options = [f"--localize-symbol={symbol}" for symbol in private]
            process.run_tool(["objcopy", *options, output], "fusing host and device code")
        return output.read_bytes()
