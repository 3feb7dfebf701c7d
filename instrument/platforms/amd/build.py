"""Builds AMD code objects, and the library that binds their state. See docs/amd.md."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from instrument import ir
from instrument.binary import bundle
from instrument.pipeline.device import compile_device
from instrument.pipeline.job import Job
from instrument.pipeline.request import Built, Request, check_sources
from instrument.pipeline.table import Table
from instrument.platforms.amd import frontend, lowering
from instrument.platforms.amd.library import Library
from instrument.platforms.amd.platform import AmdPlatform, describe_to_host
from instrument.platforms.opencl import frontend as opencl
from instrument.platforms.portable import packaging
from instrument.plugin import loading
from instrument.support import cache
from instrument.support.errors import InstrumentError
from instrument.support.files import check_output, write_atomically
from instrument.toolchain import RUNTIME
from instrument.toolchain.flags import Flags

_FIXED = re.compile(r"-m(cpu|arch|code-object-version|(no-)?(wavefrontsize|xnack))")


def build(request: Request, output: Path) -> Built:
    """Writes a code object; for several architectures, a bundle of them; or a shared library."""
    archs = tuple(dict.fromkeys(request.archs)) or (lowering.DEFAULT_ARCH,)
    for arch in archs:
        lowering.check_arch(arch)
    source, flags = _only_source(request), _device_flags(request.flags)
    check_output(output, [source])
    if output.suffix in (".spv", ".so") and not request.is_shared:
        raise InstrumentError(
            f"{output} would be an AMD code object", "end it with .hsaco, or pass --shared"
        )
    library = Library(output) if request.is_shared else None
    platform = AmdPlatform()
    recipe = platform.recipe(request.plugins, request.results)  # before anything is downloaded
    job = frontend.with_headers(Job(source, platform, flags, archs, request.keep))
    # Code objects and a library go together only if they agree on the tools and the buffer.
    layout = cache.digest_file(RUNTIME / "include" / "instrument" / "buffer_layout.h")
    agreement = cache.digest([*map(loading.describe, request.plugins)], layout).encode()

    def translate(arch: str) -> str:
        return job.take(frontend.device_ir(job, arch))

    # Each has its own table, since sites and counters may differ between architectures.
    units, code = [], {}
    for arch in archs:
        table = Table(job, request.plugins)
        units.append(unit := compile_device(replace(job, archs=(arch,)), recipe, translate, table))
        module = ir.Module(unit.code[0].text)
        if not module.kernels:
            raise InstrumentError(f"{source} has no kernel")
        if request.plugins or library:
            describe_to_host(module, packaging.encoded_table(unit), agreement)
        code[arch] = platform.lower([replace(unit.code[0], text=str(module))], job)

    if library:
        library.write(recipe, bundle.make(code), agreement)
    else:
        write_atomically(output, bundle.make(code) if len(archs) > 1 else code[archs[0]])
    return packaging.outcome(units[0], recipe, "AMD GPUs")


def _only_source(request: Request) -> Path:
    if request.device_name:
        raise InstrumentError("--opencl-device has no effect on code for AMD GPUs")
    if request.hooks:
        raise InstrumentError("a hooks file works only with CUDA", "write the hooks as a tool")
    if request.device == "cpu":
        raise InstrumentError("the CPU device runs only CUDA", "leave out --device")
    if request.results and not request.is_shared:
        raise InstrumentError("a code object cannot hold --results", "give it with --shared")
    if len(request.sources) != 1:
        raise InstrumentError("an AMD code object is built from one source", "#include the others")
    (source,) = request.sources
    check_sources([source], ".c")
    if source.suffix not in (frontend.HIP_SUFFIX, opencl.SUFFIX):
        raise InstrumentError(
            f"{source} is not a source that can be built for AMD GPUs",
            "name HIP device code .hip, and OpenCL C .cl",
        )
    return source


def _device_flags(flags: Flags) -> Flags:
    """Returns the flags for the device.

    There is no host side, so the `-m` flags are the device's.
    """
    others = [*flags.linker, *(f"-Xptxas={each}" for each in flags.ptxas)]
    if flags.relocatable:
        others.append("-fgpu-rdc")
    others += (flag for flag in flags.host if _FIXED.match(flag) or not flag.startswith("-m"))
    if others:
        raise InstrumentError(f"{others[0]} cannot go into an AMD code object", "leave it out")
    # There are only ever line tables, so there are no variables to keep for a debugger.
    device, level = (*flags.device, *flags.host), flags.device_level
    return replace(flags, host=(), device=device, debug=False, own_device_level=level)
