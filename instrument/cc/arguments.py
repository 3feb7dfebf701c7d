"""Parses a command line for nvcc or clang++."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from instrument.support.errors import InstrumentError
from instrument.toolchain.flags import Flags, host_options, sort_options
from instrument.toolchain.options import Option, read_options

# Of several, the first here is taken: CMake gives -dlink with -shared, and Make -M with -c.
PHASES = ("-M", "-MM", "-E", "-fsyntax-only", "-ptx", "-cubin", "-fatbin", "-c", "-dlink", "-lib")
QUERIES = ("-dumpversion", "-dumpmachine", "-print-search-dirs", "-print-resource-dir")
_OURS = {
    *PHASES,
    *("-dc", "-dw", "-link", "-shared", "-o", "-odir", "-x"),
    *("-arch", "-code", "-gencode", "--offload-arch", "-ccbin", "-arbin", "-cudart", "-cudadevrt"),
    *("-MD", "-MMD", "-MF", "-MT", "-MQ", "-MP", "-keep", "-keep-dir", "--cuda-path", "-nodlink"),
    *("-v", "-V", "-h", "-code-ls", "-arch-ls", "-Xnvlink", "-Xarchive", "--offload-link"),
    *QUERIES,
}
_CLANGS_ALONE = ("--offload-arch", "--cuda-path", "-fgpu-rdc")
# clang warns of other things than g++ and nvcc do, and our objects are never bitcode.
_DROPPED = re.compile(r"-Werror(=.*)?|-pedantic-errors|-f(no-)?lto.*|--(no-)?offload-new-driver")
_LANGUAGES = {"cu": ".cu", "cuda": ".cu", "c++": ".cpp", "c": ".c", "none": ""}
_LISTS = ("-I", "-isystem", "-L", "-l", "-include", "-U", "-D")
_DEFINITIONS = re.compile(r"\w+(=[^,\"'(){}<>\\]*)?(,[A-Za-z_]\w*(=[^,\"'(){}<>\\]*)?)+")


@dataclass(frozen=True)
class Command:
    """What one call of the compiler asks for."""

    sources: Sequence[Path]
    flags: Flags
    options: Sequence[Option]
    """The options that are not in `flags`, since they direct the compiler as a whole."""

    def has(self, *names: str) -> bool:
        return any(option.name in names for option in self.options)

    def values(self, *names: str) -> list[str]:
        return [option.value for option in self.options if option.name in names]

    def value(self, name: str) -> str:
        return "".join(self.values(name)[-1:])

    @property
    def phase(self) -> str:
        """The phase at which to stop: one of PHASES, or `-link`."""
        given = {"-c" if each.name in ("-dc", "-dw") else each.name for each in self.options}
        return next((phase for phase in PHASES if phase in given), "-link")

    @property
    def archs(self) -> list[str]:
        """The architectures to compile for, as `sm_90`; or `native`, `all` or `all-major`."""
        names = [
            name for value in self.values("-arch", "--offload-arch") for name in value.split(",")
        ]
        for value in self.values("-gencode"):
            if not (found := re.search(r"\barch=[\"']?(\w+)", value)):
                raise InstrumentError(
                    f"-gencode {value} names no architecture",
                    "write it as -gencode arch=compute_90,code=sm_90",
                )
            names.append(found[1])
        return list(dict.fromkeys(re.sub("^(compute|lto)_", "sm_", name) for name in names))


def asks_for_sycl(words: Sequence[str]) -> bool:
    """Whether the command has `-fsycl`. It is then for DPC++, which reads the rest of it."""
    switches = [o.name for o in read_options(words) if o.name in ("-fsycl", "-fno-sycl")]
    return switches[-1:] == ["-fsycl"]


def parse(words: Sequence[str]) -> Command:
    options = read_options(words)
    is_for_clang = any(o.name in _CLANGS_ALONE or o == ("-x", "cuda") for o in options)
    ours, others = [], []
    for option in options:
        for each in host_options(option.value) if option.name == "-Xcompiler" else [option]:
            if each.name in _OURS:
                ours.append(each)
                if each.name == "-dc":
                    others.append(Option("-rdc", "true"))
            elif not _DROPPED.fullmatch(each.name):
                others += [each] if is_for_clang else _split_list(each)
    if is_for_clang:
        others.append(Option("-U", "__NVCC__"))
    sources, flags = sort_options(others)
    command = Command(sources, flags, ours)
    _check_choices(command)
    # nvcc's -O is for the host alone, but `-O0 -g` is taken as a wish to debug, as by clang.
    if (
        not is_for_clang
        and flags.own_device_level is None
        and not (flags.debug and flags.level == 0)
    ):
        flags = dataclasses.replace(flags, own_device_level=3)
    flags = dataclasses.replace(flags, language=_LANGUAGES[command.value("-x") or "none"])
    return dataclasses.replace(command, flags=flags)


def _split_list(option: Option) -> list[Option]:
    """Splits a list as nvcc does: `-I a,b` is two folders, and `-DA,B=1` two macros."""
    name, value = option
    if name not in _LISTS or (name == "-D" and not _DEFINITIONS.fullmatch(value)):
        return [Option(name, value.replace("\\,", ",")) if name == "-D" else option]
    if name != "-D" and Path(value).exists():
        return [option]
    return [Option(name, each) for each in value.split(",")]


def _check_choices(command: Command) -> None:
    choices = {
        "-x": tuple(_LANGUAGES),
        "-cudart": ("static", "shared", "none"),
        "-cudadevrt": ("static", "none"),
    }
    for name, value in command.options:
        if name in choices and value not in choices[name]:
            mend = f"choose from {', '.join(choices[name])}"
            raise InstrumentError(f"the flag {name} {value} is not supported", mend)
