"""Writes the Make rules that name the headers of a source."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from instrument.cc.arguments import Command
from instrument.pipeline.job import Job


def make_rule(command: Command, job: Job, files: Iterable[Path], target: Path) -> str:
    """Returns the rule for `target`. `files` may also hold those whose absence it rests on."""
    source = os.path.realpath(job.source)
    headers = [os.path.realpath(file) if ".." in file.parts else str(file) for file in files]
    headers = [each for each in dict.fromkeys(headers) if each != source and os.path.isfile(each)]
    if command.has("-MM", "-MMD"):
        headers = list(filter(job.is_users, headers))
    targets = [*command.values("-MT"), *map(_escape, command.values("-MQ"))]
    if len(targets) == 1 and not command.has("-MQ") and targets[0] == str(target):
        targets = []  # CMake leaves it to nvcc to escape this name
    names = [_escape(str(job.source)), *map(_escape, headers)]
    rule = f"{' '.join(targets) or _escape(str(target))}: " + " \\\n  ".join(names) + "\n"
    return rule + "".join(f"\n{name}:\n" for name in names[1:] if command.has("-MP"))


def _escape(name: str) -> str:
    return re.sub(r"([ #])", r"\\\1", name).replace("$", "$$")
