"""Finds the model's lines behind the Triton kernels that `torch.compile` generates."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from . import bridge

NAME = "PyTorch"
Place = tuple[str, int, str]
"""A place is a file, a line and a function."""

origins: dict[str, list[Place]] = {}
"""Each generated kernel, by name, has the model's stack. Its innermost frame comes first."""
indexing: set[str] = set()
"""These are the generated kernels that take an index from the model's data, which may stray."""
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_INDEXING = re.compile(r"index|gather|aten.scatter|embedding|as_strided")


def configure() -> None:
    # A graph from these caches has lost its lines. Triton's own cache still saves compiling.
    for name in ("FX_GRAPH_CACHE", "FX_GRAPH_REMOTE_CACHE", "AUTOGRAD_CACHE"):
        os.environ.setdefault(f"TORCHINDUCTOR_{name}", "0")


def keep_dynamo_out(rules: Any) -> None:
    """Stops Dynamo from tracing the adapters, when compiled code calls through them."""
    rules.SKIP_DIRS.append(os.path.join(os.path.dirname(__file__), ""))
    rules._recompile_re()


def hide_generated_code() -> str:
    """Returns the folder that holds it."""
    if not (utilities := sys.modules.get("torch._inductor.runtime.runtime_utils")):
        return ""
    bridge.hide("generated", folder := str(utilities.cache_dir()))
    return folder


def note_origins(codegen: Any) -> None:
    own = codegen.TritonScheduling.define_kernel

    def define(self: Any, source: str, schedule: Any, *rest: Any, **named: Any) -> Any:
        name = own(self, source, schedule, *rest, **named)
        stacks = sorted(_stacks(schedule), key=lambda each: each[0])
        origins[name] = next((frames for _, frames in stacks[::-1] if frames), [])
        if stacks and stacks[-1][0]:
            indexing.add(name)
        return name

    codegen.TritonScheduling.define_kernel = define


def _stacks(schedule: Any) -> Iterator[tuple[bool, list[Place]]]:
    """Yields whether each of a kernel's operations indexes, and the user's frames for it."""
    from torch._inductor.utils import aggregate_origins

    for node in aggregate_origins(schedule):
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")[::-1]
        own = [(file, int(line), name) for file, line, name in frames if not bridge.is_hidden(file)]
        yield bool(_INDEXING.search(str(node.target))), own
