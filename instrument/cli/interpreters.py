"""Chooses the Python that runs a script: our own, unless it lacks what the script imports."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from instrument.analysis import closure
from instrument.support import console


def python_for(script: Path) -> Path:
    def beside(name: str) -> list[Path]:
        return [*script.parent.glob(f"{name}.py"), *script.parent.glob(f"{name}/__init__.py")]

    files = closure([script], lambda file: (f for name in _imports(file) for f in beside(name)))
    names = {name for file in files for name in _imports(file)}
    is_lacking = any(
        not importlib.util.find_spec(name) and not beside(name) for name in names - {"__main__"}
    )
    other = shutil.which("python") or shutil.which("python3")
    if not is_lacking or not other or Path(other).parent == Path(sys.executable).parent:
        return Path(sys.executable)
    console.say(f"running {script} with {other}")
    return Path(other)


def _imports(file: Path) -> Iterator[str]:
    """Yields the packages that a file imports, other than in a `try`."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        nodes: list[ast.AST] = [ast.parse(file.read_bytes())]
        for node in nodes:
            if isinstance(node, ast.Import):
                yield from (each.name.partition(".")[0] for each in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
            elif not isinstance(node, ast.Try):
                nodes += ast.iter_child_nodes(node)
