"""`instrument opt` and `instrument link` serve people who bring their own IR or PTX."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from instrument import ir
from instrument.ir import llvm
from instrument.pipeline import linking
from instrument.pipeline.device import compile_device
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.table import Table
from instrument.pipeline.unit import Unit
from instrument.platforms.cuda import host, libdevice, lowering
from instrument.ptx import module as ptx
from instrument.support.errors import InstrumentError
from instrument.support.files import read_bytes, write_atomically
from instrument.support.names import demangle, short_kernel_name
from instrument.toolchain.flags import FLUSH_TO_ZERO

IR_SUFFIXES = (".bc", ".ll")
OUTPUT_SUFFIXES = (*IR_SUFFIXES, ".ptx", ".cubin", ".fatbin")
_ARCHITECTURE = ('"target-cpu"', '"target-features"')
BITCODE_MAGIC = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")


def load(path: Path) -> str:
    """Reads bitcode or text, of this LLVM or an older one, into today's printed form."""
    data = read_bytes(path)
    is_bitcode = data.startswith(BITCODE_MAGIC)
    if not data.strip():
        raise InstrumentError(f"{path} is empty")
    if not is_bitcode and b"\0" in data:
        raise InstrumentError(f"{path} is neither LLVM bitcode nor LLVM IR text in UTF-8")
    try:
        text = data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
        return llvm.read(data if is_bitcode else text)
    except llvm.LLVMError as error:
        said = error.cause.removeprefix("LLVM bitcode parsing error").strip()
        if not is_bitcode:
            raise InstrumentError(
                f"{path} is not valid IR: {said.replace('<string>', str(path))}"
            ) from None
        producer = said.partition("Producer: 'LLVM")[2].partition(".")[0]
        if "epoch" in said or (producer.isdigit() and int(producer) > llvm.MAJOR_VERSION):
            raise InstrumentError(
                f"{path} was written by a newer LLVM than our {llvm.MAJOR_VERSION}: {said}",
                f"make it with clang {llvm.MAJOR_VERSION} or older",
            ) from None
        raise InstrumentError(
            f"{path} is truncated or damaged bitcode: {said}", "make it again, or copy it whole"
        ) from None


def check_suffix(output: Path, allowed: Sequence[str]) -> None:
    if output.suffix not in allowed:
        raise InstrumentError(
            f"cannot tell what to write to {output}", f"end its name with {', '.join(allowed)}"
        )


def link(main: Path, libraries: Sequence[Path], *, only_needed: bool) -> str:
    module = ir.Module(load(main))
    libdevice.remove_reflect_definitions(module)
    parts = [ir.Module(load(library)) for library in libraries]
    for path, part in zip(libraries, parts, strict=True):
        if part.triple and module.triple and _processor(part) != _processor(module):
            raise InstrumentError(
                f"{path} is for {part.triple}, but {main} is for {module.triple}",
                "link device code with device code, and host code with host code",
            )
    linking.check_signatures(module, parts)
    try:
        return llvm.link(
            str(module), [libdevice.as_library(p) for p in parts], only_needed=only_needed
        )
    except llvm.LLVMError as error:
        mend = (
            "--only-needed keeps the first definition" if "multiply defined" in error.cause else ""
        )
        raise InstrumentError(f"linking failed: {error.cause}", mend) from None


def _processor(module: ir.Module) -> str:
    """Returns the triple's first part, without its width.

    Older libdevice files have the triple `nvptx64-nvidia-gpulibs`, or `nvptx-unknown-...`.
    """
    return module.triple.partition("-")[0].removesuffix("64")


def read_ptx(path: Path) -> ptx.Module | None:
    """Returns the module in a file, if that is PTX."""
    data = read_bytes(path)
    is_ptx = path.suffix == ".ptx" or ptx.is_ptx(data.decode(errors="replace"))
    return parse_ptx(data, str(path)) if is_ptx else None


def parse_ptx(data: bytes, name: str) -> ptx.Module:
    try:
        return ptx.parse_module(data.decode(errors="surrogateescape"))
    except InstrumentError as error:
        raise InstrumentError(f"{name}: {error.cause}", error.mend) from None


def arch_for(module: ptx.Module) -> str:
    """Returns a module's target, or our oldest architecture if the target is older still."""
    oldest = lowering.ARCHS[0]
    return f"sm_{oldest}" if lowering.arch_number(module.target) < oldest else module.target


def lift(module: ptx.Module, name: str) -> str:
    """Lifts all of a module, or fails."""
    from instrument.ptx import lifter  # networkx is slow to import

    lifted = lifter.lift([module])
    for symbol, reason in lifted.refused.items():
        raise InstrumentError(f"{name}: {short_kernel_name(demangle(symbol))}: {reason}")
    return lifted.text


def optimise(job: Job, recipe: Recipe, output: Path, given: ptx.Module | None = None) -> Table:
    """Instruments the job's source, which is IR unless it is `given` as PTX."""
    module = ir.Module(lift(given, str(job.source)) if given else load(job.source))
    table = Table(job, recipe.plugins)
    if not module.triple.startswith("nvptx64"):
        if not module.triple.startswith("x86_64") or output.suffix not in IR_SUFFIXES:
            raise InstrumentError(
                f"{job.source} is for {module.triple or 'no target'}, so it cannot become {output}",
                "give nvptx64 device IR, or x86_64 host IR with a .bc or .ll output",
            )
        write_ir(llvm.read(host.instrument_host_hooks(module, job, recipe, table)), output)
        return table
    if len(job.archs) > 1 and output.suffix != ".fatbin":
        raise InstrumentError("only a .fatbin can hold several architectures")
    if FLUSH_TO_ZERO in job.flags.compiler:
        libdevice.set_flush_to_zero(module, True)
    forget_architecture(module)
    unit = compile_device(job, recipe, lambda _: str(module), table, is_whole_program=False)
    if table.counters or table.indexed_counters or table.sends_messages:
        job.warn(
            f"{output} counts or records through our host runtime, and cannot be launched "
            "without it; `instrument build` makes a whole program"
        )
    _write_device_code(unit, output)
    return table


def forget_architecture(module: ir.Module) -> None:
    """Drops the architecture that the module's compiler chose, since we decide it."""
    for function in module.functions:
        kept = [a for a in function.attributes if not a.startswith(_ARCHITECTURE)]
        if kept != function.attributes:
            function.attributes = kept


def _write_device_code(unit: Unit, output: Path) -> None:
    if output.suffix in IR_SUFFIXES:
        write_ir(unit.code[0].text, output)
        return
    if output.suffix != ".ptx":
        for each in unit.code:
            unit.job.platform.check_defined(ir.Module(each.text), unit.job, ())
    write_atomically(output, lowering.lower_to(output.suffix, unit.code, unit.job))


def write_ir(text: str, output: Path) -> None:
    write_atomically(output, llvm.bitcode(text) if output.suffix == ".bc" else text)
