"""Splits input into its outermost pieces: directives, declarations and statements."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from instrument.repl import tokens
from instrument.repl.grammar import Grammar
from instrument.repl.tokens import Malformed, Token, Unfinished

PieceKind = Literal[
    "directive", "opening", "closing", "declaration", "function", "statement", "expression"
]
"""A piece's kind. A namespace or `extern "C"` block is an opening, its pieces, and a closing."""
_NOT_TEXT = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the gap stands for undecoded bytes
_LOOP_PRAGMAS = ("unroll", "nounroll", "omp", "loop")


@dataclass(frozen=True)
class Piece:
    """One outermost directive, declaration or statement, with where it was typed."""

    kind: PieceKind
    text: str
    file: str
    line: int
    indent: int = 0
    scope: tuple[str, ...] = ()
    """The blocks around it."""

    @property
    def is_lasting(self) -> bool:
        """Whether later inputs are compiled after it."""
        return self.kind not in ("statement", "expression")

    @cached_property
    def words(self) -> tuple[str, ...]:
        """The text of each of its tokens."""
        return tuple(token.text for token in tokens.flatten(self.text))

    @cached_property
    def outline(self) -> list[Token]:
        return [] if self.kind in ("opening", "closing") else tokens.outline(self.text)


def normalise(text: str) -> str:
    """Returns text without a byte-order mark, and with the line ends that `split` counts."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def split(text: str, file: str, line: int = 1, earlier: Iterable[Piece] = ()) -> list[Piece]:
    """Splits text, or raises Malformed or Unfinished. `earlier` pieces may define its macros."""
    if text.removesuffix("\n").endswith("\\"):
        raise Unfinished("the last line ends with a backslash", len(text.rstrip()))
    if found := _NOT_TEXT.search(text):
        raise Malformed(f"{found[0]!r} is not a character of text", found.start())
    splitter = _Splitter(text, file, line)
    for piece in earlier:
        splitter.learn(piece)
    pieces = list(splitter.pieces(tokens.outline(text), ()))
    if splitter.open_conditionals:
        raise Unfinished("this #if has no #endif", splitter.open_conditionals[-1])
    return pieces


def is_unfinished(text: str, earlier: Iterable[Piece] = ()) -> bool:
    try:
        split(text, "", 1, earlier)
    except Malformed as error:
        return isinstance(error, Unfinished)
    return False


class _Splitter:
    def __init__(self, text: str, file: str, line: int) -> None:
        self._text, self._file = text, file
        self._offset, self._line = 0, line
        self._macros: dict[str, list[Token]] = {}
        self.open_conditionals: list[int] = []

    def learn(self, piece: Piece) -> None:
        if piece.kind != "directive" or piece.words[:1] not in (("define",), ("undef",)):
            return
        self._macros.pop("".join(piece.words[1:2]), None)
        with contextlib.suppress(Malformed, ValueError):
            _, name, *body = tokens.outline(piece.text.replace("#", " "))
            has_parameters = bool(body) and body[0].text == "(" and body[0].start == name.end
            self._macros[name.text] = body[has_parameters:]

    def pieces(self, outer: Sequence[Token], scope: tuple[str, ...]) -> Iterator[Piece]:
        grammar, start = Grammar(outer), 0
        while start < len(outer):
            first = outer[start]
            if (block := _block_after(grammar, start)) is not None:
                body = outer[block]
                opening = self._piece("opening", first.start, body.start + 1, scope)
                yield opening
                yield from self.pieces(body.inner, (*scope, " ".join(opening.words)))
                yield self._piece("closing", body.end - 1, body.end, scope)
                start = block + 1
                continue
            kind, end = self._classify(grammar, start, bool(scope))
            if end is None:
                kind = self._unterminated(kind, outer[start:], bool(scope))
            last = outer[-1] if end is None else outer[end - 1]
            if first.text != ";":
                suffix = ";" if end is None and kind != "expression" else ""
                piece = self._piece(kind, first.start, last.end, scope, suffix)
                self._follow(piece, first.start)
                yield piece
            start = len(outer) if end is None else end

    def _classify(
        self, grammar: Grammar, start: int, in_block: bool
    ) -> tuple[PieceKind, int | None]:
        first = grammar[start]
        if first.kind == "directive":
            words = [each.text for each in tokens.directive_tokens(first)]
            if words[:1] != ["pragma"] or set(words[1:3]).isdisjoint(_LOOP_PRAGMAS):
                return "directive", start + 1
        body = self._macros.get(first.text, [])
        is_declaring_macro = Grammar(body).starts_declaration(0)
        if is_declaring_macro and (body[-1].text == ";" or Grammar(body).function_end(0)):
            return "declaration", start + 1 + (grammar[start + 1].text == "(")
        if not (in_block or is_declaring_macro or grammar.starts_declaration(start)):
            return "statement", grammar.statement_end(start)
        if end := grammar.function_end(start):
            return "function", end
        return "declaration", grammar.past_semicolon(start)

    def _unterminated(self, kind: PieceKind, rest: Sequence[Token], in_block: bool) -> PieceKind:
        """Returns the kind of a piece with no semicolon, if nothing else could be missing."""
        grammar = Grammar(rest)
        if in_block:
            raise Malformed("this declaration has no semicolon", rest[0].start)
        if kind == "declaration":
            is_whole = any(each.text == "=" for each in rest[grammar.past_template_heads(0) :])
        else:
            is_whole = not grammar.is_statement_keyword(0)
        if not is_whole or rest[0].kind == "directive" or not grammar.ends_like_expression():
            raise Unfinished(f"the input ends within this {kind}", rest[0].start)
        is_statement_macro = Grammar(self._macros.get(rest[0].text, [])).is_statement_keyword(0)
        return kind if kind == "declaration" or is_statement_macro else "expression"

    def _follow(self, piece: Piece, offset: int) -> None:
        self.learn(piece)
        name = "".join(piece.words[:1]) if piece.kind == "directive" else ""
        if name in ("if", "ifdef", "ifndef"):
            self.open_conditionals.append(offset)
        elif name == "endif" and self.open_conditionals:
            self.open_conditionals.pop()

    def _piece(
        self, kind: PieceKind, start: int, end: int, scope: tuple[str, ...], suffix: str = ""
    ) -> Piece:
        self._line += self._text.count("\n", self._offset, start)
        self._offset = start
        indent = start - self._text.rfind("\n", 0, start) - 1
        return Piece(kind, self._text[start:end] + suffix, self._file, self._line, indent, scope)


def _block_after(grammar: Grammar, start: int) -> int | None:
    """Returns the index of the braces of a namespace or of `extern "C"`, if one starts here."""
    index = start + (grammar[start].text == "inline")
    if grammar[index].text == "extern" and grammar[index + 1].kind == "literal":
        index += 2
    elif grammar[index].text == "namespace":
        while grammar[index].kind == "word" or grammar[index].text == "::":
            index += 1
    else:
        return None
    return index if grammar[index].text == "{" else None
