"""Keeps the time to make PTX linear in the number of calls to one function, such as a hook.

At each argument of a call to an internal function, LLVM looks through all of that function's uses.
So one with many calls is external while LLVM works, and is made internal again in the PTX.
"""

from __future__ import annotations

import re
from collections import Counter

from instrument import ir

_MANY_CALLS = 256
# LLVM renames an internal function whose name PTX does not allow, but not an external one.
_CALLEE = re.compile(r" @([A-Za-z_]\w+)\(", re.ASCII)
_VISIBLE = re.compile(r"^\.visible (\.func\s+(?:\([^)]*\)\s*)?(\w+))(?![\w$])", re.MULTILINE)


def expose(module: ir.Module, text: str) -> set[str]:
    """Makes busy functions external, and returns the names for `hide`. `text` is the module's."""
    calls = Counter(_CALLEE.findall(text))
    busy = [
        each
        for each in module.functions
        if calls[each.name] > _MANY_CALLS and each.linkage in ("internal", "private")
    ]
    for function in busy:
        function.linkage = "external"
    return {function.name for function in busy}


def hide(ptx: str, names: set[str]) -> str:
    return _VISIBLE.sub(lambda found: found[found[2] in names], ptx) if names else ptx
