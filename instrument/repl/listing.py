"""Writes pieces out as one source file, and reads clang's diagnostics back in terms of them."""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from instrument.repl.pieces import Piece

DIVIDER = "__instrument_repl_divide"
WRAPPER = "__instrument_repl_statement"
SHOWING_WRAPPER = f"{WRAPPER}_shown"
_PRELUDE = "#include <../repl/prelude.h>\n"
_MAX_INDENT = 200
_DIAGNOSTIC = re.compile(
    r"(?:(.+?):(\d+):(\d+)|clang[-\w]*): (?:fatal )?(error|warning|note): (.*)"
)
_TALLY = re.compile(r"\d+ (warning|error)s? .*generated.*")


@dataclass(frozen=True)
class Place:
    index: int
    """The index of the piece."""
    offset: int
    """The offset within the piece's text; negative in what was written around it."""


@dataclass(frozen=True)
class Remark:
    message: str
    place: Place | None


@dataclass
class Diagnostic:
    """An error or warning, followed by its notes."""

    is_error: bool
    remarks: list[Remark] = field(default_factory=list)
    text: str = ""


class Listing:
    """The source file of a step. Pieces from `first_new` on are the input that is to run.

    A divider's call comes before and after the initialisers of the earlier ones.
    """

    def __init__(self, pieces: Sequence[Piece], first_new: int, precompiles: bool) -> None:
        self.pieces, self.first_new = list(pieces), first_new
        moved = _movable_includes(pieces) if precompiles else []
        self.precompiled_text = "".join(f"{pieces[index].text}\n" for index in moved)
        self._starts: list[int] = []  # the line where each piece's own text starts
        parts, line = [_PRELUDE, f"static int {WRAPPER}_start = {DIVIDER}();\n"], 3
        for index, piece in enumerate(pieces):
            before, after = _surroundings(piece, index)
            if index == first_new:
                before = f"static int {WRAPPER} = {DIVIDER}();\n{before}"
            self._starts.append(line + before.count("\n"))
            text = "" if index in moved else piece.text
            parts.append(f"{before}{' ' * _indent(piece)}{text}{after}\n")
            line += parts[-1].count("\n")
        self.text = "".join(parts)

    def diagnostics(self, output: str, source: Path) -> list[Diagnostic]:
        """Parses clang's output, which names lines of the file `source`, whatever `#line` says."""
        found: list[Diagnostic] = []
        includers = ""
        for line in output.split("\n"):
            said = _DIAGNOSTIC.fullmatch(line) if not line.startswith(" ") else None
            shown = self._with_input_names(line, source) + "\n"
            if line.startswith("In file included from "):
                if line != f"In file included from {source}:1:":  # the prelude
                    includers += shown
            elif said and (found or said[4] != "note"):
                if said[4] != "note":
                    found.append(Diagnostic(said[4] == "error"))
                is_ours = said[1] == str(source)
                place = self._place(int(said[2]), int(said[3])) if is_ours else None
                found[-1].remarks.append(Remark(said[5], place))
                found[-1].text += includers + shown
                includers = ""
            elif found and line and not _TALLY.fullmatch(line):
                found[-1].text += shown
        return found

    def is_news(self, diagnostic: Diagnostic) -> bool:
        """Whether to show it. A warning about an earlier input was shown with that input."""
        places = [remark.place for remark in diagnostic.remarks if remark.place]
        return diagnostic.is_error or any(place.index >= self.first_new for place in places)

    def _index_at(self, line: int) -> int:
        return max(bisect.bisect_right(self._starts, line) - 1, 0)

    def _place(self, line: int, column: int) -> Place:
        index = self._index_at(line)
        piece, row = self.pieces[index], line - self._starts[index]
        rows = piece.text.split("\n")
        column -= 1 + (0 if row else _indent(piece))
        if not 0 <= row < len(rows) or column < 0:
            return Place(index, -1)
        ahead = rows[row].encode(errors="surrogateescape")[:column].decode(errors="surrogateescape")
        return Place(index, sum(len(each) + 1 for each in rows[:row]) + len(ahead))

    def _with_input_names(self, text: str, source: Path) -> str:
        def named(found: re.Match[str]) -> str:
            index = self._index_at(int(found[1]))
            piece, row = self.pieces[index], int(found[1]) - self._starts[index]
            return f"{piece.file}:{piece.line + min(max(row, 0), piece.text.count(chr(10)))}"

        return re.sub(rf"{re.escape(str(source))}:(\d+)", named, text)


def _movable_includes(pieces: Sequence[Piece]) -> list[int]:
    """Returns the system `#include`s before any directive that could change what they mean."""
    found = []
    for index, piece in enumerate(pieces):
        if piece.kind == "directive":
            if piece.scope or piece.words[:2] != ("include", "<"):
                break
            found.append(index)
    return found


def _indent(piece: Piece) -> int:
    return min(piece.indent, _MAX_INDENT)


def _surroundings(piece: Piece, index: int) -> tuple[str, str]:
    """Returns the text around a piece. A statement becomes an initialiser, to run in order."""
    position = f'#line {piece.line} "{piece.file}"\n'
    if piece.is_lasting:
        return position, ""
    last_line = piece.line + piece.text.count("\n")
    is_shown = piece.kind == "expression"
    space = f"{SHOWING_WRAPPER if is_shown else WRAPPER}_{index}"
    opening, closing = ("(", "), __instrument_repl::Show();") if is_shown else ("", "")
    before = f"{position}namespace {space} {{ void top_level() {{ {opening}\n{position}"
    after = f'\n#line {last_line} "{piece.file}"\n{closing}'
    return before, after + "} static int has_run = (top_level(), 0); }"
