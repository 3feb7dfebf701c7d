"""Parses the commands that DPC++'s driver would run, as `icpx -###` prints them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from instrument.support.errors import InstrumentError

# The driver quotes every word, and puts a backslash before `"`, `\` and `$`.
_WORD = r'"(?:[^"\\]|\\.)*"'
# A command that is not indented is a query, which the driver has already made.
_LINE = re.compile(
    rf"((?: {_WORD})+)(?:\n|\Z)|{_WORD}(?: {_WORD})* ?(?:\n|\Z)|([^\n]+\n?|\n)", re.S
)
_BANNER = re.compile(r"Intel\(R\) oneAPI |(Target|Thread model|InstalledDir|Configuration file): ")
_BUNDLER = "clang-offload-bundler"
_LINKER = re.compile(r"(.*-)?(ld(\.\w+)?|lld|mold)")


@dataclass(frozen=True)
class Subcommand:
    """One command that the driver would run, such as a compile or a link."""

    words: tuple[str, ...]

    @property
    def program(self) -> str:
        return Path(self.words[0]).name

    @property
    def description(self) -> str:
        if self.program == "llvm-foreach" and "--" in self.words[:-1]:
            return Path(self.value("--")).name
        return "link" if self.is_link else self.program

    def value(self, option: str) -> str:
        """Returns the word after the option's last use; empty if there is none."""
        pairs = zip(self.words, self.words[1:], strict=False)
        return "".join([value for name, value in pairs if name == option][-1:])

    def replacing(self, old: str, new: str) -> Subcommand:
        return Subcommand(tuple(new if word == old else word for word in self.words))

    @property
    def output(self) -> str:
        """The program or the object that it makes, if it is a link or bundles both sides."""
        if self.program == _BUNDLER and "-unbundle" not in self.words:
            return next(w for w in self.words if w.startswith("-output=")).partition("=")[2]
        return self.value("-o") if self.is_link else ""

    def writing_to(self, path: Path) -> Subcommand:
        if not self.is_link:
            return self.replacing(f"-output={self.output}", f"-output={path}")
        pairs = zip(("", *self.words), self.words, strict=False)
        return Subcommand(tuple(str(path) if before == "-o" else word for before, word in pairs))

    def adding(self, words: Sequence[str]) -> Subcommand:
        return Subcommand((*self.words, *words))

    @property
    def compiles_device_code(self) -> bool:
        return {"-cc1", "-fsycl-is-device", "-emit-llvm-bc"} <= set(self.words)

    @property
    def takes_linked_device_code(self) -> bool:
        """Whether its last word is one target's device code, for the whole program."""
        return self.program == "sycl-post-link"

    @property
    def is_link(self) -> bool:
        return bool(_LINKER.fullmatch(self.program))


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Subcommand]
    messages: str
    """The driver's own warnings and errors."""


def parse(text: str) -> Plan:
    steps, messages = [], []
    for command, other in _LINE.findall(text):
        if command:
            quoted = re.findall(_WORD, command, re.S)
            steps.append(
                Subcommand(tuple(re.sub(r"\\(.)", r"\1", q[1:-1], flags=re.S) for q in quoted))
            )
        elif other.startswith(' "'):
            raise InstrumentError(
                f"DPC++ printed a step that we cannot read: {other[:200].strip()}"
            )
        elif other and not _BANNER.match(other):
            messages.append(other)
    return Plan(steps, "".join(messages))
