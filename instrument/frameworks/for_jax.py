"""Has XLA keep its kernels' PTX, and take each array from CUDA's own pool."""

from __future__ import annotations

import os
from typing import Any

from . import bridge

NAME, VERSIONS = "JAX", ("0.11",)


def version(jax: Any) -> str:
    return str(jax.__version__)


def adapt(jax: Any) -> None:
    folder = jax.__path__[0]
    plugins = (f"{folder}_cuda{release}_plugin" for release in (12, 13))
    bridge.hide("libraries", folder, f"{folder}lib", f"{folder}_plugins", *plugins)
    # A program often sets these after the import, so we wait until its back end starts.
    xla = jax._src.xla_bridge
    own = xla._init_backend

    def start(platform: str) -> Any:
        if platform in ("cuda", "gpu"):
            _use_cudas_pool()
        return own(platform)

    xla._init_backend = start
    # The flag is part of the key of JAX's own cache.
    if "--xla_gpu_generate_line_info" not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"--xla_gpu_generate_line_info {flags}".strip()


def _use_cudas_pool() -> None:
    """XLA's own allocator is one block to us, in which an overrun cannot be seen."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    allocator = os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
    if allocator not in ("cuda_async", "platform"):
        bridge.add_gap(f"XLA's allocator is {allocator}, so no tool knows its arrays")
