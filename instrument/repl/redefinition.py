"""Makes room for an input that defines a name again, where clang says that it collides."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from instrument.repl import tokens
from instrument.repl.grammar import CLASS_KEYS, SPACES, Grammar
from instrument.repl.listing import Diagnostic, Listing, Place
from instrument.repl.pieces import Piece, PieceKind
from instrument.repl.repeats import without_repeats
from instrument.repl.tokens import Token
from instrument.support.names import plain_name

SHADOW_MARK = "__before"
"""The suffix of a shadowed name, before the number of the input that took the name."""


class Draft:
    """The earlier pieces and those of a new input, which are edited until they compile together."""

    def __init__(self, earlier: Sequence[Piece], new: Sequence[Piece], number: int) -> None:
        self.suffix = f"{SHADOW_MARK}{number}"
        self._pieces = [*earlier, *without_repeats(earlier, [*map(_shareable, new)])]
        self._first_new = len(earlier)
        self._additions: dict[int, list[Piece]] = {}  # by the piece that they are to follow
        self._successors: dict[str, int] = {}  # the new piece that takes each shadowed name
        self.replaced_members: set[str] = set()

    @property
    def new(self) -> list[Piece]:
        return self._pieces[self._first_new :]

    @property
    def lasting(self) -> list[Piece]:
        return [piece for piece in self._pieces if piece.is_lasting]

    @property
    def shadowed(self) -> set[str]:
        return set(self._successors)

    def listing(self, precompiles: bool) -> Listing:
        return Listing(self._pieces, self._first_new, precompiles)

    def notes(self) -> Iterator[str]:
        """Says which functions go on using a definition that has been shadowed."""
        again = {_function_name(piece) for piece in self.new}
        for name in self._successors:
            marks, users = {name + self.suffix}, []
            for piece in self._pieces[: self._first_new]:
                if not marks.isdisjoint(piece.words):
                    users.append(piece)
                    marks.update(piece.words[1:2] if piece.kind == "directive" else ())
            names = {*map(_function_name, users)} - again - {""}
            if listed := sorted(each for each in names if SHADOW_MARK not in each):
                yield f"until it is defined again, the earlier {name} stays in {', '.join(listed)}"

    def mend(self, errors: Sequence[Diagnostic]) -> bool:
        """Edits what the errors of its latest listing point at. Returns whether it did."""
        before = list(self._pieces)
        collisions = [each for error in errors for each in self._collisions(error)]
        renamed = {place for error in errors for place in self._lost_uses(error)}
        types = [
            each for each in collisions if _defines_type(before[each[1].index], each[1].offset)
        ]
        # A function that takes a new type collides with nothing, once the old type has given way.
        for new, old, message in types or collisions:
            renamed.update(self._give_way(before, new, old, message))
        self._rename(renamed, before)
        has_changed = self._pieces != before or bool(self._additions)
        self._insert_additions()
        return has_changed

    def reconsider(self, errors: Sequence[Diagnostic]) -> bool:
        """Tries a header's macro, which only clang knows, as the next kind. True if it did."""
        before = list(self._pieces)
        for first, *notes in (error.remarks for error in errors):
            piece = before[first.place.index] if first.place else None
            if first.place and piece and not piece.is_lasting:
                expansion = f"expanded from macro '{piece.words[0]}'"
                is_headed = [each.text for each in piece.outline[1:3]] == ["(", "{"]
                if is_headed or any(note.message == expansion for note in notes):
                    kind: PieceKind = "statement" if piece.kind == "expression" else "declaration"
                    self._pieces[first.place.index] = replace(
                        piece, kind=kind, text=piece.text + ";"
                    )
        return self._pieces != before

    def _collisions(self, error: Diagnostic) -> Iterator[tuple[Place, Place, str]]:
        first, *notes = error.remarks
        for note in notes if first.place and first.place.index >= self._first_new else ():
            is_earlier = note.place and note.place.index < self._first_new
            if first.place and note.place and is_earlier and note.message.startswith("previous "):
                places = first.place, note.place
                if all(_is_outermost(self._pieces[each.index], each.offset) for each in places):
                    yield first.place, note.place, first.message

    def _lost_uses(self, error: Diagnostic) -> Iterator[Place]:
        """Yields the uses of what was renamed. Each is now an error, so clang finds it for us."""
        first, *notes = error.remarks
        for remark in (first, *(n for n in notes if n.message.startswith("expanded from macro"))):
            if remark.place and first.place:
                name = _word_at(self._pieces[remark.place.index], remark.place.offset)
                if first.place.index < self._successors.get(name, 0):
                    yield remark.place

    def _give_way(self, before: list[Piece], new: Place, old: Place, message: str) -> list[Place]:
        """Makes an old definition give way to a new one. Returns the places to be renamed."""
        piece = before[old.index]
        name, ahead = _word_at(piece, old.offset), piece.text[: old.offset]
        is_alike = bool(re.fullmatch("redefinition of '[^']*'", message))
        if "default argument" in message:
            self._move_defaults(new.index, old.index)
        elif is_alike and piece.kind == "function" and self._cut_down(old.index):
            pass
        elif is_alike and ahead.rstrip().endswith("::"):  # a static member, declared by its class
            self._pieces[old.index] = replace(piece, text="")
            self.replaced_members.add(plain_name(ahead + name).lstrip("*&"))
        elif not ahead and (named := re.search(r"'(\w+)'", message)):
            self._rename_by_macro(named[1], old.index, new.index)
        elif name not in ("", "operator") and not ahead.rstrip().endswith("::"):
            self._successors[name] = new.index
            if _defines_type(piece, old.offset):
                return [old, *self._type_uses(before[: new.index], name, piece.scope)]
            if is_alike and _is_mutable_variable(piece, old.offset):
                self._declare_successor(name, old.index, new.index)
            return [old]
        return []

    def _declare_successor(self, name: str, old_index: int, new_index: int) -> None:
        """Declares a new variable where the old one was, so that earlier functions use it."""
        old, new = self._pieces[old_index], self._pieces[new_index]
        space = SPACES.intersection(old.words)
        is_used_first = any(name in p.words for p in self._pieces[self._first_new : new_index])
        if space == SPACES.intersection(new.words) and not (is_used_first or "__shared__" in space):
            text = f"extern {' '.join(sorted(space))} decltype({name}{self.suffix}) {name};"
            self._additions.setdefault(old_index, []).append(replace(old, text=text, indent=0))

    def _rename_by_macro(self, name: str, old_index: int, new_index: int) -> None:
        """Renames, with a `#define`, a name that a macro has pasted together."""
        if name not in self._successors:
            self._successors[name] = new_index
            renaming = f"#define {name} {name}{self.suffix}", f"#undef {name}"
            for index, text in enumerate(renaming, old_index - 1):
                added = replace(self._pieces[old_index], kind="directive", text=text)
                self._additions.setdefault(index, []).append(added)

    def _cut_down(self, index: int) -> bool:
        """Cuts a function down to its prototype, so that earlier callers get the new body."""
        piece = self._pieces[index]
        prototype = _prototype(piece) if piece.kind == "function" else piece.text
        if prototype is not None:
            self._pieces[index] = replace(piece, kind="declaration", text=prototype)
        return prototype is not None

    def _move_defaults(self, new_index: int, old_index: int) -> None:
        """Moves default arguments to the old declaration: C++ takes each only once."""
        new, old = self._pieces[new_index], self._pieces[old_index]
        lists = zip(_default_spans(new), _default_spans(old), strict=True)
        pairs = [pair for a, b in lists for pair in zip(a[::-1], b[::-1], strict=False)]
        edits = [(*to, new.text[slice(*span)]) for span, to in pairs]
        self._pieces[old_index] = replace(old, text=tokens.replace_spans(old.text, edits))
        blanked = tokens.blank_spans(new.text, [span for span, _ in pairs])
        self._pieces[new_index] = replace(new, text=blanked)

    @staticmethod
    def _type_uses(pieces: Sequence[Piece], name: str, scope: tuple[str, ...]) -> Iterator[Place]:
        """Yields a type's uses. clang would not: `struct Name` and a constructor are no errors."""
        for index, piece in enumerate(pieces):
            if piece.scope[: len(scope)] == scope and piece.kind != "directive":
                found = list(tokens.flatten(piece.text)) if name in piece.words else []
                for position, token in enumerate(found):
                    ahead = piece.words[max(position - 2, 0) : position]
                    is_member = ahead[-1:] in ((".",), ("->",), ("::",)) and ahead != (name, "::")
                    if token.text == name and not is_member:
                        yield Place(index, token.start)

    def _rename(self, places: set[Place], before: list[Piece]) -> None:
        for index in {place.index for place in places}:
            piece = before[index]
            if self._pieces[index] is piece:  # or else the next round finds what is left
                offsets = [place.offset for place in places if place.index == index]
                ends = [offset + len(_word_at(piece, offset)) for offset in offsets]
                text = tokens.replace_spans(piece.text, [(end, end, self.suffix) for end in ends])
                self._pieces[index] = replace(piece, text=text)
                if piece.kind == "directive":  # from here on, the macro means the new one
                    text = piece.text.replace(self.suffix, "")
                    last = max(self._first_new - 1, index)
                    self._additions.setdefault(last, []).append(replace(piece, text=text))

    def _insert_additions(self) -> None:
        for index, added in sorted(self._additions.items(), reverse=True):
            self._pieces[index + 1 : index + 1] = added
            if index < self._first_new:
                self._first_new += len(added)
            for name, successor in self._successors.items():
                if index < successor:
                    self._successors[name] += len(added)
        self._additions.clear()


