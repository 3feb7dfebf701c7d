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
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_INDEXING = re.compile(r"index|gather|scatter|embedding|as_strided")


def configure() -> None:
    # A graph from these caches has lost its lines. Triton's own cache still saves compiling.
    for name in ("FX_GRAPH_CACHE", "FX_GRAPH_REMOTE_CACHE", "AUTOGRAD_CACHE"):
        os.environ.setdefault(f"TORCHINDUCTOR_{name}", "0")
    # Triton's launcher shows us each kernel's PTX and arguments.
    os.environ.setdefault("TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER", "0")


def keep_dynamo_out(rules: Any) -> None:
    """Stops Dynamo from tracing the adapters, when compiled code calls through them."""
    rules.SKIP_DIRS.append(os.path.join(os.path.dirname(__file__), ""))
    rules._recompile_re()


def hide_generated_code() -> None:
    if utilities := sys.modules.get("torch._inductor.runtime.runtime_utils"):
        bridge.hide("generated", utilities.cache_dir())


def note_origins(codegen: Any) -> None:
    own = codegen.TritonScheduling.define_kernel

    def define(self: Any, source: str, schedule: Any, *rest: Any, **named: Any) -> Any:
        name = own(self, source, schedule, *rest, **named)
        # Only an index that comes from the model's data can stray.
        stacks = sorted(_stacks(schedule), key=lambda each: each[0])
        origins[name] = stacks[-1][1] if stacks else []
        return name

    codegen.TritonScheduling.define_kernel = define


def _stacks(schedule: Any) -> Iterator[tuple[bool, list[Place]]]:
    """Yields the user's frames for each of a kernel's operations, and whether it indexes."""
    from torch._inductor.utils import aggregate_origins

    for node in aggregate_origins(schedule):
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")[::-1]
        own = [(file, int(line), name) for file, line, name in frames if not bridge.is_hidden(file)]
        if own:
            yield bool(_INDEXING.search(str(node.target))), own
