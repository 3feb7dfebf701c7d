"""Defines a command line's macros after the implicit headers.

clang includes more of them than nvcc does, and `-DN=1024` would break cuda.h.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from instrument.support import cache
from instrument.support.files import write_atomically

_FOR_THE_HEADERS = ("_", "CUDA", "cuda", "CCCL", "LIBCUDACXX", "NDEBUG")
_SUFFIX = ".macros.h"


def defer(flags: Sequence[str]) -> list[str]:
    kept, lines, words = [], [], iter(flags)
    for word in words:
        if word.startswith("-X"):  # the next word is another program's
            kept += [word] if "=" in word else [word, next(words, "")]
            continue
        if word in ("-D", "-U"):
            word += next(words, "")
        name, equals, value = word[2:].partition("=")
        is_late = word[:2] in ("-D", "-U") and not name.startswith(_FOR_THE_HEADERS)
        if not is_late or not name.partition("(")[0].isidentifier() or not word.isprintable():
            kept.append(word)
            continue
        lines.append(f"#undef {name.partition('(')[0]}")
        if word.startswith("-D"):  # the blank line is for a value that ends in a backslash
            lines += [f"#define {name} {value if equals else 1}", ""]
    if not lines:
        return kept
    text = "\n".join(lines) + "\n"
    header = cache.directory("products") / f"{cache.digest(text)}{_SUFFIX}"
    if not header.exists():
        write_atomically(header, text)
    return ["-include", str(header), *kept]


def without_header(dependencies: Iterable[Path]) -> list[Path]:
    """Leaves our header of macros out of a list of dependencies.

    Its name follows from its content, and Make must not miss it when the cache is emptied.
    """
    return [each for each in dependencies if not each.name.endswith(_SUFFIX)]
