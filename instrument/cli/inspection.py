"""Presents what `instrument inspect` finds, as data and as text. See docs/binaries.md."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instrument.binary import code_object, interface, sections
from instrument.binary.contents import Part, interface_of
from instrument.binary.elf import Elf
from instrument.binary.fatbin import Image
from instrument.binary.interface import Interface
from instrument.plugin.tool import DEVICE_NAMES
from instrument.reports.text import table
from instrument.results.site_table import EmbeddedTable, tables_in
from instrument.support.console import printable
from instrument.support.names import demangle

SCHEMA = 1
Json = dict[str, Any]
_TYPES = {"ET_REL": "object", "ET_EXEC": "executable", "ET_DYN": "shared library"}


def as_json(parts: Sequence[Part]) -> Json:
    return {"schema": SCHEMA, "parts": [*map(_part, parts)]}


def _part(part: Part) -> Json:
    elf = part.elf
    found: Json = {"member": part.member, "type": _type(elf) if elf else "fatbin"}
    found["fatbins"] = [
        {
            "number": number,
            "section": each.section and each.section.name,
            "images": [*map(_image, each.fatbin.images)],
        }
        for number, each in enumerate(part.fatbins, 1)
    ]
    found["units"] = [*map(_site_table, tables_in(elf))] if elf else []
    found["problems"] = []
    if elf and elf.machine == "EM_CUDA":
        found["code"] = _interface(interface.of_cubin(elf))
    elif elf and _has_own_sections(elf):
        found["code"] = _interface(interface.of_other(elf))
        found["sections"] = [*_sections(elf)]
        found["problems"] = [problem for _, problem in sections.stale_symbols(elf)]
        found["problems"] += code_object.faults(elf)
    return found


def _has_own_sections(elf: Elf) -> bool:
    """Whether its sections are the device code, as in the binaries of AMD and of OpenCL."""
    is_opencl = any(each.name.startswith((".ocl.", ".amdil", ".llvmir")) for each in elf.sections)
    return elf.machine != "EM_CUDA" and (is_opencl or not elf.is_for_host)


def _type(elf: Elf) -> str:
    if elf.machine == "EM_CUDA":
        return "relocatable cubin" if elf.is_relocatable else "cubin"
    if elf.machine == "EM_AMDGPU":
        return "AMD code object"
    if _has_own_sections(elf):
        facts = (str(elf.header[key]).removeprefix("ET_") for key in ("e_type", "e_machine"))
        return "{}-bit ELF of type {}, machine {}, flags {:#x}".format(
            elf.bits, *facts, elf.header["e_flags"]
        )
    is_program = any(each["p_type"] == "PT_INTERP" for each in elf.segments)
    return "executable" if is_program else _TYPES[elf.header["e_type"]]


def _image(image: Image) -> Json:
    facts = {"kind": image.kind, "arch": image.arch, "compression": image.compression or None}
    size = {"stored_bytes": len(image.stored), "readable": image.is_readable}
    return _interface(interface_of(image)) | facts | size


def _interface(code: Interface) -> Json:
    return {
        "arch": code.arch,
        "kernels": [
            {
                **_named(symbol),
                "parameters": parameters and [{"offset": at, "size": n} for at, n in parameters],
                **({"resources": code.resources[symbol]} if symbol in code.resources else {}),
            }
            for symbol, parameters in code.kernels.items()
        ],
        "functions": [*map(_named, code.functions)],
        "variables": [{**_named(symbol), "size": size} for symbol, size in code.variables.items()],
    }


def _named(symbol: str) -> Json:
    return {"symbol": symbol, "name": demangle(symbol)}


def _site_table(embedded: EmbeddedTable) -> Json:
    keys = "kernel", "file", "line", "kind", "space", "size", "operation"
    sites = [{key: getattr(site, key) for key in keys} for site in embedded.sites]
    tools = {name: tool["options"] for name, tool in embedded.tools.items()}
    return {"source": embedded.source, "device": embedded.device, "tools": tools, "sites": sites}


def _sections(elf: Elf) -> Iterator[Json]:
    symbols: dict[int, dict[str, Json]] = {}
    for each in elf.symbols:
        if each.section and each.name and each.type != "STT_SECTION":
            extent = {"name": each.name, "offset": each.offset, "size": each.size}
            symbols.setdefault(each.section.index, {})[each.name] = extent
    for section in sections.replaceable(elf):
        own = list(symbols.get(section.index, {}).values())
        yield {"name": section.name, "size": section.size, "symbols": own}


def extractable(parts: Sequence[Part]) -> Iterator[tuple[str, Callable[[], bytes]]]:
    """Yields distinct, safe file names, each with a function that gives its content."""
    used = Counter[str]()

    def name(*pieces: str, suffix: str = "") -> str:
        stem = re.sub(r"[^\w.+-]", "_", ".".join(filter(None, pieces)))[:200].lstrip(".") or "_"
        used[stem + suffix] += 1
        return (
            stem + suffix if used[stem + suffix] == 1 else f"{stem}~{used[stem + suffix]}{suffix}"
        )

    for part in parts:
        for number, each in enumerate(part.fatbins, 1):
            for image in filter(lambda image: image.is_readable, each.fatbin.images):
                yield (
                    name(part.member, str(number), image.arch, suffix=f".{image.kind}"),
                    image.code,
                )
        if (elf := part.elf) and part.member and elf.machine == "EM_AMDGPU":
            yield name(part.member, suffix=".hsaco"), functools.partial(bytes, part.content)
        elif elf and _has_own_sections(elf):
            for section in sections.replaceable(elf):
                yield name(part.member, section.name), functools.partial(elf.data, section)


def describe(file: str, found: Json, *, with_sites: bool) -> Iterator[str]:
    parts = [each for each in found["parts"] if each["fatbins"] or each["units"] or "code" in each]
    if not parts:
        yield printable(f"{file}: no device code")
    for part in parts:
        member = f"({part['member']})" if part["member"] else ""
        lines = [f"{file}{member}: {part['type']}", *_describe_part(part, with_sites)]
        yield from map(printable, lines)


def _describe_part(part: Json, with_sites: bool) -> Iterator[str]:
    if code := part.get("code"):
        if code["arch"]:
            yield f"  for {code['arch']}"
        yield from _describe_code([code], "  ")
    for section in part.get("sections", ()):
        yield f"  section {section['name']}, {section['size']:,} bytes"
        for each in section["symbols"]:
            yield f"    {each['name']} at {each['offset']:,}, {each['size']:,} bytes"
    for each in part["fatbins"]:
        yield f"  fatbin {each['number']}" + (f", in {each['section']}" if each["section"] else "")
        rows = [
            [
                *(image["kind"], image["arch"], f"{image['stored_bytes']:,} bytes"),
                (image["compression"] or "") if image["readable"] else "cannot be read",
            ]
            for image in each["images"]
        ]
        yield from table(rows, (0, 1, 3), "    ")
        yield from _describe_code(each["images"], "    ")
    for unit in part["units"]:
        yield from _describe_unit(unit, with_sites)
    yield from (f"  problem: {problem}" for problem in part["problems"])


def _describe_code(images: Sequence[Json], indent: str) -> Iterator[str]:
    """Yields a line for each kernel, function and variable, once for all the images."""
    lines = [
        f"{indent}{kind:9}{each['name']}{_details(each)}"
        for kind in ("kernel", "function", "variable")
        for image in images
        for each in image[f"{kind}s"]
    ]
    yield from dict.fromkeys(lines)


def _details(thing: Json) -> str:
    if "resources" in thing:
        return (
            ": {lanes} lanes, {scalar_registers} scalar and {vector_registers} vector registers, "
            "{shared_bytes:,} shared and {local_bytes:,} local bytes"
        ).format_map(thing["resources"])
    return f", {thing['size']:,} bytes" if "size" in thing else ""


def _describe_unit(unit: Json, with_sites: bool) -> Iterator[str]:
    tools = ", ".join(unit["tools"]) or "no tool"
    kinds = Counter(site["kind"] for site in unit["sites"])
    device = unit["device"]
    where = (
        f"the {device.upper()}" if device in ("gpu", "cpu") else DEVICE_NAMES.get(device, device)
    )
    yield f"  {unit['source']}, instrumented for {where} with {tools}"
    yield f"    sites: {', '.join(f'{n:,} {kind}' for kind, n in sorted(kinds.items())) or 'none'}"
    rows = [
        [
            f"{site['file']}:{site['line']}",
            site["kind"],
            site["space"],
            site["operation"],
            site["kernel"],
        ]
        for site in unit["sites"]
        if with_sites
    ]
    yield from table(rows, range(5), "    ")
