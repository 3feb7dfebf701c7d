"""Builds AMD code objects, and the library that binds their state. See docs/amd.md."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from instrument import ir
from instrument.binary import bundle
from instrument.pipeline.job import Job
from instrument.platforms.amd import frontend as amd
from instrument.platforms.amd import library as amd_library
from instrument.platforms.amd import lowering as amdgpu
from instrument.platforms.amd import platform as amd_backend
from instrument.platforms.cuda.build import Built, Request, unused_tools
from instrument.platforms.opencl import frontend as opencl
from instrument.platforms.portable.build import PortableBuild
from instrument.plugin import loading
from instrument.support import cache
from instrument.support.errors import InstrumentError
from instrument.support.files import check_output, write_atomically
from instrument.toolchain import RUNTIME, Toolchain
from instrument.toolchain.flags import Flags

_FIXED = re.compile(r"-m(cpu|arch|code-object-version|(no-)?(wavefrontsize|xnack))")


def build(request: Request, output: Path) -> Built:
    """A code object; for several architectures, a bundle of them; or a shared library."""
    archs = tuple(dict.fromkeys(request.archs)) or (amdgpu.DEFAULT_ARCH,)
    for arch in archs:
        amdgpu.check_arch(arch)
    source, flags = _only_source(request), _device_flags(request.flags)
    check_output(output, [source])
    if output.suffix in (".spv", ".so") and not request.is_shared:
        raise InstrumentError(
            f"{output} would be an AMD code object", "end it with .hsaco, or pass --shared"
        )
    library = amd_library.Library(output) if request.is_shared else None
    for plugin in request.plugins:  # before anything is downloaded
        plugin.for_device("amd")
    job = amd.with_headers(Job(source, Toolchain(), flags, archs, request.keep))
    # Code objects and a library go together only if they agree on the tools and the buffer.
    layout = cache.digest_file(RUNTIME / "include" / "instrument" / "buffer_layout.h")
    recipe = cache.digest([*map(loading.describe, request.plugins)], layout).encode()

    # Each has its own table, since sites and counters may differ between architectures.
    builds = {
        a: PortableBuild(job, request.plugins, "amd", amd_backend.AmdBackend()) for a in archs
    }
    code = {}
    for arch, each in builds.items():
        translation = amd.device_ir(job, arch)
        job.messages.append(translation.messages)
        module = ir.Module(each.instrument(translation.text, arch))
        if not module.kernels:
            raise InstrumentError(f"{source} has no kernel")
        if request.plugins or library:
            amd_backend.describe_to_host(module, each.encode_table(), recipe)
        code[arch] = amdgpu.lower(module, job, arch)

    first = builds[archs[0]]
    if library:
        library.write(job, first.recipe.plugins, bundle.make(code), recipe, request.results)
    else:
        write_atomically(output, bundle.make(code) if len(archs) > 1 else code[archs[0]])
    messages = [*job.messages, *unused_tools(first.recipe.plugins, first.tables)]
    return Built(first.tables, "".join(dict.fromkeys(messages)))


def _only_source(request: Request) -> Path:
    if request.hooks:
        raise InstrumentError("a hooks file works only with CUDA", "write the hooks as a tool")
    if request.device == "cpu":
        raise InstrumentError("the CPU device runs only CUDA", "leave out --device")
    if request.results and not request.is_shared:
        raise InstrumentError("a code object cannot hold --results", "give it with --shared")
    if len(request.sources) != 1:
        raise InstrumentError("an AMD code object is built from one source", "#include the others")
    (source,) = request.sources
    if not source.is_file():
        raise InstrumentError(
            f"{source} is not a file" if source.exists() else f"there is no file {source}"
        )
    if source.suffix not in (amd.HIP_SUFFIX, opencl.SUFFIX):
        raise InstrumentError(
            f"{source} is not a source that can be built for AMD GPUs",
            "name HIP device code .hip, and OpenCL C .cl",
        )
    return source


def _device_flags(flags: Flags) -> Flags:
    """There is no host side, so the `-m` flags are the device's."""
    others = [*flags.linker, *(f"-Xptxas={each}" for each in flags.ptxas)]
    others += ["-fgpu-rdc"] * flags.relocatable
    others += (flag for flag in flags.host if _FIXED.match(flag) or not flag.startswith("-m"))
    if others:
        raise InstrumentError(f"{others[0]} cannot go into an AMD code object", "leave it out")
    # There are only ever line tables, so there are no variables to keep for a debugger.
    device, level = (*flags.device, *flags.host), flags.device_level
    return replace(flags, host=(), device=device, debug=False, own_device_level=level)
