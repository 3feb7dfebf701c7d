"""Assembles, edits and links native objects, which are held as bytes."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from instrument.support import cache, process
from instrument.toolchain import find_host_compiler

Input = str | Path | bytes
"""A word of a command that is given as bytes is a file's content, and becomes that file's path."""


def read_dependencies(file: Path) -> list[Path]:
    """Returns the prerequisites in a Make rule that a compiler's `-MD -MT x` wrote."""
    rule = os.fsdecode(file.read_bytes()).partition(":")[2].replace("\\\n", " ")
    words = re.findall(r"(?:\\[ #]|\S)+", rule)
    return [Path(re.sub(r"\\([ #])|\$(\$)", r"\1\2", word)).absolute() for word in words]


def assemble(assembly: str, files: Mapping[str, bytes] | None = None) -> bytes:
    """Makes an object from assembly, which may `.incbin` the named files."""
    with tempfile.TemporaryDirectory() as name:
        for file, data in (files or {}).items():
            Path(name, file).write_bytes(data)
        text = assembly + '\n.section .note.GNU-stack,"",@progbits\n'
        command: process.Command = [find_host_compiler(), "-c", "-xassembler", "-", "-oout.o"]
        process.run_tool(command, "assembling", stdin=text.encode(), cwd=Path(name))
        return Path(name, "out.o").read_bytes()


def embed(symbol: str, data: bytes, section: str = ".rodata", alignment: int = 1) -> bytes:
    """Makes an object that defines the hidden `symbol` as these bytes."""
    lines = [f'.section {section},"a",@progbits', f".balign {alignment}"]
    lines += [f".globl {symbol}", f".hidden {symbol}", f'{symbol}: .incbin "data"']
    return assemble("\n".join(lines), {"data": data})


def link(
    inputs: Iterable[Input], *, exports: Sequence[str] | None = None, what: str = "linking"
) -> cache.Product:
    """Links a program, or with `-shared` a library. `exports` are the only names that it shows."""
    command: list[Input] = [find_host_compiler(), *inputs, "-pthread", "-ldl", "-lrt"]
    if exports is not None:
        shown = f"global: {'; '.join(exports)};" if exports else ""
        command += [
            "-Xlinker",
            "--version-script",
            "-Xlinker",
            f"{{ {shown} local: *; }};".encode(),
        ]
    return _make([*command, "-o"], what)


def merge(inputs: Iterable[Input]) -> bytes:
    """Makes one object of several, by a partial link."""
    return _make(["ld", "-r", *inputs, "-o"], "merging objects").data


def objcopy(data: bytes, options: Iterable[str]) -> bytes:
    return _make(["objcopy", *options, data], "editing an object").data


def rename_symbols(data: bytes, names: Mapping[str, str]) -> bytes:
    return objcopy(data, (f"--redefine-sym={old}={new}" for old, new in names.items()))


def keep_global(data: bytes, kept: Iterable[str]) -> bytes:
    """Makes every other symbol local."""
    # objcopy cannot make a unique symbol local, unless it is weak first.
    unique = [f"-W{symbol}" for symbol, kind in global_symbols(data) if kind == "u"]
    return objcopy(objcopy(data, unique), (f"--keep-global-symbol={symbol}" for symbol in kept))


def global_symbols(*files: Path | bytes) -> list[tuple[str, str]]:
    """Lists them, each with nm's letter for its kind."""
    with tempfile.TemporaryDirectory() as name:
        listing = process.run_tool(_written(["nm", "-g", "-P", *files], name), "nm").stdout
    return [(row[0], row[1]) for row in map(str.split, listing.splitlines()) if len(row) > 1]


def archive(objects: Iterable[bytes]) -> bytes:
    with tempfile.TemporaryDirectory() as name:
        output = Path(name, "out.a")
        process.run_tool(_written(["ar", "rcsD", output, *objects], name), "archiving")
        return output.read_bytes()


def _make(command: Sequence[Input], what: str) -> cache.Product:
    """Runs a command whose last word is to be the path of its output."""
    with tempfile.TemporaryDirectory() as name:
        output = Path(name, "out")
        finished = process.run_tool([*_written(command, name), output], what)
        return cache.Product(output.read_bytes(), messages=finished.stderr)


def _written(command: Sequence[Input], folder: str) -> list[str | Path]:
    words: list[str | Path] = []
    for word in command:
        if isinstance(word, bytes):
            (file := Path(folder, f"{len(words)}.o")).write_bytes(word)
            word = file
        words.append(word)
    return words
