"""Rewrites what nvcc accepts and clang does not, at the places where clang complains.

clang is given the repaired text under the file's own name, and no line moves.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

_DIAGNOSTIC = re.compile(r"^(.+?):(\d+):(\d+): (error|note): (.*)$", re.MULTILINE)
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_NOT_CODE = re.compile(rf"//[^\n]*|/\*.*?\*/|{_STRING}|'(?:[^'\\\n]|\\.){{1,4}}'", re.DOTALL)
_ASSEMBLY = re.compile(r"\b(?:asm|__asm|__asm__)\b[\w\s\\]*\(([^:;]*):")
_PERCENT = re.compile(r"%%|%(?=[A-Za-z_$])(?![a-z][\d\[])")
_SPACED_LAUNCH = re.compile(r"(<[ \t]*<[ \t]*<)[^;{}]*?(>[ \t]*>[ \t]*>)\s*\(")
_DECLARATOR = re.compile(r"(\w+)(?:\s*\[[^;]*?\])*\s*(?:,[^;]*)?;")
_QUALIFIERS = re.compile(r"(?:\w+\s*(?:<[^(){};]*>)?\s*::\s*)*~?\Z")
_OTHER_SPACES = re.compile(r"__(host|device)__ function '.*' cannot overload __host__ __device__")
_UNMATCHED = re.compile(r"out-of-line definition of '.*' does not match any declaration")
_BUILT_IN = re.compile(r"(?<![\w.>])(?:threadIdx|blockIdx|blockDim|gridDim)\b(?!\s*\.)")
_UNROLL = re.compile(r"#[ \t]*pragma[ \t]+unroll\b[^\r\n]*")
_DEVICE_SHARED = re.compile(r"__device__\s+__shared__|__shared__\s+__device__")

Edit = tuple[int, int, str]
"""An edit is the start and end of some text, and what replaces it."""


@dataclass(frozen=True)
class Complaint:
    """A complaint is one of clang's errors, with the text that it points into."""

    message: str
    text: str
    """This is the file, with one character for each byte."""
    code: str
    """This is the same, with comments and the insides of literals blanked."""
    position: int

    @property
    def line(self) -> tuple[int, int]:
        """Returns where its line starts and ends."""
        end = self.code.find("\n", self.position)
        return self.code.rfind("\n", 0, self.position) + 1, len(self.code) if end < 0 else end


def repair(diagnostics: str, repaired: dict[str, bytes]) -> bool:
    """Mends what can be, in `repaired`, which maps files to their text. Says whether it did."""
    files: dict[str, list[tuple[str, int, int]]] = {}
    message = ""
    for file, line, column, severity, said in _DIAGNOSTIC.findall(diagnostics):
        message = said if severity == "error" else message
        if severity == "error" or said.startswith("expanded from macro"):
            files.setdefault(file, []).append((message, int(line), int(column)))
    has_changed = False
    for file, places in files.items():
        if file in repaired or (Path(file).is_file() and ";" not in file):
            before = repaired.get(file) or Path(file).read_bytes()
            if (after := repair_text(before, places)) != before:
                repaired[file], has_changed = after, True
    return has_changed


def repair_text(content: bytes, places: list[tuple[str, int, int]]) -> bytes:
    """Mends one file. Each place is an error's message, line and column."""
    text = content.decode("latin-1")
    code = _NOT_CODE.sub(lambda found: re.sub(".", " ", found[0]), text)
    starts = [0, *(found.end() for found in re.finditer(r"\r\n?|\n", text))]
    edits = {
        edit
        for message, line, column in places
        for rule in _RULES
        if 0 < line <= len(starts)
        for edit in rule(Complaint(message, text, code, starts[line - 1] + column - 1))
    }
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text.encode("latin-1")


def _escape_registers(complaint: Complaint) -> Iterator[Edit]:
    """`%laneid` must be `%%laneid` in a statement that has operands."""
    if complaint.message.startswith("invalid % escape"):
        for statement in _ASSEMBLY.finditer(complaint.code):
            for found in _PERCENT.finditer(complaint.text, *statement.span(1)):
                if found[0] == "%":
                    yield *found.span(), "%%"


def _close_up_launch(complaint: Complaint) -> Iterator[Edit]:
    """Some editors write `kernel << <1, 1 >> >()`."""
    if complaint.message == "expected expression":
        for found in _SPACED_LAUNCH.finditer(complaint.code):
            for group, brackets in ((1, "<<<"), (2, ">>>")):
                yield *found.span(group), brackets.ljust(len(found[group]))


def _skip_shared_constructor(complaint: Complaint) -> Iterator[Edit]:
    """nvcc runs no constructor for a `__shared__` variable, where clang refuses one.

    The declaration is left to declare a pointer, so that its type need not be understood.
    """
    if complaint.message != "initialization is not supported for __shared__ variables":
        return
    if found := _DECLARATOR.match(complaint.code, complaint.position):
        name = found[1]
        yield *found.span(1), f"(*{name}_shared_type)"
        yield found.end(), found.end(), f" __INSTRUMENT_UNCONSTRUCTED({name})"


def _repeat_execution_spaces(complaint: Complaint) -> Iterator[Edit]:
    """With nvcc, a definition inherits `__device__` and `__host__` from its declaration."""
    before = complaint.line[0], complaint.position
    if _OTHER_SPACES.match(complaint.message):
        spaces = "__host__ __device__ "
    elif _UNMATCHED.match(complaint.message) and "__device__" not in complaint.code[slice(*before)]:
        spaces = "__device__ "
    else:
        return
    if name := _QUALIFIERS.search(complaint.code, *before):
        yield name.start(), name.start(), spaces


def _copy_built_in_variable(complaint: Complaint) -> Iterator[Edit]:
    """To nvcc, `threadIdx` is a `uint3`, which `auto` and templates can copy."""
    if complaint.message.startswith("call to deleted constructor of '__cuda_builtin_"):
        for found in _BUILT_IN.finditer(complaint.code, *complaint.line):
            yield *found.span(), f"{'uint3' if found[0].endswith('Idx') else 'dim3'}({found[0]})"


def _drop_stray_unroll(complaint: Complaint) -> Iterator[Edit]:
    if complaint.message.endswith("loop to follow '#pragma unroll'"):
        for found in list(_UNROLL.finditer(complaint.code, 0, complaint.position))[-1:]:
            yield *found.span(), ""


def _drop_device_beside_shared(complaint: Complaint) -> Iterator[Edit]:
    if complaint.message.endswith("are not allowed on non-static local variables"):
        for found in _DEVICE_SHARED.finditer(complaint.code, *complaint.line):
            yield *found.span(), "__shared__"


_RULES: tuple[Callable[[Complaint], Iterator[Edit]], ...] = (
    _escape_registers,
    _close_up_launch,
    _skip_shared_constructor,
    _repeat_execution_spaces,
    _copy_built_in_variable,
    _drop_stray_unroll,
    _drop_device_beside_shared,
)
