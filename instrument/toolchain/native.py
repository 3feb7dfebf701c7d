"""Assembles, edits and links native objects, which are held as bytes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from instrument.support import cache
from instrument.toolchain import find_host_compiler
from instrument.toolchain.commands import TO_OUTPUT, Scratch, Word, produce


def assemble(assembly: str, files: Mapping[str, bytes] | None = None) -> bytes:
    """Makes an object from assembly, which may `.incbin` the named files."""
    text = assembly + '\n.section .note.GNU-stack,"",@progbits\n'
    command: list[Word] = [find_host_compiler(), "-c", "-xassembler", "-", *TO_OUTPUT]
    return produce(command, "assembling", stdin=text.encode(), files=files).data


def embed(symbol: str, data: bytes, section: str = ".rodata", alignment: int = 1) -> bytes:
    """Makes an object that defines the hidden `symbol` as these bytes."""
    lines = [f'.section {section},"a",@progbits', f".balign {alignment}"]
    lines += [f".globl {symbol}", f".hidden {symbol}", f'{symbol}: .incbin "data"']
    return assemble("\n".join(lines), {"data": data})


def link(
    inputs: Iterable[Word], *, exports: Sequence[str] | None = None, what: str = "linking"
) -> cache.Product:
    """Links a program, or with `-shared` a library. `exports` are the only names that it shows."""
    command: list[Word] = [find_host_compiler(), *inputs, "-pthread", "-ldl", "-lrt"]
    if exports is not None:
        shown = f"global: {'; '.join(exports)};" if exports else ""
        command += [
            "-Xlinker",
            "--version-script",
            "-Xlinker",
            f"{{ {shown} local: *; }};".encode(),
        ]
    return produce([*command, *TO_OUTPUT], what)


def merge(inputs: Iterable[Word]) -> bytes:
    """Makes one object of several, by a partial link."""
    return produce(["ld", "-r", *inputs, *TO_OUTPUT], "merging objects").data


def objcopy(data: bytes, options: Iterable[str]) -> bytes:
    return produce(["objcopy", *options, data, Scratch.OUTPUT], "editing an object").data


def rename_symbols(data: bytes, names: Mapping[str, str]) -> bytes:
    return objcopy(data, (f"--redefine-sym={old}={new}" for old, new in names.items()))


def keep_global(data: bytes, kept: Iterable[str]) -> bytes:
    """Makes every other symbol local."""
    # objcopy cannot make a unique symbol local, unless it is weak first.
    unique = [f"-W{symbol}" for symbol, kind in global_symbols(data) if kind == "u"]
    return objcopy(objcopy(data, unique), (f"--keep-global-symbol={symbol}" for symbol in kept))


def global_symbols(*files: Path | bytes) -> list[tuple[str, str]]:
    """Lists them, each with nm's letter for its kind."""
    listing = produce(["nm", "-g", "-P", *files], "nm").data.decode()
    return [(row[0], row[1]) for row in map(str.split, listing.splitlines()) if len(row) > 1]


def archive(objects: Iterable[bytes]) -> bytes:
    return produce(["ar", "rcsD", Scratch.OUTPUT, *objects], "archiving").data
