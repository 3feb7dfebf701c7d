"""Chooses the images that new PTX or a cubin replaces, checks that it fits, and swaps them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from instrument.binary import elf as elves
from instrument.binary import embedding, fatbin, interface
from instrument.binary.contents import RELOCATABLE_FATBINS, Embedded, Part, interface_of
from instrument.binary.elf import Elf
from instrument.binary.fatbin import Image
from instrument.binary.interface import Interface, Parameters
from instrument.platforms.cuda.lowering import arch_number, run_fatbinary, run_ptxas
from instrument.support.damage import reading
from instrument.support.errors import InstrumentError
from instrument.support.files import read_bytes
from instrument.support.names import demangle

# The options come from the binary, so only those that shape code are passed on.
_PTXAS_OPTION = re.compile(
    r"-O[0-3]|--?maxrregcount=[0-9]+|-g|--generate-line-info|--compile-only"
    r"|--dont-merge-basicblocks|--return-at-end"
)
_MAX_DIFFERENCES = 20


@dataclass(frozen=True)
class Code:
    """This is the PTX or the cubin that the user gives."""

    path: Path
    kind: str
    content: bytes
    interface: Interface

    @staticmethod
    def read(path: Path) -> Code:
        content = read_bytes(path)
        with reading(path):
            if content.startswith(elves.MAGIC) and (elf := Elf(content)).machine == "EM_CUDA":
                return Code(path, "cubin", content, interface.of_cubin(elf))
            if b"\0" in content or b".target" not in content:
                raise InstrumentError(f"{path} is neither a cubin nor PTX in UTF-8")
            # ptxas takes only ASCII, even in comments.
            text = re.sub(r"\r\n?", "\n", content.decode("utf-8-sig", "replace"))
            ptx = text.encode("ascii", "replace")
            return Code(path, "ptx", ptx, interface.of_ptx(ptx))


@dataclass(frozen=True)
class Replaced:
    """This is a file after the replacement, with remarks for the user."""

    content: bytes
    remarks: Sequence[str]


def replace(part: Part, code: Code, number: int | None) -> Replaced:
    """Replaces code in the fatbin `number`, as `inspect` counts, or that with the same kernels."""
    number = _choose_fatbin(part, code) if number is None else number
    if not 0 < number <= len(part.fatbins):
        raise InstrumentError(f"there is no fatbin {number}; the file has {len(part.fatbins)}")
    old = part.fatbins[number - 1]
    if _is_already_linked(part, old):
        raise InstrumentError(
            f"fatbin {number} is relocatable code, and the program runs a linked copy of it",
            "replace it in its object, and link again",
        )
    chosen = _choose_images(old.fatbin.images, code)
    texts = [each.options for each in chosen if each.kind == "ptx"]
    options = [*filter(_PTXAS_OPTION.fullmatch, " ".join(texts).split())]
    images = [
        _rebuild(part, each, code, options) if each in chosen else each
        for each in old.fatbin.images
    ]
    remarks = [f"in fatbin {number}, replaced {_listed(chosen)}"]
    if kept := [each for each in old.fatbin.images if each not in chosen]:
        remarks.append(f"the old code remains in {_listed(kept)}, for GPUs that choose that")
    if part.elf and old.section:
        return Replaced(embedding.embed(part.elf, old.section, old.fatbin, images), remarks)
    before, after = (
        part.content[: old.fatbin.start],
        part.content[old.fatbin.start + old.fatbin.size :],
    )
    return Replaced(before + fatbin.join(images) + after, remarks)


def _listed(images: Sequence[Image]) -> str:
    return ", ".join(f"the {each.kind} for {each.arch}" for each in images) or "no code"


def _is_already_linked(part: Part, embedded: Embedded) -> bool:
    is_linked = part.elf is not None and not part.elf.is_relocatable
    return (
        is_linked and embedded.section is not None and embedded.section.name == RELOCATABLE_FATBINS
    )


def _choose_fatbin(part: Part, code: Code) -> int:
    if not part.fatbins:
        raise InstrumentError(
            "the file has no fatbin", "if it was built for the CPU device, build it again"
        )
    kernels = {
        number: {name for image in each.fatbin.images for name in interface_of(image).kernels}
        for number, each in enumerate(part.fatbins, 1)
        if not _is_already_linked(part, each)
    }
    wanted = set(code.interface.kernels)
    candidates = (
        [number for number, names in kernels.items() if names == wanted]
        or [number for number, names in kernels.items() if names & wanted]
        or [number for number, names in kernels.items() if names]
    )
    if len(candidates) != 1:
        raise InstrumentError(
            f"the kernels in {code.path} do not single out one of the {len(part.fatbins)} fatbins",
            "choose one with --fatbin N; `instrument inspect` numbers them",
        )
    return candidates[0]


def _choose_images(images: Sequence[Image], code: Code) -> list[Image]:
    """Returns the images to replace. New PTX takes its cubins too, which the driver prefers."""
    arch = code.interface.arch
    readable = [each for each in images if each.is_readable]
    if code.kind == "cubin":  # which does not show whether it is for a whole family
        chosen = [i for i in readable if i.kind == "cubin" and i.arch.removesuffix("f") == arch]
    else:
        targets = {each.arch for each in readable if each.kind == "ptx"}
        chosen = [i for i in readable if arch in (i.arch, _assembled_from(i, targets))]
    if not chosen:
        raise InstrumentError(
            f"{code.path} is {'PTX' if code.kind == 'ptx' else 'a cubin'} for {arch}, "
            f"but the fatbin has {_listed(images)}"
        )
    return chosen


def _assembled_from(image: Image, targets: set[str]) -> str | None:
    if image.arch in targets:
        return image.arch
    portable = [t for t in targets if t[-1].isdigit() and arch_number(t) <= arch_number(image.arch)]
    return max(portable, key=arch_number, default=None) if image.arch[-1].isdigit() else None


def _needed_from(part: Part, old: Image) -> Interface:
    """Returns what new code must offer: all but variables that nothing can link to or name."""
    offered = interface_of(old)
    if part.elf and not offered.is_relocatable:
        holders = [s for s in part.elf.sections if s.name.startswith((".rodata", ".instrument"))]
        strings = b"".join(map(part.elf.data, holders)).replace(b'"', b"\0")
        named = (name for name in offered.variables if f"{name}\0".encode() in strings)
        offered.variables = {name: offered.variables[name] for name in named}
    return offered


def _rebuild(part: Part, old: Image, code: Code, options: Sequence[str]) -> Image:
    was = _needed_from(part, old)
    content, now = code.content, code.interface
    if code.kind == "ptx":  # assembled even if only the text is kept, to catch its errors now
        flags = dict.fromkeys([*options, "--compile-only"] if was.is_relocatable else options)
        what = f"assembling {code.path} for {old.arch}"
        cubin = run_ptxas(code.content, old.arch, list(flags), what).data
        if old.kind == "cubin":
            content, now = cubin, interface.of_cubin(Elf(cubin))
    if problems := list(_differences(was, now)):
        if len(problems) > _MAX_DIFFERENCES:
            problems[_MAX_DIFFERENCES:] = ["..."]
        heading = f"{code.path} does not match {_listed([old])}:"
        raise InstrumentError("\n  ".join([heading, *problems]))
    return _package(old, content)


def _package(old: Image, content: bytes) -> Image:
    """Makes an image with NVIDIA's own tool, since its header has fields that we do not know."""
    kind = "elf" if old.kind == "cubin" else "ptx"
    compression = {"": "none", "lz4": "speed", "zstd": "balance"}[old.compression]
    optional = {
        "--compress-all": old.compression,
        "-g": old.is_debug,
        f"--ident={old.source}": old.source,
        f"--cmdline={old.options}": old.options,
    }
    options = [f"--compress-mode={compression}", *(flag for flag in optional if optional[flag])]
    (made,) = fatbin.split(run_fatbinary([(kind, old.arch, content)], options))
    return made.images[0]


