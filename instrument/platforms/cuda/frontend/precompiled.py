"""Precompiles CUDA's headers, which take clang many times longer than a small kernel does."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from instrument.support import cache
from instrument.support.files import write_atomically
from instrument.toolchain.commands import TO_OUTPUT, WITH_DEPENDENCIES, Word, produce

_NOT_FOR_HEADERS = ("-I", "-iquote", "-fdebug-compilation-dir=", "-cuid=")


def options_to_use(
    clang: Sequence[str | Path], options: Sequence[str], text: str = ""
) -> list[str]:
    """Returns what to add to a compilation with these options. `text` follows CUDA's headers."""
    shared = (*_for_headers(options), *(options_to_use(clang, options) if text else ()))
    if not (file := _obtain(tuple(clang), shared, text)).exists():  # the cache was emptied
        _obtain.cache_clear()
        file = _obtain(tuple(clang), shared, text)
    return ["-include-pch", str(file)]


def _for_headers(options: Sequence[str]) -> Iterator[str]:
    words = iter(options)
    for word in words:
        if word in ("-I", "-iquote", "-include"):
            word += next(words, "")
        if word.startswith("-include"):
            if word.endswith("/nvcc_dialect.h"):
                yield from ("-include", word.removeprefix("-include"))
        elif not word.startswith(_NOT_FOR_HEADERS):
            yield word


@functools.cache
def _obtain(clang: tuple[str | Path, ...], options: tuple[str, ...], text: str) -> Path:
    """Returns a precompiled header. The headers are checked for changes once in each process."""
    folder = cache.directory("products")
    source = folder / f"{cache.digest(text)}.h" if text else Path("/dev/null")
    if text:  # clang looks for it whenever the result is used
        write_atomically(source, text)

    def make() -> cache.Product:
        command: list[Word] = [*clang, *options, "-S", "-Xclang", "-emit-pch", source, *TO_OUTPUT]
        command += ["-Xclang", "-fno-pch-timestamp", *WITH_DEPENDENCIES]
        made = produce(command, "precompiling CUDA's headers")
        file = folder / f"{cache.digest(made.data)}.pch"
        write_atomically(file, made.data)
        return cache.Product(file.name.encode(), list(filter(Path.is_file, made.dependencies)))

    key = cache.digest("headers", cache.identify_program(Path(clang[0])), clang, options, text)
    file = folder / cache.obtain(key, make).data.decode()
    if not file.exists():
        file = folder / cache.obtain(key, make, fresh=True).data.decode()
    file.touch()
    return file
