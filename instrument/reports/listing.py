"""Makes the source part of the page: the lines shown, their colours, and the notes beside them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pygments.lexers.c_cpp import CppLexer
from pygments.lexers.c_like import CudaLexer
from pygments.token import Comment, Keyword, Name, Number, String

from instrument.reports.model import ReportData
from instrument.reports.sources import Sources
from instrument.results.model import Finding, SiteInfo, worst_first

MAX_MARKED_LINES = 5000
_MAX_SHOWN_LINES = 20_000
_WHOLE_FILE_LINES = 400
_CONTEXT_LINES = 12
_MAX_LINE_LENGTH = 1000
_MAX_COLOURED_CHARACTERS = 400_000  # over all files; colouring is slow
_STYLES = {
    Comment.Preproc: "keyword",
    Comment.PreprocFile: "literal",
    Comment: "comment",
    Keyword: "keyword",
    String: "literal",
    Number: "literal",
}
_CUDA_WORDS = {*CudaLexer.function_qualifiers, *CudaLexer.variable_qualifiers}

Place = tuple[str, int]
Tokens = list[tuple[str, str]]
"""The pieces of a line, each with the name of its style."""


@dataclass
class Line:
    number: int
    anchor: str
    tokens: Tokens
    skipped_before: int
    findings: Sequence[Finding]
    mentions: Sequence[tuple[str, Finding]]
    """The findings elsewhere that name this line, each with the line's role in it."""


@dataclass
class File:
    name: str
    problem: str
    lines: list[Line] = field(default_factory=list)
    skipped_after: int = 0


class Listing:
    """The source files of a report, cut down to the lines that matter and their surroundings."""

    def __init__(self, report: ReportData, sources: Sources) -> None:
        self._sources = sources
        self._colour_budget = _MAX_COLOURED_CHARACTERS
        self._anchors: dict[Place, str] = {}
        self._findings: defaultdict[Place, list[Finding]] = defaultdict(list)
        self._mentions: defaultdict[Place, list[tuple[str, Finding]]] = defaultdict(list)
        findings = worst_first(report.findings)
        for finding in findings:
            self._findings[finding.file, finding.line].append(finding)
            for other in finding.related:
                if (other.file, other.line) != (finding.file, finding.line):
                    self._mentions[other.file, other.line].append((other.role, finding))
        marked = [place for place in _by_importance(report, findings) if place[0] and place[1] > 0]
        self.left_out = max(len(marked) - MAX_MARKED_LINES, 0)
        by_file: defaultdict[str, list[int]] = defaultdict(list)
        for file, line in marked[:MAX_MARKED_LINES]:
            by_file[file].append(line)
        self._spare_lines = _MAX_SHOWN_LINES - MAX_MARKED_LINES
        self.files = [self._file(n, name, by_file[name]) for n, name in enumerate(by_file)]

    def anchor(self, file: str, line: int) -> str:
        """Returns the name of a line's link target; empty if that line is not shown."""
        return self._anchors.get((file, line), "")

    def code(self, file: str, line: int) -> str:
        lines = self._sources[file].lines if self.anchor(file, line) else ()
        return _shortened(lines[line - 1].strip()) if line <= len(lines) and lines else ""

    def _file(self, index: int, name: str, marked: list[int]) -> File:
        source = self._sources[name]
        shown = self._choose_lines(marked, len(source.lines))
        tokens = self._colour(source.lines[: shown[-1]])
        file, previous = File(name, source.problem), 0
        for number in shown:
            place = name, number
            self._anchors[place] = anchor = f"f{index}-{number}"
            text = tokens[number - 1] if number <= len(tokens) else []
            skipped = number - previous - 1 if source.lines else 0
            notes = self._findings.get(place, ()), self._mentions.get(place, ())
            file.lines.append(Line(number, anchor, text, skipped, *notes))
            previous = number
        file.skipped_after = max(len(source.lines) - previous, 0)
        return file

    def _choose_lines(self, marked: list[int], length: int) -> list[int]:
        reach = length if length <= _WHOLE_FILE_LINES else _CONTEXT_LINES
        shown = set(marked)
        for line in marked:
            around = set(range(max(line - reach, 1), min(line + reach, length) + 1)) - shown
            if len(around) <= self._spare_lines:
                self._spare_lines -= len(around)
                shown |= around
        return sorted(shown)

    def _colour(self, lines: Sequence[str]) -> list[Tokens]:
        size = sum(map(len, lines))
        if size > self._colour_budget or any(len(line) > _MAX_LINE_LENGTH for line in lines):
            return [[("", _shortened(line))] for line in lines]
        self._colour_budget -= size
        coloured: list[Tokens] = [[]]
        for _, kind, text in CppLexer().get_tokens_unprocessed("\n".join([*lines, ""])):
            style = next((name for parent, name in _STYLES.items() if kind in parent), "")
            style = "keyword" if kind in Name and text in _CUDA_WORDS else style
            for index, piece in enumerate(text.split("\n")):
                coloured += [[]] if index else []
                _append(coloured[-1], style, piece)
        return coloured[: len(lines)]


def _append(tokens: Tokens, style: str, text: str) -> None:
    if tokens and tokens[-1][0] == style:
        tokens[-1] = style, tokens[-1][1] + text
    elif text:
        tokens.append((style, text))


def _shortened(line: str) -> str:
    return line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]} …"


def _by_importance(report: ReportData, findings: Iterable[Finding]) -> dict[Place, None]:
    places: list[Place] = []
    for finding in findings:
        places += [(finding.file, finding.line), *((r.file, r.line) for r in finding.related)]
    costs = Counter[Place]()
    for row in report.sites:
        costs[row.file, row.line] += row.count
    cells = (cell for table in report.tables for row in table.rows for cell in row)
    sites = [*(picture.site for picture in report.pictures), *cells]
    places += ((each.file, each.line) for each in sites if isinstance(each, SiteInfo))
    return dict.fromkeys([*places, *(place for place, _ in costs.most_common())])
