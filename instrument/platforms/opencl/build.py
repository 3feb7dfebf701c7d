"""Builds OpenCL C into SPIR-V, a library that loads it, or a program. See docs/opencl.md."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

from instrument import ir
from instrument.dialects import group_copies
from instrument.ir import llvm
from instrument.pipeline.device import compile_device
from instrument.pipeline.job import Job
from instrument.pipeline.request import Built, Request, check_sources
from instrument.pipeline.table import Table
from instrument.platforms.opencl import frontend, lowering
from instrument.platforms.opencl.platform import OpenClPlatform
from instrument.platforms.opencl.sdk import Device, find_device
from instrument.platforms.portable import library_header, packaging
from instrument.support import process
from instrument.support.errors import InstrumentError
from instrument.support.files import check_output, write_atomically
from instrument.toolchain import RUNTIME, native
from instrument.toolchain.commands import Word

_FUNCTIONS = ("program", "origin")
_ARGUMENT_KINDS: dict[ir.Type, str] = {  # as runtime/opencl/library.cpp reads them
    ir.PointerType(1): "b",
    ir.PointerType(2): "b",
    ir.PointerType(3): "l",
}
_HEADER = """{mark}
#pragma once

#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 300
#endif
#include <CL/cl.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* The program, built for one device; null on failure. Release it with clReleaseProgram.
 * Link this library ahead of -lOpenCL, and use the kernels as you would any others:
{kernels}
 */
cl_program {name}_program(cl_context context, cl_device_id device, cl_int* error);

/* What such a program was made from: "binary", or on another device or driver, "SPIR-V". */
const char* {name}_origin(cl_program program);

