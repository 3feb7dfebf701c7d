"""Carries out `instrument inspect` and `instrument replace`."""

from __future__ import annotations

import json
import os
import re
from argparse import Namespace
from pathlib import Path

from instrument.binary import sections
from instrument.binary.contents import Part, open_parts
from instrument.binary.elf import Elf
from instrument.cli import inspection
from instrument.platforms.cuda import replacing
from instrument.support import console
from instrument.support.damage import reading
from instrument.support.errors import InstrumentError
from instrument.support.files import check_output, make_folder, read_bytes, write_atomically
from instrument.support.wording import counted


def inspect(arguments: Namespace) -> int:
    if arguments.json:
        check_output(arguments.json, [arguments.binary])
    with reading(arguments.binary):
        parts = open_parts(arguments.binary)
        found = inspection.as_json(parts)
        for line in inspection.describe(str(arguments.binary), found, with_sites=arguments.sites):
            print(line)
        if arguments.json:
            write_atomically(arguments.json, json.dumps(found, indent=1) + "\n")
        if arguments.extract:
            _extract(parts, arguments.extract, arguments.binary)
    return int(any(part["problems"] for part in found["parts"]))


def _extract(parts: list[Part], folder: Path, binary: Path) -> None:
    files = list(inspection.extractable(parts))
    if not files:
        raise InstrumentError(f"{binary} holds nothing to extract")
    make_folder(folder)
    for name, content in files:  # all are checked first; one may hold the user's edits
        if (folder / name).exists() and read_bytes(folder / name) != content():
            raise InstrumentError(f"{folder / name} exists, and differs", "choose another folder")
    for name, content in files:
        write_atomically(folder / name, content())
    console.say(f"wrote {counted(len(files), 'file')} to {folder}")


def replace(arguments: Namespace) -> int:
    if bool(arguments.code) == bool(arguments.section):
        raise InstrumentError("give either a PTX or cubin file, or --section NAME=FILE")
    if arguments.symbol if arguments.code else arguments.fatbin is not None:
        raise InstrumentError("--symbol goes with --section, and --fatbin with PTX or a cubin")
    binary = arguments.binary
    name, _, file = (arguments.section or "").partition("=")
    if arguments.section and not (name and file):
        raise InstrumentError(f"--section cannot be {arguments.section!r}", "write NAME=FILE")
    check_output(arguments.output, [binary, arguments.code or Path(file)])
    with reading(binary):
        parts = open_parts(binary)
        if not parts or parts[0].member:
            raise InstrumentError(
                f"{binary} is a static library or an offload bundle",
                "take the object out, with `ar x` or `instrument inspect --extract`, and edit that",
            )
        if arguments.code:
            done = replacing.replace(
                parts[0], replacing.Code.read(arguments.code), arguments.fatbin
            )
        elif parts[0].elf:
            done = _swap(parts[0].elf, name, read_bytes(Path(file)), arguments.symbol)
        else:
            raise InstrumentError(f"{binary} is a fatbin, which has no sections")
    write_atomically(arguments.output, done.content, executable=os.access(binary, os.X_OK))
    for remark in done.remarks:
        console.say(remark)
    return 0


def _swap(elf: Elf, name: str, content: bytes, symbols: list[str]) -> replacing.Replaced:
    extents = {}
    for setting in symbols:
        number = "(0x[0-9a-fA-F]{1,16}|0|[1-9][0-9]{0,18})"
        if not (found := re.fullmatch(f"(.+)={number}:{number}", setting)):
            raise InstrumentError(f"--symbol cannot be {setting!r}", "write NAME=OFFSET:SIZE")
        extents[found[1]] = int(found[2], 0), int(found[3], 0)
    output = sections.swap(elf, name, content, extents)
    remarks = {f"{name} now has {len(content):,} bytes": None}
    for old, new in zip(elf.symbols, Elf(output).symbols, strict=True):
        if (old.offset, old.size) != (new.offset, new.size):
            remarks[f"{new.name} is now at {new.offset:,}, with {new.size:,} bytes"] = None
    return replacing.Replaced(output, list(remarks))
