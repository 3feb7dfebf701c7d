"""Instrument CUDA programs through LLVM, with passes written in Python."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    # isort: off
    from instrument import analysis as analysis, ir as ir, sites as sites
    from instrument.frameworks.checking import check as check
    from instrument.jit.module import Module as Module, compile as compile
    from instrument.jit.session import KernelError as KernelError
    from instrument.jit.triton_kernels import TritonKernels as TritonKernels
    from instrument.plugin.context import Context as Context
    from instrument.plugin.hooks import guard as guard, hook as hook
    from instrument.plugin.results import ProcessResults as ProcessResults, Results as Results
    from instrument.plugin.state import Counters as Counters, Records as Records
    from instrument.plugin.tool import Pass as Pass, Tool as Tool
    from instrument.repl.interpreter import Interpreter as Interpreter
    from instrument.repl.magic import load_ipython_extension as load_ipython_extension
    from instrument.repl.step import Stopped as Stopped
    from instrument.reports.report import Report as Report
    from instrument.results.model import (
        Finding as Finding,
        Measurement as Measurement,
        Picture as Picture,
        SiteInfo as SiteInfo,
        Table as Table,
    )
    from instrument.sites import Site as Site
    from instrument.support.errors import InstrumentError as InstrumentError
    from instrument.support.names import demangle as demangle

# Loaded on first use, since a compiler is started once for each file of a project.
_HOMES = {
    "support.errors": ("InstrumentError",),
    "frameworks.checking": ("check",),
    "jit.module": ("Module", "compile"),
    "jit.session": ("KernelError",),
    "jit.triton_kernels": ("TritonKernels",),
    "support.names": ("demangle",),
    "plugin.context": ("Context",),
    "plugin.hooks": ("guard", "hook"),
    "plugin.results": ("ProcessResults", "Results"),
    "plugin.state": ("Counters", "Records"),
    "plugin.tool": ("Pass", "Tool"),
    "repl.interpreter": ("Interpreter",),
    "repl.magic": ("load_ipython_extension",),
    "repl.step": ("Stopped",),
    "reports.report": ("Report",),
    "results.model": ("Finding", "Measurement", "Picture", "SiteInfo", "Table"),
    "sites": ("Site",),
}

# Python finds a clone before an installed copy, and there `passes` and `runtime` lie beside us.
if not os.path.isdir(os.path.join(__path__[0], "runtime")):
    __path__.append(os.path.dirname(__path__[0]))

if not TYPE_CHECKING:
    __all__ = sorted(["analysis", "ir", "sites", *(n for each in _HOMES.values() for n in each)])

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if home := next((home for home in _HOMES if name in _HOMES[home]), None):
            return getattr(import_module(f"{__name__}.{home}"), name)
        return import_module(f"{__name__}.{name}")

    def __dir__():
        return sorted({*globals(), *__all__})
