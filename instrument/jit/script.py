"""Sets up each Python process of `instrument run script.py`. It must be quick to import."""

from __future__ import annotations

import atexit
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

_VARIABLE = "INSTRUMENT_SCRIPT"


def environment(tools: Sequence[str], device: str) -> dict[str, str]:
    """Returns the variables that set a script up, and the processes that it starts too."""
    path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"tools": list(tools), "device": device}
    return {_VARIABLE: json.dumps(settings), "PYTHONPATH": os.pathsep.join(path)}


def defaults() -> tuple[list[str], str]:
    """Returns the tools and the device for code that names none."""
    settings = json.loads(os.environ.get(_VARIABLE) or "{}")
    return settings.get("tools", []), settings.get("device", "auto")


class TritonWatcher:
    """An import hook that waits for the script to import Triton, which reads settings then."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != "triton":
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:  # the script may only be asking whether there is one
            sys.meta_path.insert(0, self)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_enter(module: Any) -> None:
                execute(module)
                from instrument.jit.triton_kernels import TritonKernels

                atexit.register(TritonKernels().__enter__().__exit__)

            loader.exec_module = execute_and_enter
        return spec
