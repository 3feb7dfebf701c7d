"""Drops a header, macro, type or constant that is given again unchanged, so it stays the same."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from instrument.repl import tokens
from instrument.repl.grammar import CLASS_KEYS, TYPES, Grammar
from instrument.repl.pieces import Piece


def without_repeats(earlier: Sequence[Piece], new: Sequence[Piece]) -> Iterator[Piece]:
    standing = _Standing()
    for piece in earlier:
        standing.add(piece)
    for piece in new:
        if not standing.has(piece):
            standing.add(piece)
            yield piece


class _Standing:
    """The pieces that would mean just the same if they were given now."""

    def __init__(self) -> None:
        self._pieces: dict[object, Piece] = {}
        self._mentions: dict[str, list[object]] = {}
        self._constants = {"sizeof", "size_t", *TYPES}
        self._declared: set[str] = set()
        self._conditionals = 0

    def has(self, piece: Piece) -> bool:
        return not self._conditionals and _key(piece) in self._pieces

    def add(self, piece: Piece) -> None:
        directive = "".join(piece.words[:1]) if piece.kind == "directive" else ""
        self._conditionals += directive.startswith("if") - (directive == "endif")
        is_macro = directive in ("define", "undef")
        names = set(piece.words[1:2]) if is_macro else _declared_names(piece)
        self._withdraw(names if is_macro else names & self._declared)
        self._declared |= names
        is_fixed = directive in ("include", "define") or _is_fixed(piece, self._constants)
        if is_fixed and not self._conditionals:
            self._pieces[_key(piece)] = piece
            self._constants |= set() if is_macro and _has_words(piece) else names
            for word in () if directive == "include" else set(piece.words):
                self._mentions.setdefault(word, []).append(_key(piece))

    def _withdraw(self, names: set[str]) -> None:
        """Forgets the pieces that use these redefined names, or a macro that uses them."""
        self._constants -= names
        pending = list(names)
        while pending:
            for key in self._mentions.pop(pending.pop(), ()):
                if (piece := self._pieces.pop(key, None)) and piece.kind == "directive":
                    pending += piece.words[1:2]


def _key(piece: Piece) -> object:
    return piece.scope, piece.text if piece.kind == "directive" else piece.words


def _has_words(macro: Piece) -> bool:
    return any(word.isidentifier() for word in macro.words[2:])


def _declared_names(piece: Piece) -> set[str]:
    """Returns the names that a piece declares, and perhaps a few more."""
    is_promise = len(piece.words) == 3 and piece.words[0] in CLASS_KEYS
    if is_promise or (piece.kind != "declaration" and "constexpr" not in piece.words):
        return set()
    outline = piece.outline[Grammar(piece.outline).past_template_heads(0) :]
    ends = ("=", "{", ":", ";", ",", "[", "(")
    return {a.text for a, b in pairwise(outline) if a.kind == "word" and b.text in ends} - TYPES


def _is_fixed(piece: Piece, constants: set[str]) -> bool:
    """Whether running it again could make no difference."""
    outer = [each.text for each in piece.outline]
    outer = outer[Grammar(piece.outline).past_template_heads(0) :]
    if not outer or piece.kind not in ("declaration", "function"):
        return False
    if "constexpr" in outer or outer[0] in ("typedef", "using"):
        return True
    if outer[0] in CLASS_KEYS:
        return outer[-2:] == ["{", ";"] and "=" not in outer
    if "const" not in outer or "=" not in outer or "*" in outer[: outer.index("=")]:
        return False
    value = tokens.flatten(piece.text[piece.outline[-len(outer) + outer.index("=")].end :])
    return all(each.kind != "word" or each.text in constants for each in value)
