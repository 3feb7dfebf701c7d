"""Cuts a script into the inputs that someone would have typed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from instrument.repl import commands, pieces, tokens

_NEXT_LINE = re.compile(r"(?:[^\S\n]*+(?://.*+)?\n)*+(.*)")  # that is neither blank nor a comment
_CONTINUING = re.compile(r"\s*(?:(?:else|catch)\b|->|!=|&&|\.(?!\d)|/(?![/*])|[;,?%|^=<>]|:(?!:))")
_INCLUDE = re.compile(r"\s*#\s*include\s*<")


def inputs(script: str, is_unfinished: Callable[[str], bool]) -> Iterator[tuple[int, str]]:
    """Yields each input, with the number of its first line."""
    script, start, line = pieces.normalise(script) + "\n", 0, 1
    while start < len(script):
        end = script.index("\n", start)
        if not commands.is_command(script[start:end]):
            ends = tokens.balanced_line_ends(script, start)
            whole = (n for n in ends if not is_unfinished(script[start:n]))
            end = next((n for n in whole if not _goes_on(script, start, n)), len(script) - 1)
        if (text := script[start:end]).strip():
            yield line, text
        start, line = end + 1, line + text.count("\n") + 1


def _goes_on(script: str, start: int, end: int) -> bool:
    """Whether the lines that follow belong to some that would be whole without them."""
    try:
        outline = tokens.outline(script[start:end])
    except tokens.Malformed:
        return False
    found = _NEXT_LINE.match(script, end + 1)
    following = found[1] if found else ""
    if not outline or commands.is_command(following):
        return False
    if outline[-1].kind == "directive":  # headers are precompiled together
        return bool(_INCLUDE.match(outline[-1].text) and _INCLUDE.match(following))
    if _CONTINUING.match(following):
        return True
    # What looks like a whole expression may be the head of a function, or half of a statement.
    is_deeper = _indent(following) > _indent(script[start:end])
    return outline[-1].text not in (";", "{") and (following.lstrip()[:1] == "{" or is_deeper)


def _indent(text: str) -> int:
    return len(text.expandtabs()) - len(text.expandtabs().lstrip())
