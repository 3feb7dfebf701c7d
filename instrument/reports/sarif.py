"""Writes findings in SARIF 2.1.0, which code scanning services and editors read."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from instrument.ir import Frame
from instrument.reports import comparison
from instrument.reports.model import ReportData
from instrument.reports.sources import Sources
from instrument.results.model import Finding

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_ROOT = "SRCROOT"
_IN_BINARY = re.compile(r"(.+)\+(0x[0-9a-f]{1,16})")
Json = dict[str, Any]


def render(report: ReportData, sources: Sources) -> Json:
    """Returns the log. Files below the current folder are relative to it, as scanners expect."""
    firsts = {_rule_id(each): each for each in reversed(report.findings)}
    positions = {rule: position for position, rule in enumerate(sorted(firsts))}
    results = _Results(report, sources)
    new = set(report.comparison.new_findings) if report.comparison else set()
    entries = []
    for position, finding in enumerate(report.findings):
        entry = {"ruleIndex": positions[_rule_id(finding)], **results.describe(finding)}
        if report.comparison:
            is_new = position in new or finding.tool == comparison.TOOL
            entry["baselineState"] = "new" if is_new else "unchanged"
        entries.append(entry)
    notices = [{"level": "error", "message": _message(f"incomplete: {r}")} for r in report.reasons]
    if report.advice_on_lines:
        notices.append({"level": "note", "message": _message(report.advice_on_lines)})
    notices += ({"level": "note", "message": _message(f"modelled: {m}")} for m in report.modelled)
    driver = {
        "name": "gpu-instrument",
        "version": version("gpu-instrument"),
        "rules": [_rule(firsts[rule]) for rule in positions],
    }
    run = {
        "tool": {"driver": driver},
        "originalUriBaseIds": {_ROOT: {"uri": Path.cwd().as_uri().removesuffix("/") + "/"}},
        "invocations": [
            {"executionSuccessful": report.complete, "toolExecutionNotifications": notices}
        ],
        "results": entries,
        "properties": {
            "device": report.device,
            "programExitCode": report.exit_code,
            "coverage": [asdict(each) for each in report.coverage],
            "suppressed": report.suppressed,
        },
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _rule_id(finding: Finding) -> str:
    return f"{finding.tool}/{finding.kind}"


def _rule(example: Finding) -> Json:
    return {
        "id": _rule_id(example),
        "shortDescription": _message(f"{example.tool}: {example.kind}"),
        "defaultConfiguration": {"level": example.severity},
    }


def _message(text: str) -> Json:
    """Returns a SARIF message, escaped: braces would be placeholders, and `[a](b)` a link."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}


class _Results:
    def __init__(self, report: ReportData, sources: Sources) -> None:
        self._sources = sources
        self._main_source = next(filter(None, (each.source for each in report.processes)), "")
        self._seen = Counter[str]()

    def describe(self, finding: Finding) -> Json:
        related = [each for each in finding.related if each.file]
        # Scanning services refuse a result with no place, so the nearest one stands in.
        launches = [each for each in related if each.role == "launched"]
        nearest = finding if finding.file or not related else (launches or related)[0]
        file, line = nearest.file or self._main_source, nearest.line
        location = self._location(file, line, _column(finding.stack, file, line))
        if finding.kernel:
            location["logicalLocations"] = [
                {"fullyQualifiedName": finding.kernel, "kind": "function"}
            ]
        message = _message(finding.message)
        for number, each in enumerate(related, 1):  # some viewers show only those that are linked
            message["text"] += f"\n[{_link_text(each.role)}]({number})"
        stacks: list[Json] = []
        if len(finding.stack) > 1 or finding.callers:
            stacks.append({"frames": [*map(self._frame, finding.stack + finding.callers)]})
        for each in related:
            if each.callers:
                frames = [*map(self._frame, each.stack + each.callers)]
                stacks.append({"message": _message(each.role), "frames": frames})
        optional = {
            "locations": location and [location],
            "relatedLocations": [
                {"id": number, "message": _message(each.label)}
                | self._location(each.file, each.line, _column(each.stack, each.file, each.line))
                for number, each in enumerate(related, 1)
            ],
            "stacks": stacks,
        }
        return {
            "ruleId": _rule_id(finding),
            "level": finding.severity,
            "message": message,
            "occurrenceCount": max(finding.count, 1),
            "partialFingerprints": {"kernelAndLineText/v1": self._fingerprint(finding)},
            **{name: value for name, value in optional.items() if value},
        }

    def _frame(self, frame: Frame) -> Json:
        place = self._location(frame.file, frame.line, frame.column)
        return {"location": place | {"message": _message(frame.function or frame.file)}}

    def _location(self, file: str, line: int, column: int) -> Json:
        if not file:
            return {}
        in_binary = None if line else _IN_BINARY.fullmatch(file)
        physical: Json = {"artifactLocation": self._artifact(in_binary[1] if in_binary else file)}
        if in_binary:
            physical["address"] = {"absoluteAddress": int(in_binary[2], 16)}
        if line > 0:
            physical["region"] = {"startLine": line}
            # Compilers count bytes, and SARIF characters.
            if column > 0 and (text := self._text(file, line)) and text.isascii():
                physical["region"]["startColumn"] = column
        return {"physicalLocation": physical}

    def _artifact(self, file: str) -> Json:
        path = self._sources[file].path or Path(os.path.abspath(file))
        if path.is_relative_to(Path.cwd()):
            relative = str(path.relative_to(Path.cwd()))
            return {"uri": quote(_bytes(relative)), "uriBaseId": _ROOT}
        return {"uri": f"file://{quote(_bytes(str(path)))}"}

    def _text(self, file: str, line: int) -> str:
        lines = self._sources[file].lines if file else ()
        return lines[line - 1] if 0 < line <= len(lines) else ""

    def _fingerprint(self, finding: Finding) -> str:
        """Returns a key that stays the same when lines move, or the message's addresses change."""
        code = "".join(self._text(finding.file, finding.line).split())
        digest = hashlib.sha256(_bytes(f"{_rule_id(finding)}\0{finding.kernel}\0{code}"))
        short = digest.hexdigest()[:32]
        self._seen[short] += 1
        return f"{short}:{self._seen[short]}"


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _link_text(role: str) -> str:
    escaped = role.translate({ord(each): f"\\{each}" for each in "\\[]"})
    return escaped.replace("{", "{{").replace("}", "}}")


def _column(stack: Sequence[Frame], file: str, line: int) -> int:
    return next((each.column for each in stack if (each.file, each.line) == (file, line)), 0)
