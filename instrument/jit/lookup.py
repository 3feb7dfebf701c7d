"""Finds a function by what C++ calls it."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence

from instrument.jit.types import Signature
from instrument.support.errors import InstrumentError
from instrument.support.names import plain_name

_MOST_LISTED = 40


class UnknownName(InstrumentError, KeyError):
    """A module has nothing of that name, or several things."""


def short_name(title: str) -> str:
    """Turns `void ns::scale<float>(float*)` into `ns::scale<float>`."""
    title, depth, start = title.replace("(anonymous namespace)::", ""), 0, 0
    for index, character in enumerate(title):
        if not depth and character == "(" and not title.endswith("operator", 0, index):
            return title[start:index]
        depth += (character in "<(") - (character in ">)")
        start = index + 1 if not depth and character == " " else start
    return title[start:]


def _spelling(name: str) -> str:
    name = re.sub(r"\bconst\s+((?:\w+ )*\w+)", r"\1 const", name)
    return re.sub(r"\s+|\b__restrict(__)?\b", "", name)


def find(name: str, signatures: Sequence[Signature]) -> Signature | None:
    wanted = _spelling(name)

    def with_parameters(each: Signature) -> str:
        title = each.title.replace("(anonymous namespace)::", "")
        return title[title.find(short_name(title)) :]

    for spell in (
        lambda each: each.symbol,
        lambda each: each.title,
        with_parameters,
        lambda each: short_name(each.title),
        lambda each: plain_name(each.title),
    ):
        found = [each for each in signatures if _spelling(spell(each)) == wanted]
        if len(found) > 1:
            raise UnknownName(
                f"{name!r} fits several functions",
                f"name one of {_listed([with_parameters(each) for each in found])}",
            )
        if found:
            return found[0]
    return None


def unknown(name: str, signatures: Sequence[Signature], variables: Sequence[str]) -> UnknownName:
    groups = {
        "kernels": [short_name(each.title) for each in signatures if each.is_kernel],
        "device functions": [short_name(each.title) for each in signatures if not each.is_kernel],
        "variables": variables,
    }
    listed = [f"the {what} {_listed(names)}" for what, names in groups.items() if names]
    close = difflib.get_close_matches(name, [n for names in groups.values() for n in names], 1)
    return UnknownName(
        f"there is no {name!r} in the module; it has {'; '.join(listed) or 'nothing'}",
        f"did you mean {close[0]}?" if close else "",
    )


def _listed(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more
