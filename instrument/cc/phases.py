"""Does what a command asks for."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import tempfile
from pathlib import Path

from instrument import platforms
from instrument.cc import nvcc_emulation, settings
from instrument.cc.arguments import QUERIES, Command
from instrument.cc.dependencies import make_rule
from instrument.pipeline.device import compile_device
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.request import Built, Request, check_sources
from instrument.platforms.cuda import build, frontend, lowering
from instrument.platforms.cuda.sdk import find_cuda
from instrument.plugin import loading
from instrument.support import console, process
from instrument.support.errors import InstrumentError
from instrument.support.files import check_output, make_folder, write_atomically
from instrument.toolchain.clang import find_clang
from instrument.toolchain.options import split_words

_HELP = """\
usage: instrument-cc [nvcc's, clang++'s or icpx's options] FILE...

Stands in for nvcc or clang++ in an existing build, and instruments what it compiles:

  INSTRUMENT_TOOLS=memcheck make NVCC=instrument-cc

With -fsycl it stands in for Intel's DPC++, and instruments SYCL device code as it links.

environment:
  INSTRUMENT_TOOLS   tools as for --tool, parted by commas or spaces; see `instrument tools`
  INSTRUMENT_DEVICE  gpu (the default), cpu or auto; or sycl, to give DPC++ every command
  INSTRUMENT_ARCH    architectures such as sm_90, in place of those that the build asks for
"""
_SUFFIXES = {"-c": ".o", "-ptx": ".ptx", "-cubin": ".cubin", "-fatbin": ".fatbin"}


def run(command: Command) -> int:
    if answer := _answer(command):
        print(answer, end="")
        return 0
    request = _request(command)
    if command.has("-v"):
        arch = build.choose_archs(request.archs, request.device)[0]
        console.relay(nvcc_emulation.verbose_lines(request.device, arch))
    if not command.sources and (not command.flags.linker or command.phase in _SUFFIXES):
        if command.has("-v"):
            return 0
        raise InstrumentError("no input file is given", "see instrument-cc --help")
    if command.phase == "-link":
        _link(command, request)
    elif command.phase == "-dlink":
        output = _output(command, "a_dlink.o")
        console.relay(build.device_link(request, output).messages)
    elif command.phase == "-lib":
        _archive(command, request)
    else:
        if len(command.sources) > 1 and command.has("-o", "-MF"):
            raise InstrumentError(f"with {command.phase}, -o and -MF need a single source")
        for source in command.sources:
            _translate(command, dataclasses.replace(request, sources=[source]))
    return 0


def _answer(command: Command) -> str:
    """Answers a question about the compiler itself, if the command is one."""
    if command.has("-h"):
        return _HELP
    if command.has("-V"):
        return nvcc_emulation.version(find_cuda())
    if command.has("-code-ls", "-arch-ls"):
        kind = "sm" if command.has("-code-ls") else "compute"
        return "".join(f"{kind}_{number}\n" for number in lowering.ARCHS)
    if queries := list(filter(command.has, QUERIES)):
        return process.run_tool([*find_clang().command, *queries], "asking clang").stdout
    return ""


def _request(command: Command) -> Request:
    specs, keep = [], None
    if not any(source.name in nvcc_emulation.PROBES for source in command.sources):
        specs = settings.tool_specs(os.environ.get("INSTRUMENT_TOOLS", ""))
        if command.phase in ("-c", "-link", "-lib") and any(map(Path.exists, command.sources)):
            settings.warn_if_no_tool_is_chosen()
        if command.has("-keep"):
            keep = Path(command.value("-keep-dir"))
            make_folder(keep)
    device = settings.device()
    return Request(
        command.sources,
        nvcc_emulation.without_toolkit(command.flags),
        loading.load_all(specs),
        device=device,
        archs=settings.archs(command.archs, device),
        keep=keep,
        is_shared=command.has("-shared"),
    )


def _output(command: Command, default: str) -> Path:
    return Path(command.value("-o") or Path(command.value("-odir"), default))


def _job(request: Request, device: str) -> Job:
    archs = build.choose_archs(request.archs, device)
    return Job(request.sources[0], platforms.find(device), request.flags, archs, request.keep)


def _link(command: Command, request: Request) -> None:
    cuda = find_cuda()
    folder = nvcc_emulation.toolkit(cuda, request.device) / "lib64"
    linker = [*request.flags.linker, f"-L{folder}", f"-L{folder / 'stubs'}"]
    if any(each.startswith(("-lcu", "-lnv", "-lnpp")) for each in linker):
        # The loader does not know where pip puts CUDA's libraries.
        linker += ["-Xlinker", f"-rpath={':'.join(map(str, cuda.library_directories))}"]
    request = dataclasses.replace(
        request, flags=dataclasses.replace(request.flags, linker=tuple(linker))
    )
    output = _output(command, "a.out")
    built = build.build(request, output)
    console.relay(built.messages)
    if request.sources:
        _write_rule(command, request, built, output)


def _archive(command: Command, request: Request) -> None:
    output = _output(command, "a.a")
    given = [Path(each) for each in request.flags.linker if each.endswith(".o")]
    check_output(output, [*request.sources, *given])
    with tempfile.TemporaryDirectory() as name:
        made = [Path(name, f"{n}-{source.stem}.o") for n, source in enumerate(request.sources)]
        for source, file in zip(request.sources, made, strict=True):
            alone = dataclasses.replace(request, sources=[source])
            console.relay(build.compile_object(alone, file).messages)
        archiver = [command.value("-arbin") or "ar", "qcs"]
        archiver += split_words(",".join(command.values("-Xarchive")), "-Xarchive", also_at=",")
        process.run_tool([*archiver, Path(name, "out.a"), *made, *given], "archiving")
        write_atomically(output, Path(name, "out.a").read_bytes())


def _translate(command: Command, request: Request) -> None:
    """Runs the phases that take one source at a time."""
    check_sources(request.sources)
    phase, stem = command.phase, request.sources[0].stem
    output = _output(command, stem + _SUFFIXES.get(phase, ".o"))
    if command.has("-o"):
        check_output(output, list(request.sources))
    if phase in _SUFFIXES:
        make = build.compile_object if phase == "-c" else functools.partial(_device_code, phase)
        built = make(request, output)
        console.relay(built.messages)
        _write_rule(command, request, built, output)
        return
    job = _job(request, request.device)
    if phase == "-fsyntax-only":
        console.relay(frontend.host_ir(job).messages)
        if frontend.is_cuda(job):
            console.relay(frontend.device_ir(job, job.archs[0], for_tools=False).messages)
        return
    translation = frontend.preprocess(job)
    console.relay(translation.messages)
    text, file = translation.text, command.value("-o")
    if phase != "-E":
        target = Path(command.value("-odir"), f"{stem}.o")
        text = make_rule(command, job, translation.dependencies, target)
        file = command.value("-MF") or file
    if file and file != "-":
        write_atomically(Path(file), text)
    else:
        sys.stdout.buffer.write(os.fsencode(text))


def _write_rule(command: Command, request: Request, built: Built, output: Path) -> None:
    if command.has("-MD", "-MMD"):
        rule = make_rule(command, _job(request, "cpu"), built.dependencies, output)
        write_atomically(Path(command.value("-MF") or output.with_suffix(".d")), rule)


def _device_code(phase: str, request: Request, output: Path) -> Built:
    """Writes code for a program to load through the driver, where no tool has its runtime."""
    job = _job(request, "gpu")
    if not frontend.is_cuda(job):
        raise InstrumentError(f"{job.source} is not CUDA, so it has no device code")
    if len(job.archs) > 1 and phase != "-fatbin":
        raise InstrumentError(f"{phase} takes one architecture, not {', '.join(job.archs)}")
    if request.plugins:
        job.warn(f"warning: {output} is not instrumented: tools cannot go into {phase} output")
    unit = compile_device(
        job,
        Recipe([], "gpu"),
        lambda arch: job.take(frontend.device_ir(job, arch, for_tools=False)),
    )
    write_atomically(output, lowering.lower_to(_SUFFIXES[phase], unit.code, job))
    return Built([], job.warnings, job.dependencies)
