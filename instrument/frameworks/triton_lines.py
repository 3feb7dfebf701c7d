"""Rewrites the lines in Triton's PTX, so that they are the user's own.

Triton's cache gives a copy of a file the paths of the first. `torch.compile` compiles copies of
the user's kernels. And Triton 3.6 has its inlined calls only in comments.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import os
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from . import bridge
from .for_inductor import Place

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*)".*$', re.MULTILINE)
_LOC = re.compile(
    r"^\s*\.loc\s+(\d+\s+\d+\s+\d+)(?:,[^/\n]*inlined_at\s+(\d+\s+\d+\s+\d+))?(.*)$", re.MULTILINE
)
_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_COMMENTED_CALLER = re.compile(r"@\[ (.+?):(\d+)")
_ESCAPE = re.compile(rb"\\([0-7]{3}|.)")
_QUOTABLE = str.maketrans({'"': r"\"", "\\": r"\\", "\n": r"\012", "\r": r"\015"})
_functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_functions(jit_function: Any) -> None:
    """Keeps track of the program's `@triton.jit` functions."""
    own = jit_function.__init__

    @functools.wraps(own)
    def make(self: Any, *values: Any, **named: Any) -> None:
        own(self, *values, **named)
        _functions[id(self)] = self

    jit_function.__init__ = make


def paths_in(ptx: str) -> dict[str, str]:
    return {number: _unescaped(path) for number, path in _FILE.findall(ptx)}


def with_users_lines(ptx: str, source: str | None, callers: Sequence[Place]) -> tuple[str, bool]:
    """Returns a kernel's PTX, and whether the user wrote any of it.

    `source` is the kernel's file, if known. `callers` become the outermost frames of every line.
    """
    # Triton 3.9 counts the lines of an asm statement as further lines of the source.
    ptx = _ASSEMBLY.sub(lambda found: _LOC.sub("", found[0]), ptx)
    paths = _current_paths(source, paths_in(ptx))
    by_name = {os.path.basename(old): new for old, new in paths.values()}
    files: dict[str, int] = {}
    names: dict[str, int] = {}
    latest: dict[tuple[str, ...], list[Place]] = {}
    place = functools.cache(_original)

    def rewrite(found: re.Match[str]) -> str:
        file, line, _ = key = tuple(found[1].split())
        if not int(line) or file not in paths:
            return ""
        if found[2]:
            outer = latest.get(tuple(found[2].split()), [])
        else:
            commented = _COMMENTED_CALLER.findall(found[3])
            outer = [place(by_name.get(name, name), int(n)) for name, n in commented]
        latest[key] = [place(paths[file][1], int(line)), *outer]
        return "\n".join(_locs([*latest[key], *callers], files, names))

    lines = [_LOC.sub(rewrite, _FILE.sub("", ptx))]
    lines += [f'.file {n} "{path.translate(_QUOTABLE)}"' for path, n in files.items()]
    lines += [".section .debug_str", "{"]
    for name, number in names.items():
        lines += f"$L__function{number}:", f".b8 {','.join(map(str, [*name.encode(), 0]))}"
    is_users = not latest or not all(bridge.is_hidden(each[-1][0]) for each in latest.values())
    return "\n".join([*lines, "}", ""]), is_users


def _locs(stack: Sequence[Place], files: dict[str, int], names: dict[str, int]) -> Iterator[str]:
    caller = ""
    for file, line, name in reversed(stack):
        own = f"{files.setdefault(file, len(files) + 1)} {line} 0"
        label = f"$L__function{names.setdefault(name, len(names))}"
        yield f".loc {own}, function_name {label}, inlined_at {caller}" if caller else f".loc {own}"
        caller = own


def _unescaped(path: str) -> str:
    def byte(found: re.Match[bytes]) -> bytes:
        return bytes([int(found[1], 8)]) if len(found[1]) == 3 else found[1]

    return os.fsdecode(_ESCAPE.sub(byte, os.fsencode(path)))


def _current_paths(file: str | None, paths: dict[str, str]) -> dict[str, tuple[str, str]]:
    """Pairs each path with that of the file which this program has in its place."""
    import triton

    first = paths.get("1", "")
    source = file or first

    def current(old: str) -> str:
        _, is_tritons, within = old.rpartition("/triton/language/")
        if is_tritons:
            return os.path.join(triton.__path__[0], "language", within)
        if old == first:
            return source
        beside = os.path.relpath(old, os.path.dirname(first) or ".")
        new = os.path.normpath(os.path.join(os.path.dirname(source), beside))
        return new if os.path.isfile(new) else old

    return {number: (old, current(old)) for number, old in paths.items()}


@functools.lru_cache(64)
def _definitions(file: str) -> list[tuple[int, int, str, str]]:
    """Returns the first and last line, the name and the code of each function in a file."""
    with contextlib.suppress(OSError, SyntaxError, ValueError), open(file, "rb") as source:
        nodes = [n for n in ast.walk(ast.parse(source.read())) if isinstance(n, ast.FunctionDef)]
        return [(n.lineno, n.end_lineno or 0, n.name, _code(n)) for n in nodes]
    return []


def _code(function: Any) -> str:
    """Inductor renames a kernel, and may indent its docstring anew."""
    body = function.body[ast.get_docstring(function) is not None :]
    return repr([(each.lineno - function.lineno, ast.dump(each)) for each in body])


def _original(file: str, line: int) -> Place:
    """Returns the user's own line, for one in a copy that Inductor has made."""
    around = [each for each in _definitions(file) if each[0] <= line <= each[1]]
    if not around:
        return file, line, ""
    first, _, name, code = max(around)
    for function in list(_functions.values()) if bridge.is_hidden(file) else ():
        own = inspect.unwrap(function.fn).__code__ if function.fn else None
        if not own or not name.startswith(own.co_name) or bridge.is_hidden(own.co_filename):
            continue
        for start, _, its_name, its_code in _definitions(own.co_filename):
            if (its_name, its_code) == (own.co_name, code) and start >= own.co_firstlineno:
                return os.path.abspath(own.co_filename), start + line - first, its_name
    return file, line, name
