"""Runs a program that makes one file, and keeps its inputs and its output in memory."""

from __future__ import annotations

import enum
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from instrument.support import cache, process


class Scratch(enum.Enum):
    """These words of a command stand for the paths of files that it writes."""

    OUTPUT = "out"
    RULE = "rule"


Word = str | Path | bytes | Scratch
"""A word that is given as bytes is a file's content, and becomes that file's path."""
TO_OUTPUT: tuple[Word, ...] = ("-o", Scratch.OUTPUT)
WITH_DEPENDENCIES: tuple[Word, ...] = ("-MD", "-MT", "x", "-MF", Scratch.RULE)


def produce(
    command: Sequence[Word],
    what: str,
    *,
    stdin: bytes = b"",
    files: Mapping[str, bytes] | None = None,
) -> cache.Product:
    """Returns the output with the files that its rule names; or, if it names none, its stdout.

    With `files`, the command runs in a folder that holds them, where its output is called `out`.
    """
    with tempfile.TemporaryDirectory() as name:
        for file, data in (files or {}).items():
            Path(name, file).write_bytes(data)
        words: list[str | Path] = []
        for word in command:
            if isinstance(word, bytes):
                Path(name, f"{len(words)}.o").write_bytes(word)
                word = Path(name, f"{len(words)}.o")
            words.append(Path(name, word.value) if isinstance(word, Scratch) else word)
        said = process.run_tool(words, what, stdin=stdin, cwd=None if files is None else Path(name))
        output, rule = (Path(name, each.value) for each in Scratch)
        has_output = files is not None or Scratch.OUTPUT in command
        data = output.read_bytes() if has_output else said.stdout.encode()
        used = _prerequisites(rule) if Scratch.RULE in command else []
        return cache.Product(data, used, said.stderr)


def _prerequisites(file: Path) -> list[Path]:
    rule = os.fsdecode(file.read_bytes()).partition(":")[2].replace("\\\n", " ")
    words = re.findall(r"(?:\\[ #]|\S)+", rule)
    return [Path(re.sub(r"\\([ #])|\$(\$)", r"\1\2", word)).absolute() for word in words]
