"""Follows CuPy's pool, and has its kernels compiled with their PTX and their Python lines."""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import os
import sys
import threading
import traceback
from typing import Any

from . import bridge
from .arrays import Given, numbered

NAME, VERSIONS = "CuPy", ("14.0", "14.2")
_SHORTEST_CODE = 6
_UNKNOWN = "<kernel source>"


def version(cupy: Any) -> str:
    return str(cupy.__version__)


def adapt(cupy: Any) -> None:
    folder = cupy.__path__[0]
    bridge.hide("libraries", folder, f"{folder}x", f"{folder}_backends")
    _follow_pool(cupy.cuda)
    _compile_with_lines(cupy.cuda.compiler)
    _announce_raw_kernels(cupy)


def _follow_pool(cuda: Any) -> None:
    class Hook(cuda.MemoryHook):  # type: ignore[misc]
        name = "gpu-instrument"

        def malloc_postprocess(self, *, size: int, mem_ptr: int, **_: Any) -> None:
            if mem_ptr:
                bridge.change(bridge.Change.ALLOCATE, mem_ptr, size, cuda.get_current_stream().ptr)

        def free_preprocess(self, *, mem_size: int, mem_ptr: int, **_: Any) -> None:
            bridge.change(bridge.Change.FREE, mem_ptr, mem_size, None)

    # Each thread has hooks of its own, and only a profiler gets to run in them all.
    others = getattr(threading, "_profile_hook", None)

    def enter(*_: Any) -> None:
        sys.setprofile(others)
        with contextlib.suppress(KeyError):  # it has the hook already
            Hook().__enter__()

    own = sys.getprofile()
    getattr(threading, "setprofile_all_threads", threading.setprofile)(enter)
    enter()
    sys.setprofile(own)


def _compile_with_lines(compiler: Any) -> None:
    """The option is part of the key, so what a plain run has cached without PTX is passed over."""
    own = compiler._compile_with_cache_cuda

    @functools.wraps(own)
    def compile(source: str, options: Any, *rest: Any, **named: Any) -> Any:
        has_lines = {"-lineinfo", "--generate-line-info", "-G", "--device-debug"} & {*options}
        options = options if has_lines else (*options, "-lineinfo")
        return own(with_python_lines(source), options, *rest, **named)

    compiler._compile_with_cache_cuda = compile


def with_python_lines(source: str) -> str:
    """Marks the parts of a kernel's source that are string literals in the user's calling files."""
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(sys._getframe()))
    literals = [
        (text, file, line)
        for file in dict.fromkeys(files)
        if not bridge.is_hidden(file)
        for text, line in _literals(file)
    ]
    lines, marks = source.split("\n"), {0: (_UNKNOWN, 1)}
    for text, file, line in sorted(literals, key=lambda each: len(each[0])):
        if (at := source.find(text)) < 0 or source[source.rfind("\n", 0, at) + 1 : at].strip():
            continue
        first = source.count("\n", 0, at)
        after = first + text.count("\n") + 1
        marks = {each: mark for each, mark in marks.items() if not first < each < after}
        marks[first] = os.path.abspath(file), line
        marks.setdefault(after, (_UNKNOWN, after + 1))
    for at, (file, line) in marks.items():
        if at < len(lines) and not (at and lines[at - 1].rstrip().endswith("\\")):
            lines[at] = f"#line {line} {json.dumps(file, ensure_ascii=False)}\n{lines[at]}"
    return "\n".join(lines)


@functools.lru_cache(64)
def _literals(file: str) -> list[tuple[str, int]]:
    """Returns the strings of a file that may be code, each with the line that it starts on."""
    with contextlib.suppress(OSError, SyntaxError, ValueError), open(file, "rb") as source:
        nodes = (
            each for each in ast.walk(ast.parse(source.read())) if isinstance(each, ast.Constant)
        )
        return [
            (text, first)  # counted from its end, since its first newline may be escaped
            for node in nodes
            if isinstance(text := node.value, str) and len(text) >= _SHORTEST_CODE
            if {*"=;"} & {*text}
            and (first := (node.end_lineno or 0) - text.count("\n")) >= node.lineno
        ]
    return []


def _announce_raw_kernels(cupy: Any) -> None:
    """CuPy's classes cannot be changed, so the program gets others."""
    raw_kernel, raw_module = cupy.RawKernel, cupy.RawModule

    def launch(own: Any, grid: Any, block: Any, args: Any, **named: Any) -> None:
        with Given(numbered(args), grid):
            own(grid, block, args, **named)

    class RawKernel(raw_kernel):  # type: ignore[misc, valid-type]
        def __call__(self, *values: Any, **named: Any) -> None:
            launch(super().__call__, *values, **named)

    class Function:
        __class__ = RawKernel

        def __init__(self, kernel: Any) -> None:
            vars(self)["_kernel"] = kernel

        def __call__(self, *values: Any, **named: Any) -> None:
            launch(self._kernel, *values, **named)

        def __getattr__(self, name: str) -> Any:
            return getattr(vars(self)["_kernel"], name)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(self._kernel, name, value)

    class RawModule(raw_module):  # type: ignore[misc, valid-type]
        def get_function(self, name: str) -> Any:
            return Function(super().get_function(name))

    for made in (RawKernel, RawModule):
        made.__module__, made.__qualname__ = "cupy", made.__name__  # so that pickle finds it
        setattr(cupy, made.__name__, made)
