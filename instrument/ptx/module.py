"""Splits a PTX module into its functions and variables. A body is parsed only if it is lifted."""

from __future__ import annotations

import re
from collections.abc import Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from instrument.ptx.declarations import (
    LINKAGES,
    NAME,
    Variable,
    excerpt,
    parse_declaration,
    parse_parameters,
)
from instrument.ptx.syntax import PTXSyntaxError
from instrument.support.errors import InstrumentError

__all__ = ["MAX_BYTES", "Function", "Module", "Variable", "is_ptx", "parse_module"]

MAX_BYTES = 1 << 28
INLINE_START, INLINE_END = "\1", "\2"
"""In a body, these stand for the comments around what was inline assembly in the source."""

_MARKS = {"// begin inline asm": INLINE_START, "// end inline asm": INLINE_END}
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_COMMENT = re.compile(rf"//[^\r\n]*|/\*.*?(?:\*/|\Z)|{_STRING}?", re.DOTALL)
_START = re.compile(r"\ufeff?(?:\s|//[^\n]*+|/\*.*?\*/)*+\.version\s", re.DOTALL)
_ITEM = re.compile(
    rf"""[\s\0\1\2;]*+(?:
      \.version\s+\d+\.\d+
    | \.target\s+(?P<target>\w+(?:\s*,\s*\w+)*)
    | \.address_size\s+(?P<address_size>\d+)
    | \.file\s+(?P<file>\d{{1,9}})\s+(?P<path>{_STRING}(?:\s*{_STRING})?)(?:\s*,\s*\w+)*
    | \.section\s+(?P<section>[.\w]+)\s*\{{(?P<content>[^}}]*)\}}
    | \.pragma\s+(?P<pragma>{_STRING})[^;]*;
    | \.alias\s+(?P<alias>{NAME})\s*,\s*(?P<aliasee>{NAME})\s*;
    | (?:\.(?P<linkage>{"|".join(LINKAGES)})\s*)?\.(?P<kind>entry|func)\b\s*
      (?:\.attribute\s*\((?:[^()]|\([^()]*\))*\)\s*)?
      (?:\((?P<results>[^()]*)\)\s*)?(?P<name>{NAME})\s*(?:\((?P<parameters>[^()]*)\))?
      (?P<directives>(?:\.pragma[^;]*;|[^;{{])*+)(?P<end>[;{{])
    | (?P<declaration>\.[^;]*);
    | \Z)""",
    re.VERBOSE | re.ASCII,
)
_ARCH = re.compile(r"sm_\d{2,4}[af]?")
_BRACE = re.compile(r"[{}]")
_STATIC = re.compile(r"\.(?<![\w:]\.)(?:global|const)\s+\.[^;]*")
_WORD = re.compile(rf"(?<![\w$.%]){NAME}+(?!\.)", re.ASCII)
_CALL = re.compile(rf"call(?<![\w$]call)(?:\.uni)?(?![\w$])\s*(?:\([^()]*\)\s*,\s*)?({NAME})")
_LABELLED = re.compile(rf"(?<![\w$%])({NAME}+):((?:[\s\d,]++|\.b8)*+)", re.ASCII)

_Symbol = TypeVar("_Symbol", "Function", Variable)


@dataclass(eq=False)
class Function:
    """A kernel or a device function."""

    module: Module = field(repr=False)
    name: str
    is_kernel: bool
    linkage: str
    """This is one of `LINKAGES`, or nothing if other modules cannot name it."""
    header: tuple[str, str]
    """These are the texts of its results and of its parameters."""
    directives: str
    body: str | None = field(repr=False)

    @property
    def is_defined(self) -> bool:
        return self.body is not None

    @cached_property
    def results(self) -> tuple[Variable, ...]:
        return parse_parameters(self.header[0])

    @cached_property
    def parameters(self) -> tuple[Variable, ...]:
        return parse_parameters(self.header[1])

    @cached_property
    def callees(self) -> Set[str]:
        """It calls these by name. Those that are not functions are registers."""
        return frozenset(_CALL.findall(self.body or ""))

    @cached_property
    def addressed(self) -> Set[str]:
        """It uses the addresses of these functions and variables of the module."""
        words = set(_WORD.findall(_CALL.sub("", self.body or "")))
        return {w for w in words if w in self.module.functions or w in self.module.variables}

    @cached_property
    def references(self) -> Set[str]:
        """Its body names these functions and variables of the module."""
        return self.addressed | (self.callees & self.module.functions.keys())

    @property
    def uses_function_pointers(self) -> bool:
        """Returns whether it makes an indirect call, or takes a device function's address."""
        functions = self.module.functions
        taken = filter(None, map(functions.get, self.addressed))
        return any(not each.is_kernel for each in taken) or not self.callees <= functions.keys()


