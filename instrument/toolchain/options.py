"""Reads a compiler's command line, in nvcc's spellings or in clang's, as options with values."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from instrument.support.errors import InstrumentError
from instrument.support.files import read_bytes

MAX_NESTING = 16
MAX_WORDS = 1_000_000

# Each is the name that we go by, and then its other spellings.
_WITH_VALUE = """
    -o|--output-file -odir|--output-directory -x|--x -std|--std -optf|--options-file
    -I|--include-path -isystem|--system-include -include|--pre-include -iquote -idirafter -imacros
    -D|--define-macro -U|--undefine-macro -l|--library -L|--library-path -isysroot --sysroot
    -MF|--dependency-output -MT|--dependency-target-name -MQ --optimize -Ofc|--Ofast-compile
    -Xcompiler|--compiler-options -Xlinker|--linker-options -Xptxas|--ptxas-options|-Xcuda-ptxas
    -Xnvlink|--nvlink-options -Xarchive|--archive-options -Xcudafe -Xcicc -Xfatbin -Xclang -mllvm
    -Xarch_host -Xarch_device -Xassembler -Xpreprocessor --param -z
    -arch|--gpu-architecture -code|--gpu-code -gencode|--generate-code
    --offload-arch|--cuda-gpu-arch --cuda-path -rdc|--relocatable-device-code
    -ccbin|--compiler-bindir -arbin|--archiver-binary -cudart|--cudart -cudadevrt|--cudadevrt
    -ldir|--libdevice-directory -target-dir|--target-directory --machine -keep-dir|--keep-dir
    -maxrregcount|--maxrregcount -default-stream|--default-stream -dopt|--dopt --entries
    -ftz|--ftz -prec-div|--prec-div -prec-sqrt|--prec-sqrt -fmad|--fmad --Werror -t|--threads
    -ftemplate-depth|--ftemplate-depth -ftemplate-backtrace-limit|--ftemplate-backtrace-limit
    -split-compile|--split-compile -split-compile-extended|--split-compile-extended
    -diag-suppress|--diag-suppress -diag-warn|--diag-warn -diag-error|--diag-error
    -brief-diag|--brief-diagnostics -opt-info|--optimization-info -time|--time
    -compress-mode|--compress-mode -jtd|--jump-table-density -frandom-seed|--frandom-seed
    -static-global-template-stub|--static-global-template-stub -hls|--host-linker-script
    -device-entity-has-hidden-visibility|--device-entity-has-hidden-visibility
    -device-stack-protector|--device-stack-protector -sanitize|--sanitize -run-args|--run-args
"""
_PLAIN = """
    -c|--compile -dc|--device-c -dw|--device-w -dlink|--device-link -link|--link -lib|--lib
    -ptx|--ptx -cubin|--cubin -fatbin|--fatbin -cuda|--cuda -optix-ir|--optix-ir -ltoir|--ltoir
    -E|--preprocess -M|--generate-dependencies -MM|--generate-nonsystem-dependencies
    -MD|--generate-dependencies-with-compile -MMD|--generate-nonsystem-dependencies-with-compile
    -MP|--generate-dependency-targets -shared|--shared -run|--run -r|--relocatable-link
    -g|--debug -G|--device-debug -lineinfo|--generate-line-info -pg|--profile
    -use_fast_math|--use_fast_math -noeh|--no-exceptions -w|--disable-warnings -m64|--m64
    -extended-lambda|--extended-lambda|-expt-extended-lambda|--expt-extended-lambda
    -expt-relaxed-constexpr|--expt-relaxed-constexpr -restrict|--restrict
    -dlto|--dlink-time-opt -lto|--lto -gen-opt-lto|--gen-opt-lto -nodlink|--no-device-link
    -ewp|--extensible-whole-program -astoolspatch|--compile-as-tools-patch
    -res-usage|--resource-usage -src-in-ptx|--source-in-ptx -no-compress|--no-compress
    -keep|--keep|-save-temps|--save-temps -objtemp|--objdir-as-tempdir -clean|--clean-targets
    -keep-device-functions|--keep-device-functions -jobserver|--jobserver
    -extra-device-vectorization|--extra-device-vectorization -use-local-env|--use-local-env
    -allow-unsupported-compiler|--allow-unsupported-compiler -dryrun|--dryrun
    -forward-unknown-to-host-compiler|--forward-unknown-to-host-compiler
    -forward-unknown-to-host-linker|--forward-unknown-to-host-linker
    -forward-unknown-opts|--forward-unknown-opts
    -err-no|--display-error-number -no-err-no|--no-display-error-number
    -v|--verbose -V|--version -h|--help -code-ls|--list-gpu-code -arch-ls|--list-gpu-arch
