"""Tells a declaration from a statement, and finds where each ends, without knowing any name."""

from __future__ import annotations

from collections.abc import Sequence

from instrument.repl.tokens import Token


def _words(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


SPACES = _words("__device__ __constant__ __managed__ __shared__")
CLASS_KEYS = _words("struct class union enum")
TYPES = _words("void bool char short int long float double signed unsigned wchar_t")
_ATTRIBUTES = _words(
    "__attribute__ __align__ alignas decltype __launch_bounds__ __cluster_dims__ __maxnreg__"
)
_QUALIFIERS = _words("const volatile __restrict__ __restrict")
_DECLARING = _words(
    "auto constexpr consteval constinit extern inline namespace static static_assert template",
    "thread_local typedef typename using __global__ __host__ __forceinline__ __noinline__",
).union(SPACES, CLASS_KEYS, TYPES, _ATTRIBUTES, _QUALIFIERS)
_CONTROLLING = _words("if for while switch")
_STATING = _CONTROLLING | _words("do else try catch return break continue goto throw delete asm")
_OPERATOR_WORDS = _words("new sizeof not and or xor bitand bitor not_eq")
_NOTHING = Token("symbol", "", 0, 0)


class Grammar:
    """A parser of the outermost tokens. An end is the index past the last; None if not reached."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self._tokens = tokens

    def __getitem__(self, index: int) -> Token:
        return self._tokens[index] if 0 <= index < len(self._tokens) else _NOTHING

    def is_statement_keyword(self, index: int) -> bool:
        return self[index].text in _STATING or self[index].text == "{"

    def starts_declaration(self, start: int) -> bool:
        first = self[start]
        if first.text in TYPES and self[start + 1].text in ("(", "{"):
            return self._is_bracketed_declarator(start + 1)  # or else a cast, as in `float(n)`
        if first.text in _DECLARING or (first.text == "[" and _first_inside(first) == "["):
            return True
        index = self._past_name(start)
        if first.text in _STATING | _OPERATOR_WORDS or index == start:
            return False
        if self[index].text == "(":
            is_member = any(each.text == "::" for each in self._tokens[start:index])
            is_constructor = is_member and self[index + 1].text in ("{", ":", "=", "noexcept")
            return is_constructor or self._is_bracketed_declarator(index)
        return self._is_declarator(index)

    def _is_declarator(self, start: int) -> bool:
        index = start
        while self[index].text in ("*", "&", "&&") or self[index].text in _QUALIFIERS:
            index += 1
        if self[index].kind != "word" or self[index].text in _OPERATOR_WORDS | _STATING:
            return False
        if index == start or self[index].text == "operator":
            return True
        # `a * b;` and `a * f(x);` would be useless as statements, but `ok && f(x);` is not.
        index = self._past_name(index)
        while self[index].text in ("(", "["):
            index += 1
        follower = self[index].text
        is_end = follower in (";", ",") and self[start].text != "&&"
        return is_end or follower in ("=", "{", "const", "noexcept")

    def _is_bracketed_declarator(self, index: int) -> bool:
        """Whether these brackets are as in `Real (*function)(Real)` or `Real (*rows)[4]`."""
        words = [each.text for each in self[index].inner]
        is_plain = len(words) in (2, 3) and words[0] in ("*", "&")
        return is_plain and self[index + 1].text in ("(", "[") and self[index + 2].text != "."

    def _past_name(self, start: int) -> int:
        """Returns the end of a name such as `::std::vector<int>::iterator`."""
        index = start + (self[start].text == "::")
        while self[index].kind == "word":
            index = self._past_template_arguments(index + 1)
            if self[index].text != "::":
                return index
            index += 1 + (self[index + 1].text == "~")
        return start

    def _past_template_arguments(self, start: int) -> int:
        depth = 0
        for index in range(start, len(self._tokens)) if self[start].text == "<" else ():
            depth += (self[index].text == "<") - (self[index].text == ">")
            if self[index].text == ";":
                break
            if not depth:
                return index + 1
        return start

    def past_template_heads(self, start: int) -> int:
        while self[start].text == "template":
            start = self._past_template_arguments(start + 1)
        return start

    def past_semicolon(self, start: int) -> int | None:
        ends = (n + 1 for n in range(start, len(self._tokens)) if self[n].text == ";")
        return next(ends, None)

    def parameters(self, start: int) -> int | None:
        """Returns the index of the first brackets that could be a function's parameters."""
        index = self.past_template_heads(start)
        while self[index].text not in ("", ";", "=", "{"):
            if self[index].text == "operator":
                index += 2
                while self[index].text not in ("", ";", "("):
                    index += 1
            if self[index].text == "(" and self[index - 1].text not in _ATTRIBUTES:
                return index
            index = self._past_template_arguments(index + 1)
        return None

    def function_end(self, start: int) -> int | None:
        """Returns the end of a function's definition; None also for any other declaration."""
        index, initialises_members = self.parameters(start), False
        while index is not None and self[index].text not in ("", ";", "="):
            initialises_members |= self[index].text == ":"
            if self[index].text == "," and not initialises_members:
                break
            follows_name = self[index - 1].kind == "word" or self[index - 1].text == ">"
            if self[index].text == "{" and not (initialises_members and follows_name):
                return self._past_handlers(index + 1)
            index = self._past_template_arguments(index + 1)
        return None

    def statement_end(self, start: int) -> int | None:
        index, open_keywords = start, []
        while self[index].text:
            first = self[index]
            if first.text in ("if", "do"):
                open_keywords.append(first.text)
            if first.text in _CONTROLLING:
                index += 2 + (self[index + 1].text == "constexpr")
            elif first.text in ("do", "try") or first.kind == "directive":
                index += 1
            elif first.kind == "word" and (self[index + 1].text, self[index + 2].text) == (
                "(",
                "{",
            ):
                index += 2  # a macro that stands for a loop
            else:
                is_block = first.text == "{"
                end = self._past_handlers(index + 1) if is_block else self.past_semicolon(index)
                while end is not None and open_keywords:
                    if open_keywords.pop() == "do":
                        end = self.past_semicolon(end)
                    elif self[end].text == "else":
                        index = end + 1
                        break
                else:
                    return end
        return None

    def _past_handlers(self, index: int) -> int:
        while self[index].text == "catch" and self[index + 2].text == "{":
            index += 3
        return index

    def ends_like_expression(self) -> bool:
        last = self[len(self._tokens) - 1]
        if last.text == ">":  # a template's arguments may end one, but not a launch's
            return [each.text for each in self._tokens[-3:]] != [">"] * 3
        return last.kind in ("word", "literal", "group") or last.text in ("++", "--")


def _first_inside(group: Token) -> str:
    return group.inner[0].text if group.inner else ""
