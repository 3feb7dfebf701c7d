"""The steps of a build: compile, link device code, and link. See docs/linking.md."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instrument import ir
from instrument.pipeline import hooks_file
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.platforms.cuda import components, relocatable, units
from instrument.platforms.cuda import frontend as cuda
from instrument.platforms.cuda import lowering as nvidia
from instrument.platforms.cuda.gpu import present_gpu
from instrument.plugin import loading
from instrument.plugin.hooks import Hook
from instrument.plugin.tool import Pass, members
from instrument.support import cache, process
from instrument.support.errors import InstrumentError
from instrument.support.files import check_output, write_atomically
from instrument.toolchain import Toolchain, native
from instrument.toolchain.flags import SOURCE_SUFFIXES, Flags


@dataclass(frozen=True)
class Request:
    sources: Sequence[Path]
    flags: Flags = field(default_factory=Flags)
    """Objects and libraries are among its linker flags, in their order."""
    plugins: Sequence[Pass] = ()
    hooks: Path | None = None
    device: str = "gpu"
    archs: Sequence[str] = ()
    keep: Path | None = None
    results: Path | None = None
    """Where the executable puts its results, unless INSTRUMENT_RESULTS says otherwise."""
    is_shared: bool = False
    """Whether `build` makes a shared library."""
    precompiles_headers: bool = False


@dataclass(frozen=True)
class Built:
    tables: list[dict[str, Any]]
    messages: str
    dependencies: Sequence[Path] = ()
    """The files that were read, and some that would have been if they existed."""


def choose_archs(archs: Sequence[str], device: str) -> tuple[str, ...]:
    for arch in archs:
        nvidia.check_arch(arch)
    if archs:
        return tuple(dict.fromkeys(archs))[: 1 if device == "cpu" else None]
    gpu = present_gpu() if device == "gpu" else None
    if not gpu:
        return (nvidia.DEFAULT_ARCH,)
    # A GPU that is newer than our compilers runs the PTX of the newest architecture below it.
    usable = [number for number in nvidia.ARCHS if number <= nvidia.arch_number(gpu.arch)]
    if not usable:
        raise InstrumentError(f"the {gpu.name} ({gpu.arch}) is older than CUDA 13 supports")
    return (f"sm_{usable[-1]}",)


def compile_object(request: Request, output: Path) -> Built:
    """One source to an object that any linker can take: it carries the runtime and its tools."""
    (source,) = request.sources
    if request.hooks:
        raise InstrumentError("a hooks file cannot go into an object", "use `instrument build`")
    check_sources([source], request.flags.language)
    check_output(output, [source])
    steps = _Steps(request)
    steps.compile()
    write_atomically(output, native.merge(steps.objects))
    return steps.outcome()


def device_link(request: Request, output: Path) -> Built:
    """The object that the final link needs beside relocatable ones, as from nvcc's `-dlink`."""
    if request.sources:
        raise InstrumentError(
            f"a device link takes objects and archives, not {request.sources[0]}",
            "compile it first, with -dc",
        )
    check_output(output, [Path(each) for each in request.flags.linker])
    steps = _Steps(request)
    steps.link_device_code(output)
    write_atomically(
        output, native.merge(steps.objects or [native.assemble(steps.toolchain, "", {})])
    )
    return steps.outcome()


def build(request: Request, output: Path) -> Built:
    """Sources, objects and libraries to an executable or a shared library, by all three steps."""
    inputs = [*request.sources, *filter(None, [request.hooks])]
    files = [Path(each) for each in request.flags.linker if not each.startswith("-")]
    if request.sources or not files:
        check_sources(request.sources, request.flags.language)
    if request.hooks:
        check_sources([request.hooks])
    check_output(output, inputs + files)
    steps = _Steps(request)
    if inputs:
        steps.compile()
    steps.link_device_code(output)
    _link(steps.objects, request, steps.toolchain, output)
    built = steps.outcome()
    unused = [] if files else unused_tools(steps.recipe.plugins, built.tables)
    return dataclasses.replace(built, messages="".join([built.messages, *unused]))