def _shareable(piece: Piece) -> Piece:
    """Drops internal linkage, so that each variable is emitted, and names never change."""
    if piece.kind == "opening" and piece.words == ("namespace", "{"):
        return replace(piece, text="inline namespace anonymous {")
    if piece.kind not in ("declaration", "function"):
        return piece
    is_variable = Grammar(piece.outline).parameters(0) is None and "template" not in piece.words
    dropped = ("static", "inline") if is_variable else ("static",)
    spans = [(each.start, each.end) for each in piece.outline if each.text in dropped]
    # Outside a function a lambda may have no default capture, and needs none.
    for first, second in pairwise(piece.outline):
        if first.text == "=" and [second.text, *(each.text for each in second.inner)] == ["[", "&"]:
            spans.append((second.inner[0].start, second.inner[0].end))
    return replace(piece, text=tokens.blank_spans(piece.text, spans))


def _word_at(piece: Piece, offset: int) -> str:
    found = (each for each in tokens.flatten(piece.text) if each.start == offset)
    return next((each.text for each in found if each.kind == "word"), "")


def _is_outermost(piece: Piece, offset: int) -> bool:
    """Whether a name can be defined again on its own, as enumerators can and members cannot."""
    in_braces = any(each.text == "{" and each.start < offset < each.end for each in piece.outline)
    is_enumeration = any(each.text == "enum" for each in piece.outline)
    return piece.kind in ("declaration", "function") and (is_enumeration or not in_braces)


