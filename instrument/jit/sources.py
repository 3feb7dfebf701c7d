"""Turns what `instrument.compile` is given into a file that compilers and reports can read."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from instrument import ir
from instrument.pipeline.job import Job
from instrument.pipeline.platform import Platform
from instrument.platforms.cuda import bitcode
from instrument.platforms.cuda import lowering as nvidia
from instrument.ptx import module as ptx
from instrument.ptx.nodes import DATA_LAYOUT
from instrument.support import cache
from instrument.support.errors import InstrumentError
from instrument.support.files import read_bytes, write_atomically
from instrument.toolchain.flags import Flags

Language = Literal["cuda", "llvm", "opencl", "ptx"]
MAX_BYTES = 1 << 26
_SUFFIXES: dict[str, Language] = {".cu": "cuda", ".cuh": "cuda", ".cl": "opencl"}
_SUFFIXES |= {".ll": "llvm", ".bc": "llvm", ".ptx": "ptx"}
_OPENCL_WORDS = re.compile(rb"\b(__kernel|kernel\s+void)\b")


@dataclass(frozen=True)
class Source:
    """A file of code, which is in the cache if it was given as text."""

    file: Path
    language: Language
    digest: str
    short_name: str = ""
    """The name that reports use for it, if it was given as text."""

    @property
    def is_cuda(self) -> bool:
        return self.language == "cuda"

    def with_include_path(self, flags: Flags) -> Flags:
        """Lets text, which has no folder of its own, include from the current one."""
        if not self.short_name:
            return flags
        return dataclasses.replace(flags, compiler=(*flags.compiler, f"-iquote{os.getcwd()}"))

    def job(self, platform: Platform, flags: Flags, arch: str, keep: Path | None) -> Job:
        flags, arch = self.with_include_path(flags), self.arch(arch)
        if self.is_cuda:
            flags = dataclasses.replace(flags, language=".cu")
        return Job(self.file, platform, flags, (arch,), keep, precompiles_headers=True)

    def arch(self, present: str) -> str:
        """Returns what to compile for. PTX for `sm_90a` needs the `a` on a GPU that is `sm_90`."""
        target = self._read_ptx().target if self.language == "ptx" else ""
        return target if target[:-1] == present else present

    def _read_ptx(self) -> ptx.Module:
        return bitcode.parse_ptx(read_bytes(self.file), self.short_name or str(self.file))

    def read_ir(self) -> ir.Module:
        if self.language == "ptx":
            return ir.Module(bitcode.lift(self._read_ptx(), self.short_name or str(self.file)))
        module = ir.Module(bitcode.load(self.file))
        if module.triple.partition("-")[0] not in ("nvptx64", "unknown", ""):
            raise InstrumentError(
                f"the IR is for {module.triple}", f"give device code for {nvidia.TRIPLE}"
            )
        module.retarget(nvidia.TRIPLE, module.data_layout or DATA_LAYOUT)
        bitcode.forget_architecture(module)
        return module

    def shorten(self, message: str) -> str:
        return message.replace(str(self.file), self.short_name) if self.short_name else message

    def with_short_name(self, table: dict[str, Any]) -> bytes:
        if self.short_name and self.language not in ("llvm", "ptx"):
            table.update(source=self.short_name, directory=str(self.file.parent))
            for frame in table["frames"]:
                frame[0] = self.short_name if frame[0] == str(self.file) else frame[0]
        return json.dumps(table, separators=(",", ":")).encode()


def take(given: object, language: str | None = None, name: str | None = None) -> Source:
    if language not in (None, *get_args(Language)):
        known = ", ".join(get_args(Language))
        raise InstrumentError(f"there is no language {language!r}", f"choose from {known}")
    if hasattr(given, "triple"):  # a module of llvmlite's, or of ours
        given, language = str(given), "llvm"
    file = Path(given).absolute() if isinstance(given, os.PathLike) else None
    if file:
        data = read_bytes(file)
    elif isinstance(given, str | bytes):
        data = given if isinstance(given, bytes) else given.encode(errors="surrogateescape")
        if isinstance(given, str) and "\n" not in given and given.endswith(tuple(_SUFFIXES)):
            raise InstrumentError(f"{given!r} is taken as code", "for a file, give a pathlib.Path")
    else:
        raise InstrumentError(
            f"cannot compile {type(given).__name__} objects", "give text, bitcode or a pathlib.Path"
        )
    if len(data) > MAX_BYTES:
        raise InstrumentError(f"the source has more than {MAX_BYTES >> 20} MiB")
    suffix = Path(file or name or "").suffix
    chosen: Any = language or _SUFFIXES.get(suffix) or _guess(data)
    if file:
        return Source(file, chosen, cache.digest(data))
    name = name or "kernel" + next(key for key, each in _SUFFIXES.items() if each == chosen)
    if Path(name).name != name or not name.isprintable() or name == ".." or len(name) > 100:
        raise InstrumentError(f"{name!r} cannot name a source", "give a plain name, such as a.cu")
    return Source(store(data, name), chosen, cache.digest(data), name)


def _guess(data: bytes) -> Language:
    lines = (line.lstrip(b"\xef\xbb\xbf \t") for line in data.splitlines())
    starts = (b"define ", b"target triple", b"target datalayout", b"; ModuleID")
    if data.startswith(bitcode.BITCODE_MAGIC) or any(line.startswith(starts) for line in lines):
        return "llvm"
    if ptx.is_ptx(data.decode(errors="replace")):
        return "ptx"
    return "opencl" if _OPENCL_WORDS.search(data) and b"__global__" not in data else "cuda"


def store(data: bytes, name: str) -> Path:
    file = cache.directory("sources", cache.digest(data)[:16]) / name
    if cache.digest_file(file) != cache.digest(data):
        write_atomically(file, data)
    os.utime(file.parent)
    return file
