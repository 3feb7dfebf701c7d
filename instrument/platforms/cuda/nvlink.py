"""Links a cubin with what we have no IR for: CUDA's device runtime, and code that nvcc built."""

from __future__ import annotations

import io
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from instrument import ir
from instrument.dialects import device_runtime
from instrument.pipeline.job import Job
from instrument.pipeline.unit import Foreign
from instrument.platforms.cuda.sdk import find_cuda
from instrument.support import process

DEVICE_RUNTIME = (
    device_runtime.PREFIX,
    "cudaGraph",
    "cudaCG",
    "cudaGetParameterBuffer",
    "cudaLaunchDevice",
)
"""The names of the functions in libcudadevrt.a start with these."""

_REGISTERS = re.compile(r"properties for '([^']+)'.*?used (\d+) registers", re.DOTALL)
_MODULE = re.compile(r"DEFINE_REGISTER_FUNC\((\w+)\)")
_NOT_FOREIGN = re.compile("_cuda_device_runtime_cu_|_ours_cubin$")


@dataclass(frozen=True)
class Linked:
    """This is a linked cubin, with its kernels' registers and the modules that nvcc built."""

    cubin: bytes
    registers: dict[str, int]
    foreign_modules: list[str]


def needs_device_runtime(module: ir.Module) -> bool:
    return any(f.is_declaration and f.name.startswith(DEVICE_RUNTIME) for f in module.functions)


def link(cubin: bytes, foreign: Sequence[Path], arch: str, job: Job) -> Linked:
    with tempfile.TemporaryDirectory() as name:
        ours, output, listing = (
            Path(name, each) for each in ("ours.cubin", "out.cubin", "modules")
        )
        ours.write_bytes(cubin)
        options = [
            "-v",
            *(["-g"] if job.flags.is_device_debuggable else []),
            f"--register-link-binaries={listing}",
        ]
        runtime = find_cuda().library_directory / "libcudadevrt.a"
        said = _run(arch, *options, ours, *foreign, runtime, "-o", output)
        job.messages.extend(line for line in said.splitlines(True) if "warning" in line)
        return Linked(
            output.read_bytes(),
            {kernel: int(count) for kernel, count in _REGISTERS.findall(said)},
            [
                each
                for each in _MODULE.findall(listing.read_text())
                if not _NOT_FOREIGN.search(each)
            ],
        )


def read_symbols(foreign: Sequence[Path], arch: str) -> Foreign:
    """Finds what code that nvcc built defines for the device, and what it needs from us."""
    from elftools.elf.elffile import ELFFile

    with tempfile.TemporaryDirectory() as name:
        output = Path(name, "out.cubin")
        _run(arch, "--relocatable-link", *foreign, "-o", output)
        table = ELFFile(io.BytesIO(output.read_bytes())).get_section_by_name(".symtab")
    symbols = list(table.iter_symbols())
    defined = {each.name for each in symbols if each["st_shndx"] != "SHN_UNDEF"}
    needed = {each.name for each in symbols if each["st_shndx"] == "SHN_UNDEF"}
    return Foreign("nvcc", defined, needed)


def _run(arch: str, *arguments: str | Path) -> str:
    nvlink = find_cuda().program("nvlink")
    command: process.Command = [nvlink, "-m64", f"--arch={arch}", "--cpu-arch=X86_64"]
    finished = process.run_tool([*command, *arguments], "linking device code")
    return finished.stderr + finished.stdout
