"""Translates OpenCL C, through clang."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from instrument import ir
from instrument.ir.values import unquote
from instrument.pipeline.job import Job, Translation
from instrument.platforms.cuda.frontend import translate_source

SUFFIX = ".cl"
_BODY_PREFIX = "__clang_ocl_kern_imp_"
_QUALIFIERS = {"i32 1": "global ", "i32 2": "constant ", "i32 3": "local "}


@dataclass(frozen=True)
class Argument:
    """This is a kernel's argument, as its source declares it."""

    name: str
    type: str
    """This is a type such as `global float*`."""
    base_type: str
    """This is a type such as `float*`, with no typedef."""
    is_const: bool

    def __str__(self) -> str:
        says_const = self.is_const and not self.type.startswith("constant ")
        return f"{'const ' if says_const else ''}{self.type} {self.name}"


def arguments_of(kernel: ir.Function) -> list[Argument]:
    lists = dict(word.split() for word in kernel.signature.suffix if word[0] == "!")
    spaces, *columns = (
        kernel.module.metadata[lists[f"!kernel_arg_{what}"]].items
        for what in ("addr_space", "name", "type", "base_type", "type_qual")
    )
    rows = zip(*([unquote(item).decode() for item in column] for column in columns), strict=True)
    return [
        Argument(name, _qualified(type, space), base, "const" in words)
        for space, (name, type, base, words) in zip(spaces, rows, strict=True)
    ]


def _qualified(type: str, space: str) -> str:
    return _QUALIFIERS.get(space, "") + type if "*" in type else type


def device_ir(job: Job, target: Sequence[str] = ("--target=spirv64",)) -> Translation:
    # Above -O0, clang marks as noinline only what the user did.
    options = ["-xcl", *target, "-O2", "-gline-tables-only", "-cl-kernel-arg-info"]
    options.append("-Wno-unused-command-line-argument")
    # -std is for the host's sources; OpenCL C has -cl-std.
    options += [flag for flag in job.flags.compiler if not flag.startswith("-std=")]
    options += [*job.flags.device, f"-fdebug-compilation-dir={os.getcwd()}"]
    translation = translate_source(job, options, str(job.source))
    module = ir.Module(translation.text)
    for kernel in module.kernels:
        _take_over_body(kernel)
    return replace(translation, text=str(module))


def _take_over_body(kernel: ir.Function) -> None:
    """Moves a kernel's real body into it.

    clang's kernel only calls its real body, which would add a frame, and copy its structs.
    """
    module = kernel.module
    body = module.function(_BODY_PREFIX + kernel.name)
    if not body or body.is_declaration or body.type != kernel.type:
        return
    merged = module.clone(body, kernel.name)
    pairs = zip(kernel.parameters, merged.parameters, strict=True)
    parameters = tuple(replace(own, reference=used.reference) for own, used in pairs)
    suffix = (
        f"!dbg {merged.subprogram}" if w[:5] == "!dbg " else w for w in kernel.signature.suffix
    )
    merged.set_signature(replace(kernel.signature, parameters=parameters, suffix=tuple(suffix)))
