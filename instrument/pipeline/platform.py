"""Defines the seam between the pipeline and a kind of device, which `platforms` fills in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from instrument import ir, toolchain
from instrument.ir import llvm
from instrument.pipeline import linking
from instrument.pipeline.job import Job, Translation
from instrument.pipeline.unit import DeviceCode, Foreign
from instrument.support.errors import InstrumentError

if TYPE_CHECKING:
    from instrument.dialects.dialect import Dialect
    from instrument.pipeline.request import Built, Request
    from instrument.sites import Site


class Platform(ABC):
    """A platform says what its devices can do, and takes the steps that differ between vendors.

    The defaults suit one whose host code we do not compile, and whose tools keep their state in
    one buffer. The steps are listed in the order in which `compile_device` takes them.
    """

    name: ClassVar[str]
    """Plugins and site tables know the platform by this, as their `device`."""
    device_runtime: ClassVar[str] = "buffer.cu"
    """Hooks are linked with this file of runtime/device."""
    header_parts: ClassVar[tuple[str, ...]] = ()
    """A header whose path has one of these is the SDK's, wherever it is installed."""
    header_mark: ClassVar[str] = ""
    """So is one below a folder that has this file."""
    is_emulated: ClassVar[bool] = False
    """Kernels run on our own runtime for CPUs, which hooks learn from `INSTRUMENT_CPU`."""
    has_stack_limit: ClassVar[bool] = False
    """The runtime must raise a thread's stack limit for a kernel that recurses."""
    resolves_generic_pointers: ClassVar[bool] = True
    """A hook can tell at run time which memory a generic pointer leads to."""
    assertion_function: ClassVar[str] = ""
    """A failed `assert` calls this, with the condition's text first."""
    exit_intrinsic: ClassVar[str] = ""
    """A call of this ends the thread."""

    def build(self, request: Request, output: Path) -> Built:
        """Does what `instrument build` asks, unless the vendor's own driver must."""
        raise InstrumentError(f"code for {self.name} is built only through instrument-cc")

    def identity(self) -> str:
        """Returns a digest that changes when any program that shapes a build does."""
        return toolchain.identity()

    def header_folders(self) -> Sequence[Path]:
        """Returns the SDK's folders, whose lines are not the user's."""
        return ()

    @abstractmethod
    def machine(self, arch: str) -> llvm.Machine: ...

    def optimisation(self, level: int) -> list[str]:
        """Returns the steps with which `transform` optimises."""
        return [f"O{level}"]

    def transform(self, module: ir.Module, arch: str, steps: Sequence[str]) -> ir.Module:
        return ir.Module(llvm.transform(str(module), self.machine(arch), steps))

    def hook_options(self, job: Job, arch: str) -> list[str]:
        """Returns options for `hook_ir`, which are part of the key that its result is cached by."""
        return []

    @abstractmethod
    def hook_ir(
        self, job: Job, source: str, arch: str, options: Sequence[str], what: str
    ) -> Translation:
        """Compiles C++ text that includes the device shim, to IR with no debug information."""

    def as_library(self, module: ir.Module) -> str:
        """Returns text that links cleanly into another module."""
        return str(module)

    def read_foreign(self, files: Sequence[Path], arch: str, job: Job) -> Foreign:
        """Describes the device code in objects that the vendor's compiler built."""
        return Foreign()

    def before_tools(self, module: ir.Module, job: Job, *, has_tools: bool) -> None:
        """Edits the front end's IR."""
        linking.define_virtual_traps(module)

    def link(self, module: ir.Module, libraries: Sequence[str]) -> ir.Module:
        """Takes what is needed of hook code."""
        return ir.Module(llvm.link(str(module), libraries, only_needed=True))

    def link_sdk(self, module: ir.Module, job: Job) -> ir.Module:
        """Takes what is needed of the vendor's libraries, unless `lower` does."""
        return module

    def dialect(self, module: ir.Module) -> Dialect:
        from instrument.dialects.dialect import dialect_of  # slow, and the front end comes first

        return dialect_of(module)

    def reconverge(self, around: Iterable[Site], everything: Iterable[Site]) -> None:  # noqa: B027
        """Makes a warp meet again after hooked branches, unless its lanes always do."""

    def before_optimising(self, module: ir.Module) -> None:  # noqa: B027
        """Edits the program's code once the tools that see it as written have run."""

    def after_tools(self, module: ir.Module, job: Job) -> None:  # noqa: B027
        """Adds what tools should not see. A build with no tools takes this step too."""

    def ends_thread(self, instruction: ir.Instruction) -> bool | None:
        """Returns None if it only may."""
        return instruction.callee == self.exit_intrinsic

    def bind_state(self, module: ir.Module) -> None:  # noqa: B027
        """Tells hooks where their state is, unless the host runtime does."""

    def after_optimising(self, module: ir.Module) -> None:  # noqa: B027
        """Makes the last edit."""

    @abstractmethod
    def check_defined(self, module: ir.Module, job: Job, elsewhere: Container[str]) -> None:
        """Refuses a whole program that uses something which nothing will define."""

    @abstractmethod
    def lower(self, code: Sequence[DeviceCode], job: Job) -> bytes:
        """Returns the image that the platform's loader takes."""
