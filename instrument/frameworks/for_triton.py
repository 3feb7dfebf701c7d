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
    own_load, own_run = CompiledKernel._init_handles, CompiledKernel.run.fget

    def load(kernel: Any) -> None:
        is_new = kernel.module is None
        own_load(kernel)
        if is_new and kernel.function and "ptx" in kernel.asm:
            ptx = triton_lines.with_users_lines(kernel, for_inductor.origins.get(kernel.name, []))
            # Inductor loads all that a graph may launch, before it launches any.
            bridge.give_ptx(kernel.function, os.fsencode(ptx), kernel.name in for_inductor.origins)

    def run(kernel: Any) -> Any:
        names = list(map(str, kernel.src.signature))
        # A generated kernel takes a view for no more than a pointer.
        is_users = kernel.name not in for_inductor.origins
        return functools.partial(_launch, own_run(kernel), names, is_users)

    CompiledKernel._init_handles, CompiledKernel.run = load, property(run)


def _launch(own: Any, names: list[str], is_users: bool, *arguments: Any) -> Any:
    """The arguments are the grid, six for Triton itself, and then the kernel's."""
    with Given(zip(names, arguments[9:]), arguments[:3], holds_writes=is_users):
        return own(*arguments)
