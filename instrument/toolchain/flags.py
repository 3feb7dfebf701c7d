"""Sorts compiler flags by the step that they belong to."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from instrument.support.errors import InstrumentError
from instrument.toolchain.options import Option, read_options, split_words

SOURCE_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
FLUSH_TO_ZERO = "-fgpu-flush-denormals-to-zero"
_APPROXIMATE = "-fapprox-func"
_PER_THREAD_STREAMS = "-DCUDA_API_PER_THREAD_DEFAULT_STREAM=1"
_LIBRARY = re.compile(r".*\.(o|obj|a|so(\.\d+)*)")
_FOR_LINKER = ("-Wl,", "-static", "-rdynamic", "-no-pie", "-pie", "-fuse-ld=", "-nostdlib")
_FOR_BOTH = ("-pthread", "-fsanitize", "--coverage", "-pg")
_HOST_ONLY = ("-m", "-fsanitize", "-fstack-", "-fcf-protection", "--coverage", "-pg")
_LEVELS = {"-O": 1, "-O0": 0, "-O1": 1, "-Og": 1, "-O2": 2, "-Os": 2, "-Oz": 2, "-O3": 3, "-O4": 3}
_ARITHMETIC = re.compile(r"-Ofast|-f.*(math|fp-).*")
_LINES_ONLY = ("-g0", "-g1", "-gline-tables-only")

_BY_VALUE: dict[str, dict[str, list[str]]] = {
    "-ftz": {"true": [FLUSH_TO_ZERO], "false": ["-fno-gpu-flush-denormals-to-zero"]},
    "-fmad": {"true": [], "false": ["-Xarch_device", "-ffp-contract=off", "-Xptxas=--fmad=false"]},
    # An exact result is within the bounds of an approximate one.
    "-prec-div": {"true": ["-Xarch_device", "-fno-approx-func"], "false": []},
    "-prec-sqrt": {"true": ["-Xarch_device", "-fno-approx-func"], "false": []},
    "-default-stream": {
        "legacy": [],
        "null": [],
        "per-thread": ["-Xclang", "-fgpu-default-stream=per-thread", _PER_THREAD_STREAMS],
    },
    "-rdc": {"true": ["-fgpu-rdc"], "false": ["-fno-gpu-rdc"]},
    "--machine": {"64": []},
}
_SPELLED = {
    "-use_fast_math": [
        FLUSH_TO_ZERO,
        "-fgpu-approx-transcendentals",
        "-Xarch_device",
        _APPROXIMATE,
    ],
    "-extended-lambda": ["-D__INSTRUMENT_EXTENDED_LAMBDA__"],
    "-expt-relaxed-constexpr": ["-D__CUDACC_RELAXED_CONSTEXPR__"],
    "-res-usage": ["-Xptxas=-v"],
    "-noeh": ["-fno-exceptions"],
    "-Ofast": ["-O3", "-ffast-math"],
}
# These change only speed, size, diagnostics or how the compiler goes about its work.
_WITHOUT_EFFECT = re.compile(
    r"""-lineinfo | -m64 | -restrict | -t | -time | -Ofc | -dopt | -jtd | -jobserver | -opt-info
    | -dlto | -lto | -gen-opt-lto | -split-compile(-extended)? | -extra-device-vectorization
    | -src-in-ptx | -no-compress | -compress-mode | -Xfatbin | -Xcudafe | -keep-device-functions
    | --Werror | -diag-(suppress|warn|error) | -brief-diag | -(no-)?err-no | -frandom-seed
    | --?W(no-deprecated-gpu-targets|default-stream-launch|missing-launch-bounds) | --Wreorder
    | --?Wext-lambda-captures-this | --Wno-deprecated-declarations | -forward-unknown-.*
    | -allow-unsupported-compiler | -use-local-env | -objtemp | -static-global-template-stub
    | -device-entity-has-hidden-visibility | -device-stack-protector
    | -f(no-)?(pic|PIC|pie|PIE|fat-lto-objects|gnu-unique|var-tracking.*) | --param | -pipe""",
    re.VERBOSE,
)
_REFUSED = {
    ("-c", "-S", "-E", "-emit-llvm", "-fsyntax-only"): "use --keep DIR to see each stage's output",
    ("-dc", "-dlink"): "use -rdc=true, or instrument-cc for the separate steps",
    ("-arch", "-gencode", "-code", "--offload-arch"): "use --arch, as in --arch sm_90",
    ("-ptx", "-cubin", "-fatbin", "-cuda", "-optix-ir", "-ltoir"): "use --keep DIR, or nvcc",
    ("-m32", "-mx32"): "build for x86-64",
    ("-sanitize",): "choose one of our tools",
    ("-Xcicc", "-ldir", "-target-dir", "--entries", "-ewp", "-astoolspatch"): "leave it out",
    ("-shared", "-flto", "-x", "--cuda-device-only", "--cuda-host-only"): "leave it out",
    ("-run", "-run-args", "-clean", "-dryrun", "-r", "-hls"): "leave it out",
}


@dataclass(frozen=True)
class Flags:
    """These are a command's flags, in clang's spelling, sorted by the step that takes them."""

    compiler: tuple[str, ...] = ()
    """These are for both sides of a source."""
    linker: tuple[str, ...] = ()
    ptxas: tuple[str, ...] = ()
    level: int | None = None
    debug: bool = False
    host: tuple[str, ...] = ()
    device: tuple[str, ...] = ()
    own_device_level: int | None = None
    """This is set where `level` is not for the device, as with -G."""
    openmp: bool = False
    language: str = ""
    """Every source is taken to have this suffix, if -x gave one."""
    relocatable: bool = False
    """Device code is linked across files."""

    @property
    def device_level(self) -> int:
        """Device code is optimised, unless -O0, -G, or -g with no -O asks otherwise."""
        levels = (self.own_device_level, self.level, 0 if self.debug else 3)
        return next(each for each in levels if each is not None)

    @property
    def is_device_debuggable(self) -> bool:
        return self.debug and self.device_level == 0

    @property
    def host_level(self) -> int:
        return self.level or 0

    @property
    def fast_math(self) -> bool:
        is_approximate = _APPROXIMATE in self.device and "-fno-approx-func" not in self.device
        return is_approximate or "-ffast-math" in self.compiler

    def directories(self, *options: str) -> list[Path]:
        """Returns the folders given with options such as `-I`."""
        return [
            Path(flag.removeprefix(option)).absolute()
            for flag in self.compiler
            for option in options
            if flag.startswith(option)
        ]


def sort_flags(words: Sequence[str]) -> tuple[list[Path], Flags]:
    """Splits a command line into sources and flags."""
    return sort_options(read_options(words))


def sort_options(options: Iterable[Option]) -> tuple[list[Path], Flags]:
    sorter = _Sorter()
    sorter.take(options)
    return sorter.sources, sorter.flags()


class _Sorter:
    def __init__(self) -> None:
        self.sources: list[Path] = []
        self._words: dict[str, list[str]] = {
            step: [] for step in ("compiler", "linker", "ptxas", "host", "device")
        }
        self._settings = Flags()

    def flags(self) -> Flags:
        compiler, linker, ptxas, host, device = map(tuple, self._words.values())
        return dataclasses.replace(
            self._settings, compiler=compiler, linker=linker, ptxas=ptxas, host=host, device=device
        )

    def take(self, options: Iterable[Option]) -> None:
        for option in options:
            name, value = option
            for refused, mend in _REFUSED.items():
                if name.partition("=")[0] in refused:
                    raise InstrumentError(f"the flag {option} is not supported", mend)
            if (meaning := _meaning(option)) is not None:
                self.take(read_options(meaning))
            elif name == "-Xcompiler":
                self.take(host_options(value))
            elif not name and not _LIBRARY.fullmatch(value):
                self.sources.append(Path(value))
            elif not self._take_setting(name):
                for step, words in _destinations(option).items():
                    self._words[step] += words

    def _take_setting(self, name: str) -> bool:
        settings = self._settings
        if name in _LEVELS:
            self._settings = dataclasses.replace(settings, level=_LEVELS[name])
        elif name in ("-fgpu-rdc", "-fno-gpu-rdc"):
            self._settings = dataclasses.replace(settings, relocatable=name == "-fgpu-rdc")
        elif name == "-G":
            self._settings = dataclasses.replace(settings, debug=True, own_device_level=0)
            self._words["compiler"].append("-D__CUDACC_DEBUG__")
        elif re.fullmatch(r"-g(gdb)?\d?", name) or name in _LINES_ONLY:
            self._settings = dataclasses.replace(settings, debug=name not in _LINES_ONLY)
        elif name.partition("=")[0] == "-fopenmp":
            self._settings = dataclasses.replace(settings, openmp=True)
            self._words["linker"].append("-fopenmp")
        else:
            return False
        return True


def host_options(value: str) -> list[Option]:
    """Returns what `-Xcompiler` passes on."""
    if value.startswith("-Wl,"):
        return [Option(value)]
    options = read_options(split_words(value, f"-Xcompiler {value}", also_at=","))
    return [
        Option("-Xarch_host", each.name) if _ARITHMETIC.fullmatch(each.name) else each
        for each in options
    ]


def _meaning(option: Option) -> list[str] | None:
    """Returns one of nvcc's options in other words."""
    name, value = option
    if name in _BY_VALUE:
        if value not in _BY_VALUE[name]:
            choices = ", ".join(_BY_VALUE[name])
            raise InstrumentError(f"the flag {option} is not supported", f"choose from {choices}")
        return _BY_VALUE[name][value]
    if name == "--optimize":
        return [f"-O{value}"]
    return [] if _WITHOUT_EFFECT.fullmatch(name) else _SPELLED.get(name)