#ifdef __cplusplus
}}
#endif
"""


class Kernels:
    """This is the instrumented SPIR-V of some sources, and the host code that goes with it."""

    def __init__(self, request: Request, sources: Sequence[Path]) -> None:
        platform = OpenClPlatform()
        self.job = Job(sources[0], platform, request.flags, (lowering.ARCH,), request.keep)
        self.recipe = platform.recipe(request.plugins, request.results)
        self.module = ir.Module(self._translate(sources))
        """No tool has run on this."""
        if not self.module.kernels:
            raise InstrumentError(f"{', '.join(map(str, sources))} has no kernel")
        group_copies.define(self.module)  # even with no tools, as LLVM's SPIR-V mistypes them
        # Reports load the tools that were asked for, and not those that stand in for them.
        table = Table(self.job, request.plugins)
        self.unit = compile_device(self.job, self.recipe, lambda _: str(self.module), table)
        self.spirv = self.unit.lower()

    def _translate(self, sources: Sequence[Path]) -> str:
        jobs = (dataclasses.replace(self.job, source=source) for source in sources)
        texts = [self.job.take(frontend.device_ir(job)) for job in jobs]
        try:
            return llvm.link(texts[0], texts[1:], only_needed=False)
        except llvm.LLVMError as error:
            raise InstrumentError(f"linking the kernels' sources failed: {error.cause}") from None

    def objects(self, device: Device) -> list[bytes]:
        plugins, more = self.recipe.plugins, [RUNTIME / "opencl" / "library.cpp"]
        kernels = (
            f"{kernel.name}.{''.join(_ARGUMENT_KINDS.get(p.type, 'v') for p in kernel.parameters)}"
            for kernel in self.module.kernels
            if self.recipe.plugins_for("device")
        )
        runtime, (binary,) = process.together(
            lambda: packaging.runtime_objects(plugins, more),
            lambda: [device.compile(self.spirv, self.job.source)],
        )
        self.job.keep("binary", binary)
        data = {"spirv": self.spirv, "binary": binary, "kernels": " ".join(kernels).encode()}
        data["device"] = device.identity
        return [packaging.data_object(self.unit, self.recipe, data), *runtime]

    def library(self, name: str, device: Device) -> bytes:
        exported = ["cl*", *(f"{name}_{each}" for each in _FUNCTIONS)]
        flags = [*_aliases(name), "-Wl,-Bsymbolic-functions"]
        return packaging.link_library(self.objects(device), exported, flags)

    def header(self, name: str) -> str:
        lines = []
        for kernel in self.module.kernels:
            listed = ", ".join(map(str, frontend.arguments_of(kernel)))
            lines.append(f" *   {kernel.name}({listed})".replace("*/", "* /"))
        return _HEADER.format(mark=library_header.MARK, name=name, kernels="\n".join(lines))

    def outcome(self, device: Device | None = None) -> Built:
        return packaging.outcome(self.unit, self.recipe, str(device or "OpenCL"))


def build(request: Request, output: Path) -> Built:
    sources = [each for each in request.sources if each.suffix == frontend.SUFFIX]
    hosts = [each for each in request.sources if each not in sources]
    _check(request, sources, hosts, output)
    if not request.is_shared and not hosts:
        kernels = Kernels(request, sources)
        packaging.encoded_table(kernels.unit)
        write_atomically(output, kernels.spirv)
        return kernels.outcome()
    header = library_header.place(output) if request.is_shared else sources[0].with_suffix(".h")
    name = library_header.prefix(header)
    kernels = Kernels(request, sources)
    device = find_device(request.device_name, only_cpu=request.device == "cpu")
    if request.is_shared:
        library = kernels.library(name, device)
        write_atomically(header, kernels.header(name))
        write_atomically(output, library, executable=True)
    else:
        write_atomically(output, _program(kernels, hosts, header.name, device), executable=True)
    return kernels.outcome(device)


def _check(request: Request, sources: list[Path], hosts: list[Path], output: Path) -> None:
    check_sources(sources, ".c")
    if hosts:
        check_sources(hosts)
    check_output(output, list(request.sources))
    if request.hooks:
        raise InstrumentError(
            "a hooks file works only on CUDA", "write a tool: see docs/plugins.md"
        )
    if other := next((arch for arch in request.archs if arch != lowering.ARCH), None):
        raise InstrumentError(
            f"OpenCL C cannot be built for {other}",
            "leave --arch out for SPIR-V, or name an AMD GPU such as gfx942",
        )
    if cuda := next((each for each in hosts if each.suffix == ".cu"), None):
        raise InstrumentError(f"{cuda} is CUDA, and cannot be built together with OpenCL C")
    is_spirv = output.suffix == ".spv"
    if hosts and (request.is_shared or is_spirv):
        raise InstrumentError(f"{hosts[0]} is host code, which {output} cannot hold")
    if not hosts and is_spirv == request.is_shared:
        raise InstrumentError(
            f"cannot tell what to write to {output}",
            "end its name with .spv for SPIR-V, pass --shared for a library, "
            "or add the host's sources for a program",
        )
    if not hosts and (unused := request.flags.linker):
        raise InstrumentError(f"{unused[0]} is for a host program, and none is being linked")


def _aliases(name: str) -> list[str]:
    return [f"-Wl,--defsym={name}_{each}=__instrument_{each}" for each in _FUNCTIONS]


def _program(kernels: Kernels, hosts: Sequence[Path], header: str, device: Device) -> bytes:
    """Builds a whole program. The host's sources include the header, and are not instrumented."""
    flags, name = kernels.job.flags, library_header.prefix(Path(header))
    shared = [each for each in flags.compiler if not each.startswith("-cl-")]
    options = [f"-O{flags.host_level}", *(["-g"] if flags.debug else []), *shared, *flags.host]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, header).write_text(kernels.header(name))
        inputs: list[Word] = [f"-I{scratch}", *options]
        for host in hosts:
            inputs += ["-xc" if host.suffix == ".c" else "-xc++", host]
        inputs += ["-xnone", *kernels.objects(device)]
        # OpenCL's calls are exported, so that those of the program's libraries are seen too.
        inputs += ["-Wl,--gc-sections,--export-dynamic-symbol=cl*", *_aliases(name)]
        inputs += [each for each in flags.linker if each != "-lOpenCL"]
        program = native.link([*inputs, *device.host_flags()], what="building the host program")
    kernels.job.messages.append(program.messages)
    return program.data
