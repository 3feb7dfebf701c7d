"""Makes the object of one source, or of a device link: host code, device code and site table."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instrument.pipeline.device import compile_device
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.table import Table
from instrument.platforms.cuda import frontend, host, registration, relocatable
from instrument.platforms.cuda.platform import cuda_platform
from instrument.plugin import loading
from instrument.support import cache
from instrument.support.process import together
from instrument.toolchain import native


@dataclass(frozen=True)
class FusedObject:
    """This is a native object that registers itself and its site table with the runtime."""

    data: bytes
    table: dict[str, Any]
    messages: str
    dependencies: Iterable[Path]


def compile_source(job: Job, recipe: Recipe, *, is_hooks_file: bool = False) -> FusedObject:
    is_cuda = frontend.is_cuda(job)
    identity = job.identity if job.flags.relocatable and is_cuda and not is_hooks_file else ""
    if identity:
        job = frontend.as_relocatable(job)

    def translate(arch: str) -> str:
        return job.take(frontend.device_ir(job, arch, for_tools=bool(recipe.plugins_for("device"))))

    def device_side(table: Table) -> bytes:
        if not identity:
            unit = compile_device(job, recipe, translate, table)
            return cuda_platform(recipe.device).package(unit)[0]
        code = {arch: translate(arch) for arch in job.archs}
        flags = relocatable.store_flags(job.flags)
        part = relocatable.Part(identity, str(job.source), recipe.device, table.tools, flags, code)
        return _hold([part])

    def host_side(table: Table) -> bytes:
        link = relocatable.link_symbol(identity) if identity else None
        return host.compile_host(job.take(frontend.host_ir(job)), job, recipe, table, link)

    def make(table: Table) -> tuple[list[bytes], str]:
        table.is_hooks_file = is_hooks_file
        sides = [device_side, host_side] if is_cuda else [host_side]
        return together(*(functools.partial(side, table) for side in sides)), ""

    return fuse(job, recipe, make, is_hooks_file)


def link_device_code(job: Job, recipe: Recipe, inputs: relocatable.Inputs) -> FusedObject:
    """Instruments the device code of many relocatable objects as one module."""
    if all(part.is_from_first_release for part in inputs.parts):
        recipe = dataclasses.replace(recipe, numbers_senders=False)  # they carry its runtime

    def make(table: Table) -> tuple[list[bytes], str]:
        merged = functools.partial(relocatable.merge, inputs.parts)
        unit = compile_device(job, recipe, merged, table, foreign=inputs.foreign)
        job.dependencies.extend(inputs.foreign)
        code, foreign_modules = cuda_platform(recipe.device).package(unit)
        taken = _hold([dataclasses.replace(part, code={}) for part in inputs.parts])
        symbols = [relocatable.link_symbol(part.identity) for part in inputs.parts]
        return [code, taken], registration.device_link_assembly(symbols, foreign_modules)

    return fuse(job, recipe, make, inputs)


def fuse(
    job: Job,
    recipe: Recipe,
    make_parts: Callable[[Table], tuple[list[bytes], str]],
    variant: object,
) -> FusedObject:
    """Returns the fused object, from the cache if it can.

    `make_parts` gives the objects to be fused, and assembly that extends the unit's record.
    """
    identities = [loading.identify(plugin) for plugin in recipe.plugins]
    table = Table(job, recipe.plugins)
    key = cache.digest(
        *(job.platform.identity(), os.getcwd(), job.source, job.archs, frontend.search_paths()),
        *(dataclasses.replace(job.flags, linker=()), recipe.device, identities, table.tools),
        *(recipe.hooks_ir, recipe.hook_names, recipe.results_path, variant),
    )

    def make() -> cache.Product:
        objects, more_assembly = make_parts(table)
        encoded = table.encode()
        job.keep("sites.json", encoded)
        record = registration.unit_object(
            encoded, recipe.results_path, table.is_hooks_file, more_assembly
        )
        private = (f"--localize-symbol={symbol}" for symbol in registration.PRIVATE_SYMBOLS)
        fused = native.objcopy(native.merge([*objects, record]), private)
        job.keep("o", fused)
        return cache.Product(encoded + b"\n" + fused, job.dependencies, job.warnings)

    product = cache.obtain(key, make, fresh=None in identities or bool(job.keep_directory))
    encoded, _, data = product.data.partition(b"\n")
    return FusedObject(data, json.loads(encoded), product.messages, product.dependencies)


def _hold(parts: Sequence[relocatable.Part]) -> bytes:
    """Makes an object with a section that the final link leaves out."""
    assembly = f'.section {relocatable.SECTION},"e",@progbits\n.incbin "record"'
    return native.assemble(assembly, {"record": relocatable.encode(parts)})
