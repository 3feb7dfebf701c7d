"""Tracks where a session's variables live: each in the library of the first step to need it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from instrument import ir
from instrument.repl.redefinition import SHADOW_MARK, Draft
from instrument.support import cache
from instrument.support.errors import InstrumentError
from instrument.support.names import demangle, plain_name

EXPORT_PREFIX = "__instrument_repl_variable_"
LOCAL_PREFIXES = ("_ZZ", "_ZGVZ")  # a function's static variable, and its guard


@dataclass(frozen=True)
class Home:
    """The place of one variable in an earlier step's library."""

    symbol: str
    """The symbol that its library exports it as."""
    size: int
    is_lazy: bool
    """Whether clang emits it only where it is used."""


class Storage:
    """The homes of variables by key, which is what identifies one from step to step."""

    def __init__(self, homes: dict[str, Home] | None = None) -> None:
        self._homes = dict(homes or {})

    def after(self, draft: Draft, keys: Iterable[str]) -> Storage:
        """Returns a copy in which the names that `draft` defines again are free. It has `keys`."""
        homes = dict(self._homes)
        for key in keys:
            earlier = key
            for name in draft.shadowed if draft.suffix in key else ():
                marked = name + draft.suffix  # a name that would not demangle has its length too
                earlier = earlier.replace(f"{len(marked)}{marked}", f"{len(name)}{name}")
                earlier = re.sub(rf"\b{re.escape(marked)}\b", name, earlier)
            if earlier != key and earlier in homes:
                homes[key] = homes.pop(earlier)
        members = tuple(f"::{name}" for name in draft.replaced_members)

        def is_stale(key: str) -> bool:
            words = re.findall(r"(?<!>::)\b\w+", key) if homes[key].is_lazy else ()
            return not draft.shadowed.isdisjoint(words) or f"::{plain_name(key)}".endswith(members)

        return Storage({key: home for key, home in homes.items() if not is_stale(key)})

    def __contains__(self, key: str) -> bool:
        return key in self._homes

    def find(self, key: str, size: int) -> Home:
        if self._homes[key].size != size:
            raise InstrumentError(
                f"the type of {key} has changed since it was made, as when a header is edited",
                "undo the change, or start anew with :reset",
            )
        return self._homes[key]

    def add(self, key: str, home: Home) -> None:
        self._homes[key] = home


def keys_of(module: ir.Module, variables: Iterable[ir.Variable]) -> dict[str, str]:
    """Returns keys by symbol. A redefined function has new static variables, of the same names."""
    keys = {each.name: demangle(each.name) + _content(each) for each in variables}
    owners: dict[str, list[str]] = {name: [] for name in keys if name.startswith(LOCAL_PREFIXES)}
    for function in module.definitions if owners else ():
        for name in function.mentioned_symbols() & owners.keys():
            if place := function.location:
                owners[name].append(f"{place.file.rpartition('/')[2]}:{place.line}")
    for name, places in owners.items():
        unmarked = re.sub(rf"{SHADOW_MARK}\d+", "", keys[name])
        keys[name] = f"{unmarked} at {min(places, default='')}"
    return keys


def _content(variable: ir.Variable) -> str:
    """Returns a constant's part of its key: it is never shared with one of another value."""
    is_fixed = variable.is_constant and not variable.address_space
    return f" = {cache.digest(str(variable.initializer))}" if is_fixed else ""