def _destinations(option: Option) -> dict[str, list[str]]:
    """Returns the words that each step gets."""
    name, value = option
    if name in ("-Xptxas", "-Xlinker"):
        words = split_words(value, str(option), also_at=",")
        if name == "-Xptxas":
            return {"ptxas": words}
        return {"linker": [each for word in words for each in (name, word)]}
    if name == "-maxrregcount":
        return {"ptxas": [f"--maxrregcount={value}"] if value != "0" else []}
    if name in ("-Xarch_host", "-Xarch_device"):
        return {name.removeprefix("-Xarch_"): [value]}
    if name in ("", "-l", "-L") or name.startswith(_FOR_LINKER):
        return {"linker": [name + value]}
    if name == "-z":
        return {"linker": [name, value]}
    if name in ("-I", "-D", "-U", "-isystem", "-iquote", "-idirafter"):
        return {"compiler": [name + value] if value else []}
    if name in ("-std", "--sysroot", "-ftemplate-depth", "-ftemplate-backtrace-limit"):
        return {"compiler": [f"{name}={value}"]}
    words = [name, value] if value else [name]
    is_host_only = name.startswith(_HOST_ONLY) and name != "-mllvm"
    return {
        "host" if is_host_only else "compiler": words,
        "linker": words if name.startswith(_FOR_BOTH) else [],
    }