class _Steps:
    """Collects the objects of one command."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.toolchain = Toolchain()
        self.recipe = Recipe(list(request.plugins), request.device, results=request.results)
        self._components: list[cache.Product] = []
        self._units: list[cache.Product] = []

    @property
    def objects(self) -> list[bytes]:
        fused = [unit.data.partition(b"\n")[2] for unit in self._units]
        return fused + [component.data for component in self._components]

    def outcome(self) -> Built:
        return Built(
            [json.loads(unit.data.partition(b"\n")[0]) for unit in self._units],
            "".join(each.messages for each in (*self._components, *self._units)),
            list(dict.fromkeys(file for unit in self._units for file in unit.dependencies)),
        )

    def compile(self) -> None:
        request, toolchain = self._request, self.toolchain
        toolchain.identity  # noqa: B018 - finds, or installs, everything before threads start
        archs = choose_archs(request.archs, request.device)
        inputs = [*request.sources, *filter(None, [request.hooks])]
        stems = [path.stem for path in inputs]
        jobs = [
            Job(
                path,
                toolchain,
                request.flags,
                archs,
                request.keep,
                _stem(stems, index),
                precompiles_headers=request.precompiles_headers,
            )
            for index, path in enumerate(inputs)
        ]
        with ThreadPoolExecutor(1) as background, ThreadPoolExecutor(os.cpu_count()) as pool:
            runtime = background.submit(components.runtime, toolchain, request.device)
            made = []
            if request.hooks:
                # First in the link, so that its variables are constructed first and destroyed last.
                plain, job = dataclasses.replace(self.recipe, plugins=[]), jobs.pop()
                self.recipe = with_hooks(self.recipe, job)
                made.append(pool.submit(units.compile_source, job, plain, is_hooks_file=True))
            tools = [pool.submit(components.tool, toolchain, each) for each in self.recipe.plugins]
            made += [pool.submit(units.compile_source, job, self.recipe) for job in jobs]
            self._components += filter(None, (future.result() for future in tools))
            self._units += (future.result() for future in made)
            self._components.append(cache.Product(runtime.result()))

    def link_device_code(self, output: Path) -> None:
        """The objects say what they were compiled for, so a link needs no options."""
        request = self._request
        inputs = relocatable.gather(self.objects, request.flags.linker)
        if not inputs.parts and not inputs.foreign:
            return
        recipe = self.recipe if self._units else _recipe_of(inputs.parts, self.recipe)
        relocatable.check_alike(inputs, recipe.device, list(map(loading.describe, recipe.plugins)))
        if inputs.parts:
            flags = relocatable.common_flags(inputs.parts)
            archs = relocatable.common_archs(inputs.parts)
            source = Path(inputs.parts[0].source)
        else:
            flags, archs, source = Flags(), choose_archs(request.archs, "gpu"), inputs.foreign[0]
        job = Job(source, self.toolchain, flags, archs, request.keep, f"{output.stem}.linked")
        self._units.append(units.link_device_code(job, recipe, inputs))
        if not inputs.parts and not self._components:
            self._components.append(cache.Product(components.runtime(self.toolchain, "gpu")))


def _recipe_of(parts: Sequence[relocatable.Part], given: Recipe) -> Recipe:
    if not parts:
        return dataclasses.replace(given, plugins=[])
    plugins = given.plugins or [loading.restore(each) for each in parts[0].tools]
    return Recipe(plugins, parts[0].device, results=given.results)


def check_sources(sources: Sequence[Path], language: str = "") -> None:
    if not sources:
        raise InstrumentError("no source file is given")
    for source in sources:
        if not source.is_file():
            raise InstrumentError(
                f"{source} is not a file" if source.exists() else f"there is no file {source}"
            )
        if (language or source.suffix) not in SOURCE_SUFFIXES:
            raise InstrumentError(
                f"{source} is not a source file that we know",
                f"name it {', '.join(SOURCE_SUFFIXES)}; for bitcode, use `instrument opt`",
            )


def _stem(stems: list[str], index: int) -> str:
    return stems[index] if stems.index(stems[index]) == index else f"{stems[index]}-{index}"


def unused_tools(plugins: Sequence[Pass], tables: list[dict[str, Any]]) -> list[str]:
    used = {name for table in tables for name in table["hooked"]}
    return [
        f"instrument: {plugin.name} found no sites to instrument\n"
        for plugin in plugins
        if members(plugin, Hook) and plugin.name not in used
    ]


def with_hooks(recipe: Recipe, job: Job) -> Recipe:
    if job.source.suffix != ".cu":
        raise InstrumentError(f"the hooks file {job.source} must be CUDA, named .cu")

    on_host, *on_devices = units.together(
        lambda: cuda.host_ir(job),
        *(functools.partial(cuda.device_ir, job, arch, for_tools=True) for arch in job.archs),
    )
    names = hooks_file.defined_hooks(
        job.source, {"device": ir.Module(on_devices[0].text), "host": ir.Module(on_host.text)}
    )
    texts = {arch: each.text for arch, each in zip(job.archs, on_devices, strict=True)}
    plugins = [*recipe.plugins, hooks_file.as_tool(names)]
    return Recipe(plugins, recipe.device, texts, on_host.text, names, recipe.results)


def _link(objects: Sequence[bytes], request: Request, toolchain: Toolchain, output: Path) -> None:
    # Our objects carry the CUDA runtime, and the CPU device stands in for the driver too.
    replaced = ("-lcudart", "-lcudart_static", *["-lcuda"] * (request.device == "cpu"))
    user_inputs = [each for each in request.flags.linker if each not in replaced]
    folders = [
        f"-L{each}{end}" for each in toolchain.cuda.library_directories for end in ("", "/stubs")
    ]
    with tempfile.TemporaryDirectory() as name:
        files = [Path(name, f"{index}.o") for index in range(len(objects))]
        for file, data in zip(files, objects, strict=True):
            file.write_bytes(data)
        program = Path(name, "program")
        command: list[str | Path] = [toolchain.host_compiler, *["-shared"] * request.is_shared]
        command += [*files, *user_inputs, *folders]
        if not objects:  # it may be that no input is ours
            command += ["-lcudart_static"]
        process.run_tool([*command, "-pthread", "-ldl", "-lrt", "-o", program], "linking")
        write_atomically(output, program.read_bytes(), executable=True)
