"""Reads a loaded module's PTX once, and keeps it in the cache by kernel.

A library's module may have a thousand kernels, and take a minute to extract and parse.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from instrument.analysis.worklist import closure
from instrument.ptx.module import Function, Module, Variable, parse_module
from instrument.support import cache


@dataclass(frozen=True)
class Index:
    """An index has the modules, less the bodies of the kernels that no other code needs."""

    modules: list[Module]
    common: set[str]
    """These kernels and variables must be in one unit, for function pointers' sake."""
    kernels: set[str]
    bodies: dict[str, tuple[int, int, int]]
    """Each absent body has its module's number, and its offset and size after the index."""


def index_with(
    kernel: str, key: str, read: Callable[[], Sequence[str]], *, with_all_variables: bool
) -> Index:
    """Returns the index of the PTX that `key` stands for, with one kernel's body put back."""
    name = f"{cache.digest('index', cache.own_digest(), key, with_all_variables)}.index"
    with cache.obtain_file(name, lambda: _make(read(), with_all_variables)).open("rb") as file:
        size = int.from_bytes(file.read(8))
        index: Index = pickle.loads(file.read(size))
        if kernel in index.bodies:
            number, offset, length = index.bodies[kernel]
            file.seek(8 + size + offset)
            body = file.read(length).decode(errors="surrogatepass")
            index.modules[number].functions[kernel].body = body
    return index


def _make(texts: Sequence[str], with_all_variables: bool) -> bytes:
    modules = list(map(parse_module, texts))
    common = common_symbols(modules, with_all_variables=with_all_variables)
    kernels = {name for each in modules for name, f in each.functions.items() if f.is_kernel}
    index, bodies, offset = Index(modules, common, kernels, {}), [], 0
    needed = set(common)
    for module in modules:
        needed.update(*(each.references for each in module.functions.values()))
        needed.update(*(each.references for each in module.variables.values()))
    for number, module in enumerate(modules):
        for name, function in module.functions.items():
            if function.is_kernel and function.body and name not in needed:
                bodies.append(function.body.encode(errors="surrogatepass"))
                index.bodies[name], function.body = (number, offset, len(bodies[-1])), None
                offset += len(bodies[-1])
                needed.add(name)  # another module may have one of the same name
    head = pickle.dumps(index)
    return b"".join([len(head).to_bytes(8), head, *bodies])


def common_symbols(modules: Sequence[Module], *, with_all_variables: bool) -> set[str]:
    """Returns the kernels and variables that must be in one unit, for function pointers' sake."""
    functions = [each for module in modules for each in module.functions.values()]
    held = [v for module in modules for v in module.variables.values() if v.space != "shared"]
    users: dict[str, list[str]] = {}
    symbols: list[Function | Variable] = [*functions, *held]
    for each in symbols:
        for name in each.references:
            users.setdefault(name, []).append(each.name)
    code, data = {each.name for each in functions}, {each.name for each in held}
    mentions = {each.name: data & each.references for each in held}
    seeds = [each.name for each in functions if each.uses_function_pointers]
    seeds += [each.name for each in held if code & each.references]
    # A variable that moves takes along those whose addresses it starts with.
    common = set(closure(seeds, lambda name: [*users.get(name, ()), *mentions.get(name, ())]))
    common -= {each.name for each in functions if not each.is_kernel}
    return common | {each.name for each in held if with_all_variables and each.is_defined}
