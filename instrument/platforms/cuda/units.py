"""A unit is an object with a site table: one source, or the result of a device link."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from instrument.ir import llvm
from instrument.pipeline.device import DeviceBuild
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.table import Table
from instrument.pipeline.target import DeviceCode
from instrument.platforms import target_for
from instrument.platforms.cuda import frontend as cuda
from instrument.platforms.cuda import host, registration, relocatable
from instrument.platforms.cuda import lowering as nvidia
from instrument.plugin import loading
from instrument.support import cache
from instrument.toolchain import native

_Result = TypeVar("_Result")


def together(*tasks: Callable[[], _Result]) -> list[_Result]:
    with ThreadPoolExecutor(len(tasks)) as pool:
        return [future.result() for future in [pool.submit(task) for task in tasks]]


def compile_source(job: Job, recipe: Recipe, *, is_hooks_file: bool = False) -> cache.Product:
    """One source's site table, a newline, and its object."""
    is_relocatable = job.flags.relocatable and job.is_cuda and not is_hooks_file
    identity = job.identity if is_relocatable else ""
    if identity:
        job = job.as_relocatable()

    def make(table: Table, dependencies: list[Path]) -> list[bytes]:
        table.is_hooks_file = is_hooks_file
        sides = [lambda: _host_object(job, recipe, table, dependencies, identity)]
        if identity:
            sides.insert(0, lambda: _kept_device_code(job, recipe, dependencies, identity))
        elif job.is_cuda:
            sides.insert(0, lambda: _device_object(job, recipe, table, dependencies))
        return together(*sides)

    return _unit(job, recipe, make, is_hooks_file)


def link_device_code(job: Job, recipe: Recipe, inputs: relocatable.Inputs) -> cache.Product:
    """As `compile_source`, for the device code of many relocatable objects."""
    target = target_for(recipe.device)
    foreign_modules: list[str] = []

    def make(table: Table, dependencies: list[Path]) -> list[bytes]:
        code = [
            _instrument(
                DeviceBuild(job, recipe, arch, table, inputs.foreign),
                functools.partial(relocatable.merge, inputs.parts, arch),
                dependencies,
            )
            for arch in job.archs
        ]
        dependencies += inputs.foreign
        packaged = target.package(code, registration.DEVICE_CODE, job)
        foreign_modules.extend(packaged.foreign_modules)
        taken = relocatable.encode(dataclasses.replace(part, code={}) for part in inputs.parts)
        return [packaged.object, _hold(job, taken)]

    def describe_link() -> str:
        symbols = [relocatable.link_symbol(part.identity) for part in inputs.parts]
        return registration.device_link_assembly(symbols, foreign_modules)

    return _unit(job, recipe, make, inputs, describe_link)


def _unit(
    job: Job,
    recipe: Recipe,
    make_objects: Callable[[Table, list[Path]], list[bytes]],
    variant: object,
    more_assembly: Callable[[], str] = str,
) -> cache.Product:
    identities = [loading.identify(plugin) for plugin in recipe.plugins]
    tools = [loading.describe(plugin) for plugin in recipe.plugins]
    results = os.fsencode(recipe.results.absolute()) if recipe.results else b""
    key = cache.digest(
        *(job.toolchain.identity, os.getcwd(), job.source, job.archs, cuda.search_paths()),
        dataclasses.replace(job.flags, linker=()),
        *(recipe.device, identities, tools, recipe.hooks_ir, recipe.hook_names, results, variant),
    )

    def make() -> cache.Product:
        table = Table(job, recipe.device, tools)
        dependencies: list[Path] = []
        objects = make_objects(table, dependencies)
        encoded = table.encode()
        job.keep("sites.json", encoded)
        assembly = registration.unit_assembly(len(encoded), results, table.is_hooks_file)
        assembly += more_assembly()
        objects.append(native.assemble(job.toolchain, assembly, {"table": encoded}))
        fused = native.merge(objects, registration.PRIVATE_SYMBOLS)
        job.keep("o", fused)
        messages = "".join(dict.fromkeys(job.messages))
        return cache.Product(encoded + b"\n" + fused, dependencies, messages)

    return cache.obtain(key, make, fresh=None in identities or bool(job.keep_directory))


def _instrument(
    stage: DeviceBuild, translate: Callable[[], str], dependencies: list[Path]
) -> DeviceCode:
    llvm.warm_up(nvidia.LLVM_OPTIONS)
    with ThreadPoolExecutor(1) as pool:
        hooks = pool.submit(stage.compile_hooks)
        text = translate()
        hooks.result()
    code = stage.run(text)
    dependencies += stage.dependencies
    return code


def _translate(job: Job, recipe: Recipe, arch: str, dependencies: list[Path]) -> str:
    translation = cuda.device_ir(job, arch, for_tools=bool(recipe.plugins_for("device")))
    job.messages.append(translation.messages)
    dependencies += translation.dependencies
    return translation.text


def _device_object(job: Job, recipe: Recipe, table: Table, dependencies: list[Path]) -> bytes:
    code = [
        _instrument(
            DeviceBuild(job, recipe, arch, table),
            functools.partial(_translate, job, recipe, arch, dependencies),
            dependencies,
        )
        for arch in job.archs
    ]
    return target_for(recipe.device).package(code, registration.DEVICE_CODE, job).object


def _kept_device_code(job: Job, recipe: Recipe, dependencies: list[Path], identity: str) -> bytes:
    part = relocatable.Part(
        identity,
        str(job.source),
        recipe.device,
        [loading.describe(plugin) for plugin in recipe.plugins],
        relocatable.store_flags(job.flags),
        {arch: _translate(job, recipe, arch, dependencies) for arch in job.archs},
    )
    return _hold(job, relocatable.encode([part]))


def _hold(job: Job, record: bytes) -> bytes:
    """An object with a section that the final link leaves out."""
    assembly = f'.section {relocatable.SECTION},"e",@progbits\n.incbin "record"'
    return native.assemble(job.toolchain, assembly, {"record": record})


def _host_object(
    job: Job, recipe: Recipe, table: Table, dependencies: list[Path], identity: str
) -> bytes:
    translation = cuda.host_ir(job)
    job.messages.append(translation.messages)
    dependencies += translation.dependencies
    link = relocatable.link_symbol(identity) if identity else None
    return cuda.host_object(job, host.instrument_host(translation.text, job, recipe, table, link))
