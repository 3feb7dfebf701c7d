"""Reads C++ far enough to see its brackets, words and preprocessor lines."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

MAX_NESTING = 256
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_LINE_COMMENT = r"//(?:\\\n|[^\n])*"
# A quote that is never closed ends with its line, so that clang can be the one to complain.
_QUOTED = r""""(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?"""
_TOKEN = re.compile(
    rf"""(?P<space>\s+|\\\n|{_LINE_COMMENT}|/\*.*?\*/)
    | (?P<literal>(?:u8|[uUL])?(?:R"(?P<fence>[^\s()\\]{{0,16}})\(.*?\)(?P=fence)"))
    | (?P<unclosed>/\*|(?:u8|[uUL])?R"[^\s()\\]{{0,16}}\()
    | (?P<directive>\#(?:\\\n|{_LINE_COMMENT}|/\*.*?\*/|{_QUOTED}|(?!/\*)[^\n])*)
    | (?P<quoted>(?:u8|[uUL])?(?:{_QUOTED}))
    | (?P<number>\.?\d(?:[eEpP][-+]|'\w|[\w.])*)
    | (?P<word>[\w$]+)
    | (?P<symbol>::|->|<<=?|&&|\|\||\+\+|--|\.\.\.|[-+*/%^&|<>=!]=|.)""",
    re.VERBOSE | re.DOTALL,
)

TokenKind = Literal["word", "literal", "symbol", "directive", "group"]
_KINDS: dict[str | None, TokenKind] = {"word": "word", "symbol": "symbol", "directive": "directive"}


class Malformed(Exception):
    """The text has a fault that no further lines could mend."""

    def __init__(self, cause: str, offset: int) -> None:
        self.cause, self.offset = cause, offset


class Unfinished(Malformed):
    """The text stops short, and further lines could complete it."""


@dataclass(frozen=True)
class Token:
    """A word, literal, symbol or directive; or a group, which is brackets with all they hold."""

    kind: TokenKind
    text: str
    """The token's text; for a group, its first bracket."""
    start: int
    end: int
    inner: tuple[Token, ...] = ()


def tokenize(text: str) -> Iterator[Token]:
    for found in _TOKEN.finditer(text):
        if found["unclosed"]:
            raise Unfinished(f"this {found[0]} is never closed", found.start())
        if found.lastgroup != "space":
            yield Token(_KINDS.get(found.lastgroup, "literal"), found[0], *found.span())


def outline(text: str) -> list[Token]:
    """Returns the outermost tokens, in which each pair of brackets is one group."""
    levels: list[list[Token]] = [[]]
    for token in tokenize(text):
        if token.text in _CLOSERS:
            if len(levels) > MAX_NESTING:
                raise Malformed(f"brackets nest more than {MAX_NESTING} deep", token.start)
            levels.append([token])
        elif token.text in _CLOSERS.values():
            if len(levels) == 1 or _CLOSERS[levels[-1][0].text] != token.text:
                raise Malformed(f"this {token.text} has nothing to close", token.start)
            opener, *inner = levels.pop()
            levels[-1].append(Token("group", opener.text, opener.start, token.end, tuple(inner)))
        else:
            levels[-1].append(token)
    if len(levels) > 1:
        raise Unfinished(f"this {levels[-1][0].text} is never closed", levels[-1][0].start)
    return levels[0]


def balanced_line_ends(text: str, start: int) -> Iterator[int]:
    """Yields the offsets of the newlines that are outside all brackets and comments."""
    depth = 0
    for found in _TOKEN.finditer(text, start):
        if found["unclosed"]:
            return
        depth = max(depth + (found[0] in _CLOSERS) - (found[0] in _CLOSERS.values()), 0)
        if not depth and found[0].isspace():
            yield from (found.start() + n for n, each in enumerate(found[0]) if each == "\n")


def directive_tokens(directive: Token) -> Iterator[Token]:
    """Yields the tokens after the `#`, at their offsets in the whole text, but no further `#`."""
    with contextlib.suppress(Unfinished):
        for token in tokenize(directive.text.replace("#", " ")):
            start, end = directive.start + token.start, directive.start + token.end
            yield Token(token.kind, directive.text[token.start : token.end], start, end)


def flatten(text: str) -> Iterator[Token]:
    """Yields every token, inside brackets and preprocessor lines too."""
    for token in tokenize(text):
        yield from directive_tokens(token) if token.kind == "directive" else [token]


def replace_spans(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    for start, end, replacement in sorted(set(edits), reverse=True):
        text = text[:start] + replacement + text[end:]
    return text


def blank_spans(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Replaces spans with spaces, so that what remains keeps its line and column."""
    return replace_spans(text, [(a, b, re.sub(".", " ", text[a:b])) for a, b in spans])
