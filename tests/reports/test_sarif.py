"""SARIF. The section numbers are those of the OASIS standard, version 2.1.0."""

import json
from pathlib import Path

from support import ROOT, cli, line_of

from instrument import Finding, Report
from instrument.ir import Frame
from instrument.reports import sarif
from instrument.reports.comparison import compare
from instrument.reports.sources import Sources
from instrument.results.model import Process

SOURCE = Path(__file__).parent / "programs" / "work.cu"


def rendered(*findings, reasons=(), baseline=None):
    report = Report("cpu", 0, reasons, findings, [], processes=[Process(source="main.cu")])
    report = compare(report, baseline, {}) if baseline else report
    return sarif.render(report, Sources(report))["runs"][0]


def finding(file="a.cu", line=1, message="m", **others):
    return Finding("t", "k", "warning", message, "", file, line, **others)


def place(location):
    physical = location["physicalLocation"]
    return physical["artifactLocation"]["uri"], physical.get("region", {}).get("startLine")


def test_a_real_finding(work, tmp_path):
    cli("run", work, "--sarif", tmp_path / "r", "--", "overrun", "overrun", cwd=ROOT, status=66)
    log = json.loads((tmp_path / "r").read_text())
    (run,) = log["runs"]
    (result,) = run["results"]
    assert (log["version"], result["level"], result["occurrenceCount"]) == ("2.1.0", "error", 2)
    rule = run["tool"]["driver"]["rules"][result["ruleIndex"]]
    assert rule["id"] == result["ruleId"] == "memcheck/out-of-bounds"
    uri = "tests/reports/programs/work.cu"
    assert place(result["locations"][0]) == (uri, line_of(SOURCE, "+ offset"))
    (related,) = result["relatedLocations"]
    assert place(related) == (uri, line_of(SOURCE, "cudaMalloc(&in"))
    assert result["message"]["text"].endswith(f"[allocated]({related['id']})")  # 3.11.6
    assert run["originalUriBaseIds"]["SRCROOT"]["uri"] == f"{ROOT.as_uri()}/"  # 3.14.14
    assert run["invocations"][0]["executionSuccessful"] is True


def test_text_stays_text_and_paths_become_uris(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stack = Frame("/opt/x y.h", 9, 2, "{lambda}"), Frame("né #1.cu", 0, 0, "k")
    (result,) = rendered(finding("né #1.cu", 0, "{0} a[1](2)", stack=stack))["results"]
    assert result["message"] == {"text": "{{0}} a[1] (2)"}  # 3.11.5
    assert [place(each["location"]) for each in result["stacks"][0]["frames"]] == [
        ("file:///opt/x%20y.h", 9),
        ("n%C3%A9%20%231.cu", None),  # 3.30.5: lines start at 1
    ]


def test_a_finding_with_no_place_and_an_incomplete_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = rendered(finding(file="", line=0), reasons=["it died"])
    assert place(run["results"][0]["locations"][0]) == ("main.cu", None)
    (invocation,) = run["invocations"]
    assert invocation["executionSuccessful"] is False
    assert invocation["toolExecutionNotifications"][0]["message"]["text"] == "incomplete: it died"
    assert rendered()["results"] == []  # 3.14.23: present, to say that nothing was found


def test_a_finding_keeps_its_identity_when_its_line_moves(tmp_path):
    (file := tmp_path / "a.cu").write_text("bad();\nother();\n")
    earlier = finding(str(file), 1, "at 0x10")
    (before,) = rendered(earlier)["results"]
    file.write_text("other();\n  bad();\n")
    now = finding(str(file), 2, "at 0x10"), finding(str(file), 1, "at 0x20")
    same, other = rendered(*now, baseline=Report("cpu", 0, [], [earlier], []))["results"]
    assert (
        before["partialFingerprints"] == same["partialFingerprints"] != other["partialFingerprints"]
    )
    assert (same["baselineState"], other["baselineState"]) == ("unchanged", "new")
