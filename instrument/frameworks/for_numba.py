"""Has numba-cuda compile with line information, and so keep its PTX, and announces its arrays."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from . import bridge
from .arrays import Given, numbered

NAME, VERSIONS = "numba-cuda", ("0.30",)


def version(cuda: Any) -> str:
    return str(sys.modules["numba_cuda"].__version__)


def adapt(cuda: Any) -> None:
    import numba_cuda
    from cuda import bindings, core

    packages = sys.modules["numba"], numba_cuda, bindings, core
    bridge.hide("libraries", *(each.__path__[0] for each in packages))
    dispatcher = sys.modules["numba.cuda.dispatcher"]
    make, launch = dispatcher.CUDADispatcher.__init__, dispatcher._Kernel.launch

    @functools.wraps(make)
    def make_with_lines(self: Any, *values: Any, **named: Any) -> None:
        make(self, *values, **named)
        self.targetoptions = {**self.targetoptions, "lineinfo": not self.targetoptions.get("debug")}

    @functools.wraps(launch)
    def launch_with_arrays(self: Any, args: Any, griddim: Any, *rest: Any, **named: Any) -> Any:
        with Given(numbered(args, _parameters(self.py_func)), griddim):
            return launch(self, args, griddim, *rest, **named)

    dispatcher.CUDADispatcher.__init__ = make_with_lines
    dispatcher._Kernel.launch = launch_with_arrays
    # Its cache does not tell a kernel with lines from one without.
    dispatcher.CUDADispatcher.enable_caching = lambda self: None


@functools.lru_cache(1024)
def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)