@dataclass(eq=False)
class Module:
    """A PTX module."""

    target: str = ""
    is_debug: bool = False
    """It was compiled with `-G`, which keeps ptxas from optimising too."""
    functions: dict[str, Function] = field(default_factory=dict)
    """An alias leads to the function that it stands for."""
    variables: dict[str, Variable] = field(default_factory=dict)
    files: dict[int, str] = field(default_factory=dict)
    pragmas: str = ""
    debug_strings: str = field(default="", repr=False)

    @cached_property
    def _labelled_strings(self) -> dict[str, str]:
        return dict(_LABELLED.findall(self.debug_strings))

    def string_at(self, label: str) -> str:
        """Returns the text at a label of `.debug_str`, which may be followed by `+ offset`."""
        label, _, offset = label.partition("+")
        listed = self._labelled_strings.get(label.strip(), "")
        data = bytes(int(each) & 255 for each in re.findall(r"\b\d{1,3}\b", listed))
        return data[int(offset or 0) :].partition(b"\0")[0].decode(errors="replace")


def is_ptx(text: str) -> bool:
    """Returns whether some text starts as a PTX module must."""
    return bool(_START.match(text))


def parse_module(text: str) -> Module:
    if len(text) > MAX_BYTES:
        raise InstrumentError(f"the PTX has more than {MAX_BYTES >> 20} MiB")
    if not is_ptx(text):
        raise PTXSyntaxError("this is not PTX, which starts with .version")
    text = _COMMENT.sub(_without_comment, text.removeprefix("\ufeff"))
    module, position, aliases, is_wide = Module(), 0, {}, False
    while position < len(text):
        start = position
        try:
            if not (found := _ITEM.match(text, position)):
                raise PTXSyntaxError(f"{excerpt(text[position:].lstrip())} is not understood")
            position = found.end()
            if found["kind"]:
                position = _add_function(module, found)
            elif found["alias"]:
                aliases[found["alias"]] = found["aliasee"]
            elif found["address_size"]:
                is_wide = found["address_size"] == "64"
            else:
                _add_directive(module, found)
        except PTXSyntaxError as error:
            line = text.count("\n", 0, len(text) - len(text[start:].lstrip())) + 1
            raise PTXSyntaxError(f"the PTX is damaged at line {line}: {error.cause}") from None
    if not module.target:
        raise PTXSyntaxError("the PTX names no architecture in a .target")
    if not is_wide:
        raise InstrumentError("the PTX has 32-bit addresses", "compile it with -m64")
    for alias, name in aliases.items():
        if name not in module.functions:
            raise PTXSyntaxError(f"the PTX has an alias for {name[:200]}, which is no function")
        module.functions[alias] = module.functions[name]
    return module


def _without_comment(found: re.Match[str]) -> str:
    text = found[0]
    return text if text[0] == '"' else _MARKS.get(text) or " " + "\n" * text.count("\n")


def _add_directive(module: Module, found: re.Match[str]) -> None:
    if found["target"]:
        words = found["target"].replace(",", " ").split()
        module.target = next((each for each in words if _ARCH.fullmatch(each)), "")
        module.is_debug = "debug" in words
    elif found["file"]:
        parts = [_unescaped(each[1:-1]) for each in re.findall(_STRING, found["path"])]
        module.files[int(found["file"])] = parts[-1] if parts[-1][:1] == "/" else "/".join(parts)
    elif found["section"] == ".debug_str":
        module.debug_strings += found["content"]
    elif found["pragma"]:
        module.pragmas += found["pragma"]
    elif found["declaration"]:
        _add_variables(module, found["declaration"])


def _unescaped(text: str) -> str:
    """Reads a file's name, in which LLVM writes the bytes beyond ASCII in octal."""
    data = re.sub(
        rb"\\(?:([0-3][0-7]{2})|(.))",
        lambda found: found[2] or bytes([int(found[1], 8)]),
        text.encode(errors="surrogateescape"),
    )
    return data.decode(errors="surrogateescape")


def _add_variables(module: Module, declaration: str) -> None:
    for variable in parse_declaration(declaration):
        if variable.space not in ("global", "const", "shared", "tex"):
            raise PTXSyntaxError(f"{variable.name[:200]} is .{variable.space} outside a function")
        _define(module.variables, variable)


def _define(symbols: dict[str, _Symbol], symbol: _Symbol) -> None:
    earlier = symbols.get(symbol.name)
    if not earlier or not earlier.is_defined:
        symbols[symbol.name] = symbol
    elif symbol.is_defined:
        raise PTXSyntaxError(f"{symbol.name[:200]} is defined twice")


def _add_function(module: Module, header: re.Match[str]) -> int:
    """Returns the position after it."""
    text, end, body, name = header.string, header.end(), None, header["name"]
    if header["end"] == "{":
        depth = 1
        for brace in _BRACE.finditer(text, end):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                body, end = text[end : brace.start()], brace.end()
                break
        if body is None:
            raise PTXSyntaxError(f"the function {name[:200]} has no end")
        for found in _STATIC.finditer(body):
            before = body[max(0, found.start() - 80) : found.start()].rstrip(" \t")
            if before[-1:] in ";{}\n":  # or else it qualifies an instruction
                _add_variables(module, found[0])
    lists = header["results"] or "", header["parameters"] or ""
    is_kernel, linkage = header["kind"] == "entry", header["linkage"] or ""
    function = Function(module, name, is_kernel, linkage, lists, header["directives"], body)
    _define(module.functions, function)
    return end
