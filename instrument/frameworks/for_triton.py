"""Gives the runtime each Triton kernel's PTX, and the arrays of its launches.

Triton compiles, caches and launches as it always does.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from . import bridge, for_inductor, settings, triton_lines
from .arrays import Given
from .triton_cpu import LaunchingDriver

NAME, VERSIONS = "Triton", ("3.6", "3.9")


def version(triton: Any) -> str:
    return str(triton.__version__)


def adapt(triton: Any) -> None:
    from triton.compiler import CompiledKernel

    bridge.hide("libraries", *triton.__path__)
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        bridge.add_gap("with TRITON_INTERPRET, no tool sees Triton's kernels")
    if settings.device() == "cpu":
        triton.runtime.driver.set_active(LaunchingDriver())
    triton_lines.note_functions(triton.runtime.jit.JITFunction)
    own_load = CompiledKernel._init_handles

    def load(kernel: Any) -> None:
        is_new = kernel.module is None
        own_load(kernel)
        if not (is_new and kernel.function and "ptx" in kernel.asm):
            return
        for_inductor.hide_generated_code()
        origin = for_inductor.origins.get(kernel.name, [])
        ptx, is_users = triton_lines.with_users_lines(kernel, origin)
        # Inductor loads all that a graph may launch, before it launches any.
        bridge.give_ptx(kernel.function, os.fsencode(ptx), kernel.name in for_inductor.origins)
        types = kernel.src.signature.items()
        # The grid and six arguments of Triton's own come first.
        passed = [(str(n), at) for at, (n, type) in enumerate(types, 9) if type != "constexpr"]
        kernel._run = functools.partial(_launch, kernel._run, passed, is_users)

    CompiledKernel._init_handles = load


def _launch(own: Any, passed: list[tuple[str, int]], is_users: bool, *arguments: Any) -> Any:
    named = [(name, arguments[at]) for name, at in passed if at < len(arguments)]
    # A generated kernel takes a view for no more than a pointer.
    with Given(named, arguments[:3], holds_writes=is_users):
        return own(*arguments)