def _differences(old: Interface, new: Interface) -> Iterator[str]:
    if old.is_relocatable != new.is_relocatable:
        yield "it must be relocatable (ptxas -c)" if old.is_relocatable else "it must be linked"
    for symbol, parameters in old.kernels.items():
        if symbol not in new.kernels:
            added = [demangle(each) for each in new.kernels if each not in old.kernels]
            instead = f"; it has {', '.join(added[:3])}" if added else ""
            yield f"the kernel {demangle(symbol)} is missing{instead}"
        else:
            changes = _parameter_differences(parameters or [], new.kernels[symbol] or [])
            yield from (f"{demangle(symbol)}: {change}" for change in changes)
    for symbol, size in old.variables.items():
        if symbol not in new.variables:
            yield f"the variable {demangle(symbol)} is missing"
        elif new.variables[symbol] != size:
            yield f"the variable {demangle(symbol)} has {new.variables[symbol]} bytes, not {size}"


def _parameter_differences(old: Parameters, new: Parameters) -> Iterator[str]:
    if len(old) != len(new):
        yield f"it takes {len(new)} parameters, not {len(old)}"
    for number, (was, now) in enumerate(zip(old, new, strict=False), 1):
        if was != now:
            found = f"{now[1]} bytes at offset {now[0]}"
            yield f"parameter {number} has {found}, not {was[1]} at {was[0]}"
