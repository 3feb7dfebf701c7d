"""Has XLA keep its kernels' PTX, and take each array from CUDA's own pool."""

from __future__ import annotations

import os
from typing import Any

from . import bridge, settings

NAME, VERSIONS = "JAX", ("0.11",)
_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"
# The first is part of the key of JAX's own cache. Tuning would instrument every candidate.
_FLAGS = "--xla_gpu_generate_line_info", "--xla_gpu_autotune_level=0"


def version(jax: Any) -> str:
    return str(jax.__version__)


def adapt(jax: Any) -> None:
    folder = jax.__path__[0]
    plugins = (f"{folder}_cuda{release}_plugin" for release in (12, 13))
    bridge.hide("libraries", folder, f"{folder}lib", f"{folder}_plugins", *plugins)
    _add_flags()
    # XLA's own allocator is one block to us, in which an overrun cannot be seen.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault(_ALLOCATOR, "cuda_async")
    xla = jax._src.xla_bridge
    own = xla._init_backend

    def start(platform: str) -> Any:
        """A program may change the settings until this is called."""
        allocator = os.environ.get(_ALLOCATOR)
        if platform == "cuda" and allocator not in ("cuda_async", "platform"):
            bridge.add_gap(f"{_ALLOCATOR} is {allocator}, so no tool knows JAX's arrays")
        _add_flags()
        return own(platform)

    xla._init_backend = start


def _add_flags() -> None:
    flags = os.environ.get("XLA_FLAGS", "")
    # racecheck can follow only a few kernels of a graph that is built by hand, as XLA's are.
    no_graphs = ["--xla_gpu_enable_command_buffer="] * ("racecheck" in settings.tool_names())
    ours = (each for each in (*_FLAGS, *no_graphs) if each.partition("=")[0] not in flags)
    os.environ["XLA_FLAGS"] = " ".join([*ours, flags]).strip()
