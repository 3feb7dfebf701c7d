"""Takes the steps of a build: compile, link device code, and link. See docs/linking.md."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from instrument import ir
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.request import Built, Request, check_sources, unused_tools
from instrument.platforms.cuda import components, frontend, hooks_file, lowering, relocatable, units
from instrument.platforms.cuda.gpu import present_gpu
from instrument.platforms.cuda.platform import cuda_platform
from instrument.plugin import loading
from instrument.support import cache, process
from instrument.support.errors import InstrumentError
from instrument.support.files import check_output, write_atomically
from instrument.toolchain import native
from instrument.toolchain.commands import Word
from instrument.toolchain.flags import Flags


def choose_archs(archs: Sequence[str], device: str) -> tuple[str, ...]:
    for arch in archs:
        lowering.check_arch(arch)
    if archs:
        return tuple(dict.fromkeys(archs))[: 1 if device == "cpu" else None]
    gpu = present_gpu() if device == "gpu" else None
    if not gpu:
        return (lowering.DEFAULT_ARCH,)
    # A GPU that is newer than our compilers runs the PTX of the newest architecture below it.
    usable = [number for number in lowering.ARCHS if number <= lowering.arch_number(gpu.arch)]
    if not usable:
        raise InstrumentError(f"the {gpu.name} ({gpu.arch}) is older than CUDA 13 supports")
    return (f"sm_{usable[-1]}",)


def compile_object(request: Request, output: Path) -> Built:
    """Makes an object that any linker can take: it carries the runtime and its tools."""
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
    """Makes the object that a final link needs beside relocatable ones, as `nvcc -dlink` does."""
    if request.sources:
        raise InstrumentError(
            f"a device link takes objects and archives, not {request.sources[0]}",
            "compile it first, with -dc",
        )
    check_output(output, [Path(each) for each in request.flags.linker])
    steps = _Steps(request)
    steps.link_device_code(output)
    write_atomically(output, native.merge(steps.objects or [native.assemble("")]))
    return steps.outcome()


def build(request: Request, output: Path) -> Built:
    """Makes an executable or a shared library from sources, objects and libraries."""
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
    words: list[Word] = ["-shared"] if request.is_shared else []
    words += [*steps.objects, *steps.platform.libraries(request.flags.linker)]
    if not steps.objects:  # it may be that no input is ours
        words.append("-lcudart_static")
    write_atomically(output, native.link(words).data, executable=True)
    built = steps.outcome()
    unused = "" if files else unused_tools(steps.recipe.plugins, built.tables)
    return dataclasses.replace(built, messages=built.messages + unused)


class _Steps:
    """Collects the objects of one command."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.platform = cuda_platform(request.device)
        self.recipe = Recipe(list(request.plugins), request.device, results=request.results)
        self._components: list[cache.Product] = []
        self._units: list[units.FusedObject] = []

    @property
    def objects(self) -> list[bytes]:
        return [each.data for each in self._units] + [each.data for each in self._components]

    def outcome(self) -> Built:
        return Built(
            [unit.table for unit in self._units],
            "".join(
                [each.messages for each in self._components] + [u.messages for u in self._units]
            ),
            list(dict.fromkeys(file for unit in self._units for file in unit.dependencies)),
            f"the {self._request.device.upper()}",
        )

    def compile(self) -> None:
        request = self._request
        self.platform.identity()  # finds, or installs, everything before threads start
        archs = choose_archs(request.archs, request.device)
        inputs = [*request.sources, *filter(None, [request.hooks])]
        stems = [path.stem for path in inputs]
        jobs = [
            Job(
                path,
                self.platform,
                request.flags,
                archs,
                request.keep,
                _stem(stems, index),
                precompiles_headers=request.precompiles_headers,
            )
            for index, path in enumerate(inputs)
        ]
        with ThreadPoolExecutor(1) as background, ThreadPoolExecutor(os.cpu_count()) as pool:
            runtime = background.submit(components.runtime, self.platform)
            made = []
            if request.hooks:
                # First in the link, so that its variables are constructed first and destroyed last.
                plain, job = dataclasses.replace(self.recipe, plugins=[]), jobs.pop()
                self.recipe = with_hooks(self.recipe, job)
                made.append(pool.submit(units.compile_source, job, plain, is_hooks_file=True))
            tools = [pool.submit(components.tool, each) for each in self.recipe.plugins]
            made += [pool.submit(units.compile_source, job, self.recipe) for job in jobs]
            self._components += filter(None, (future.result() for future in tools))
            self._units += (future.result() for future in made)
            self._components.append(cache.Product(runtime.result()))

    def link_device_code(self, output: Path) -> None:
        """Links any relocatable device code.

        The objects say what they were compiled for, so a link needs no options.
        """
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
        platform = cuda_platform(recipe.device)
        job = Job(source, platform, flags, archs, request.keep, f"{output.stem}.linked")
        self._units.append(units.link_device_code(job, recipe, inputs))
        if not inputs.parts and not self._components:
            self._components.append(cache.Product(components.runtime(platform)))


def _recipe_of(parts: Sequence[relocatable.Part], given: Recipe) -> Recipe:
    if not parts:
        return dataclasses.replace(given, plugins=[])
    plugins = given.plugins or [loading.restore(each) for each in parts[0].tools]
    return Recipe(plugins, parts[0].device, results=given.results)


def _stem(stems: list[str], index: int) -> str:
    return stems[index] if stems.index(stems[index]) == index else f"{stems[index]}-{index}"


def with_hooks(recipe: Recipe, job: Job) -> Recipe:
    if job.source.suffix != ".cu":
        raise InstrumentError(f"the hooks file {job.source} must be CUDA, named .cu")

    on_host, *on_devices = process.together(
        lambda: frontend.host_ir(job),
        *(functools.partial(frontend.device_ir, job, arch, for_tools=True) for arch in job.archs),
    )
    names = hooks_file.defined_hooks(
        job.source, {"device": ir.Module(on_devices[0].text), "host": ir.Module(on_host.text)}
    )
    texts = {arch: each.text for arch, each in zip(job.archs, on_devices, strict=True)}
    plugins = [*recipe.plugins, hooks_file.as_tool(names)]
    return Recipe(plugins, recipe.device, texts, on_host.text, names, recipe.results)
