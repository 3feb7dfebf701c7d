"""The steps of `DeviceBuild` that differ between vendors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence

from instrument import ir
from instrument.dialects import group_copies
from instrument.dialects.dialect import Dialect, dialect_of
from instrument.ir import llvm
from instrument.pipeline import linking
from instrument.pipeline.job import Job
from instrument.platforms.cuda.frontend import Translation


class Backend(ABC):
    """The defaults are for a target whose tools keep their state in one buffer."""

    runtime = "buffer.cu"
    """The file in runtime/device that hooks are linked with."""

    @abstractmethod
    def machine(self, arch: str) -> llvm.Machine: ...

    def dialect(self, module: ir.Module) -> Dialect:
        return dialect_of(module)

    def hook_options(self, job: Job, arch: str) -> list[str]:
        """For `hook_ir`. They are part of the key under which its result is cached."""
        return []

    @abstractmethod
    def hook_ir(
        self, job: Job, source: str, arch: str, options: Sequence[str], what: str
    ) -> Translation:
        """Unoptimised IR of C++ text that includes the device shim, with no debug information."""

    def optimisation(self, level: int) -> list[str]:
        """Steps for `transform`."""
        return [f"O{level}"]

    def transform(self, module: ir.Module, arch: str, steps: Sequence[str]) -> ir.Module:
        return ir.Module(llvm.transform(str(module), self.machine(arch), steps))

    def before_tools(self, module: ir.Module, job: Job, *, has_tools: bool) -> None:
        """Edit the front end's IR."""
        linking.define_virtual_traps(module)
        if has_tools:
            group_copies.define(module)

    def after_tools(self, module: ir.Module, job: Job) -> None:  # noqa: B027
        """Add what tools should not see. It is called in a build with no tools too."""

    def before_optimising(self, module: ir.Module) -> None:  # noqa: B027
        """Edit the program's code once the tools that see it as written have run."""

    def link(self, module: ir.Module, libraries: Sequence[str], job: Job, arch: str) -> ir.Module:
        """Take what is needed of hook code and the vendor's. Before tools, there are no hooks."""
        if not libraries:
            return module
        return ir.Module(llvm.link(str(module), libraries, only_needed=True))

    @abstractmethod
    def bind_state(self, module: ir.Module, job: Job, arch: str) -> ir.Module:
        """The last edit of instrumented code: tell hooks where their state is."""

    @abstractmethod
    def check_defined(self, module: ir.Module, job: Job, elsewhere: Container[str]) -> None:
        """Refuse a whole program that uses something which nothing will define."""