def _defines_type(piece: Piece, offset: int) -> bool:
    outer = piece.outline[Grammar(piece.outline).past_template_heads(0) :]
    ahead = [each.text for each in outer if each.start < offset]
    following = [each.text for each in outer if each.start > offset]
    is_tag = bool(ahead) and ahead[0] in CLASS_KEYS and "{" not in ahead and "{" in following
    return piece.kind == "declaration" and (is_tag or ahead[:1] in (["typedef"], ["using"]))


def _is_mutable_variable(piece: Piece, offset: int) -> bool:
    ahead = [each.text for each in piece.outline if each.end <= offset]
    is_binding = any(each.text == "[" and each.start < offset < each.end for each in piece.outline)
    if piece.kind != "declaration" or is_binding or {"constexpr", "template", "enum"} & {*ahead}:
        return False
    return next((each for each in reversed(ahead) if each in ("const", "*")), "") != "const"


def _name_token(piece: Piece) -> Token:
    grammar = Grammar(piece.outline)
    return grammar[(grammar.parameters(0) or 0) - 1]


def _function_name(piece: Piece) -> str:
    name = _name_token(piece) if piece.kind == "function" else None
    return name.text if name and name.kind == "word" else ""


def _prototype(function: Piece) -> str | None:
    """Returns a function's prototype; None if callers need the body, for its value or type."""
    grammar = Grammar(function.outline)
    outer, parameters = [each.text for each in function.outline], grammar.parameters(0) or 0
    name = outer.index("operator") if "operator" in outer else parameters - 1
    if grammar[name - 2 if grammar[name - 1].text == "~" else name - 1].text == "::":
        return ""  # a member, which its class has declared
    head = outer[grammar.past_template_heads(0) : parameters]
    if "constexpr" in head or ("auto" in head and "->" not in outer):
        return None
    body = next(each for each in function.outline[parameters:] if each.text in ("{", "try"))
    return function.text[: body.start] + ";"


def _default_spans(piece: Piece) -> list[list[tuple[int, int]]]:
    """Returns the spans of the default arguments of a function's template, and of the function."""
    grammar = Grammar(piece.outline)
    parameters = grammar.parameters(0)
    template = piece.outline[2 : max(grammar.past_template_heads(0) - 1, 0)]
    lists = template, grammar[parameters].inner if parameters is not None else ()
    return [list(_initialisers(each)) for each in lists]


def _initialisers(listed: Sequence[Token]) -> Iterator[tuple[int, int]]:
    start, depth = None, 0
    for token in listed:
        depth += (token.text == "<") - (token.text == ">")
        if token.text == "=" and start is None:
            start, depth = token.start, 0
        elif token.text == "," and depth <= 0 and start is not None:
            yield start, token.start
            start = None
    if start is not None:
        yield start, listed[-1].end
