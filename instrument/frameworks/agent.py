"""Waits for a program to import each framework, and then adapts it."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import bridge

# For each module, the adapter of this package and its function, which is given the module.
_ADAPTERS = {
    "torch": "for_torch.adapt",
    "torch.utils.cpp_extension": "for_torch.build_with_lines",
    "torch._dynamo.trace_rules": "for_inductor.keep_dynamo_out",
    "torch._inductor.codegen.triton": "for_inductor.note_origins",
    "torch._inductor.runtime.triton_heuristics": "for_triton.follow_static_launcher",
    "triton": "for_triton.adapt",
    "cupy": "for_cupy.adapt",
    "numba.cuda": "for_numba.adapt",
    "jax": "for_jax.adapt",
    "_pytest.config": "for_pytest.adapt",
}
_RUNNERS = ("_pytest", "pytest", "pluggy", "xdist", "execnet", "IPython", "ipykernel", "tornado")


def start() -> None:
    if bridge.is_present():
        bridge.hide("runners", os.path.dirname(os.__file__), os.path.dirname(__file__), "<")
        sys.meta_path.insert(0, _Watcher())
        sys.meta_path.append(_StandIn())


class _Watcher:
    """An import hook that runs an adapter once its module has been executed."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._finding or (name not in _ADAPTERS and name not in _RUNNERS):
            return None
        self._finding.add(name)
        try:
            found = (each.find_spec(name, path, target) for each in _finders())
            spec: ModuleSpec | None = next(filter(None, found), None)
        finally:
            self._finding.remove(name)
        if spec and spec.loader and name in _RUNNERS:
            for folder in spec.submodule_search_locations or ():  # xdist runs code unimported
                bridge.hide(
                    "runners", *(os.path.join(os.path.dirname(folder), n) for n in _RUNNERS)
                )
        elif spec and spec.loader:
            spec.loader = _Adapting(spec.loader)  # type: ignore[assignment]
        return spec


def _finders() -> list[Any]:
    return [each for each in sys.meta_path if hasattr(each, "find_spec")]


class _Adapting:
    """A loader that stands in for another until that has run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _adapt(name, sys.modules.get(name, module))


def _adapt(name: str, module: ModuleType) -> None:
    file, _, function = _ADAPTERS[name].partition(".")
    adapter = importlib.import_module(f".{file}", __package__)
    try:
        getattr(adapter, function)(module)
        if function == "adapt" and hasattr(adapter, "VERSIONS"):
            _check_version(adapter.NAME, adapter.version(module), adapter.VERSIONS)
    except (AttributeError, ImportError, LookupError, TypeError) as error:
        bridge.add_gap(f"this version of {adapter.NAME} is not supported: {error}")


def _check_version(name: str, version: str, supported: Sequence[str]) -> None:
    oldest, own, newest = (
        [*map(int, re.findall(r"\d+", each)[:2])] for each in (supported[0], version, supported[-1])
    )
    if not oldest <= own <= newest:
        bridge.add_gap(f"{name} {version} is not supported; use {' to '.join(supported)}")


class _StandIn:
    """An import hook that gives `instrument.check` to an environment without our package."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "instrument" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        from ..support.errors import InstrumentError
        from .checking import check

        def refuse(name: str) -> None:
            raise AttributeError(f"instrument.{name} needs gpu-instrument in {sys.prefix}")

        vars(module).update(check=check, InstrumentError=InstrumentError, __getattr__=refuse)