"""
_JOINED = ("-isystem", "-iquote", "-MF", "-MT", "-MQ", "-I", "-D", "-U", "-L", "-l", "-o", "-x")
_NVCC_WARNINGS = re.compile(
    r"(,?(all-warnings|cross-execution-space-call|reorder|default-stream-launch"
    r"|missing-launch-bounds|ext-lambda-captures-this|deprecated-declarations))+"
)


def _spellings(table: str) -> dict[str, str]:
    return {word: entry.partition("|")[0] for entry in table.split() for word in entry.split("|")}


_VALUE_NAMES, _PLAIN_NAMES = _spellings(_WITH_VALUE), _spellings(_PLAIN)


class Option(NamedTuple):
    """An option is a flag of a command line, with its value."""

    name: str
    """This is its short spelling, or empty for an input file. An unknown option is all name."""
    value: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.value}".strip()


def read_options(words: Iterable[str]) -> list[Option]:
    """Reads options, and the response files that `@FILE` and `--options-file` name."""
    options = []
    for option in _read(words, 0):
        options.append(option)
        if len(options) > MAX_WORDS:
            raise InstrumentError(f"the command has more than {MAX_WORDS:,} options")
    return options


def split_words(text: str, what: str, *, also_at: str = "") -> list[str]:
    """Splits text as a shell would, with quotes and backslashes."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.whitespace += also_at
    try:
        return list(lexer)
    except ValueError:
        raise InstrumentError(f"{what} ends inside quotes, or with a backslash") from None


def _read(words: Iterable[str], depth: int) -> Iterator[Option]:
    pending = list(words)[::-1]
    while pending:
        option = _take_option(pending)
        if not option.name and option.value.startswith("@"):
            yield from _read_file(option.value[1:], depth + 1)
        elif option.name == "-optf":
            for file in option.value.split(","):
                yield from _read_file(file, depth + 1)
        else:
            yield option


def _take_option(pending: list[str]) -> Option:
    word = pending.pop()
    name, equals, value = word.partition("=")
    if not word.startswith("-"):
        return Option("", word)
    if word in _PLAIN_NAMES:
        return Option(_PLAIN_NAMES[word])
    if name in _VALUE_NAMES:
        if not equals and not pending:
            raise InstrumentError(f"the flag {word} needs a value")
        return Option(_VALUE_NAMES[name], value if equals else pending.pop())
    # nvcc's -Werror takes a value, and clang's takes none.
    if name == "-Werror" and _NVCC_WARNINGS.fullmatch(value if equals else "".join(pending[-1:])):
        return Option("--Werror", value or pending.pop())
    if re.fullmatch(r"-t\d+", word):
        return Option("-t", word[2:])
    if prefix := next((each for each in _JOINED if word.startswith(each)), None):
        return Option(prefix, word.removeprefix(prefix))
    return Option(word)


def _read_file(name: str, depth: int) -> Iterator[Option]:
    if depth > MAX_NESTING:
        raise InstrumentError(f"response files are nested more than {MAX_NESTING} deep, at {name}")
    content = read_bytes(Path(name)).removeprefix(b"\xef\xbb\xbf")
    if b"\0" in content:
        raise InstrumentError(f"the response file {name} is not UTF-8 text")
    text = re.sub(r"\\\r?\n", "", os.fsdecode(content))
    return _read(split_words(text, f"the response file {name}"), depth)
