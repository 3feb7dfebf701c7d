"""Comparing a run with a baseline."""

import contextlib
import json
from dataclasses import replace
from fractions import Fraction

import pytest
from support import cli, refusal, seeded

from instrument import Finding, InstrumentError, Measurement, Report
from instrument.reports import text
from instrument.reports.comparison import compare, parse_limits, read_json_report

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies
quick = seeded(150)


def row(kernel="a(int)", line=1, **figures):
    return Measurement(kernel, "k.cu", line, "read", "global", 4, figures)


def run(*rows, findings=(), reasons=(), tools=("profile",)):
    return Report("cpu", 0, reasons, findings, rows, tools=tools)


def failures(now, before, *limits):
    compared = compare(now, before, parse_limits(limits))
    text.render(compared)
    return [(f.line, f.message) for f in compared.findings if f.tool == "baseline"]


def warning(line, message="slow", file="k.cu"):
    return Finding("t", "slow", "warning", message, "a(int)", file, line)


def test_the_command(work, tmp_path):
    def instrument(*words, status=0):
        return cli(*words, cwd=tmp_path, status=status).stderr

    instrument("run", work, "--results=old", "--json=old.json", "--", "launch")
    twice = "--", "launch", "launch"
    said = instrument("run", work, "--results=new", "--baseline=old", "--json=new.json", *twice)
    assert "copy(int const*, int*, int) count 128 256 100.00" in " ".join(said.split())
    change = {
        "kernel": "copy(int const*, int*, int)",
        "figure": "count",
        "before": 128,
        "after": 256,
    }
    assert change in json.loads((tmp_path / "new.json").read_text())["comparison"]["changes"]
    said = instrument("report", "new", "--baseline=old.json", "--fail-on=count:99%", status=66)
    assert "error: count of copy rose from 128 to 256, by 100.0%; the limit is 99%" in said
    said = instrument("report", "old", "--baseline=new.json", "--fail-on=sectors", status=66)
    assert "the runs share no figure sectors; they have count, bytes, findings" in said
    instrument("report", "old", "--baseline=new.json", "--fail-on=count,bytes,findings")


def test_bad_options_are_refused_before_the_program_runs(work, tmp_path):
    (tmp_path / "b.json").write_text("{\n")
    for options, message in [
        (["--fail-on=count"], "add --baseline"),
        (["--baseline=b.json"], "b.json is damaged at line 2"),
        (["--baseline=b.json", "--json=b.json"], "is also an input"),
        (["--html=a", "--sarif=./a"], "the same file"),
    ]:
        assert message in refusal("run", work, "--results=r", *options, cwd=tmp_path)
    assert list((tmp_path / "r").iterdir()) == []


def test_a_limit_is_exact_and_lines_may_move():
    before = run(row(line=5, sectors=1000))
    assert (
        failures(run(row(line=8, sectors=1), row(line=9, sectors=1002)), before, "sectors:0.3%")
        == []
    )
    assert failures(
        run(row(line=8, sectors=2), row(line=9, sectors=1002)), before, "sectors:0.3%"
    ) == [(9, "sectors of a rose from 1,000 to 1,004, by 0.4%; the limit is 0.3%")]


def test_one_kernels_gain_does_not_hide_anothers_loss():
    before = run(row(sectors=100), row("b()", 2, sectors=10))
    now = run(row(sectors=50), row("b(float)", 2, sectors=20))
    assert [line for line, _ in failures(now, before, "sectors")] == [2]


def test_a_new_kernel_counts_towards_the_whole_run():
    before = run(row(sectors=100))
    assert failures(run(row(sectors=60), row("b()", 2, sectors=40)), before, "sectors") == []
    ((_, message),) = failures(run(row(sectors=60), row("b()", sectors=41)), before, "sectors")
    assert message.startswith("sectors of the whole run rose from 100 to 101")


def test_a_figure_may_rise_from_nothing():
    assert failures(run(row(count=1, conflicts=31)), run(row(count=1)), "conflicts:50%") == [
        (1, "conflicts of a rose from 0 to 31; the limit is 50%")
    ]


def test_a_check_does_not_pass_for_lack_of_evidence():
    before = run(row(sectors=100), reasons=["k.cu:3: a texture access"])
    assert (
        failures(run(row(sectors=9), reasons=["k.cu:4: a texture access"]), before, "sectors") == []
    )
    assert failures(run(row(sectors=9), reasons=["it was killed"]), before, "sectors") == [
        (0, "the figures may be too low: it was killed")
    ]
    assert failures(run(row(count=9), tools=["count"]), before, "findings") == [
        (0, "the baseline used profile, and this run did not")
    ]


def test_only_the_added_finding_is_new():
    before = run(
        findings=[warning(3, "x", "/ci/k.cu"), warning(7, "y"), warning(1, file="gone.cu")]
    )
    now = run(findings=[warning(3, "z"), warning(5, "x"), warning(9, "y")])
    compared = compare(now, before, {})
    assert (compared.comparison.new_findings, compared.comparison.gone_findings) == ([0], 1)
    assert compared.exit_status == 0
    assert failures(now, before, "findings") == [(3, "this slow warning is not in the baseline")]
    assert failures(run(findings=[replace(warning(1), severity="note")]), run(), "findings") == []


@quick
@given(st.text("ab:%,. 09-e/", max_size=10))
@hypothesis.example("a:1e999999999%")
def test_limits_are_understood_or_refused(setting):
    with contextlib.suppress(InstrumentError):
        assert all(name and limit >= 0 for name, limit in parse_limits([setting]).items())


def test_limits():
    assert parse_limits(["a, b:2.5%", "c"]) == {"a": 0, "b": Fraction(5, 2), "c": 0}
    with pytest.raises(InstrumentError, match="sectors:5%"):  # 5 sectors, or 5%?
        parse_limits(["sectors:5"])


SAVED = run(row(count=5, sectors=2), findings=[warning(1)])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("baseline") / "é b.json"


def test_a_baseline_survives_windows_and_has_a_version(saved):
    content = json.dumps(SAVED.as_json(), indent=1)
    for encoding in ("utf-8-sig", "utf-16"):
        saved.write_text(content, encoding=encoding, newline="\r\n")
        assert failures(SAVED, read_json_report(saved), "count", "sectors", "findings") == []
    saved.write_text(content.replace('"schema": 1', '"schema": 2'))
    with pytest.raises(InstrumentError, match="has schema 2, and this release reads 1"):
        read_json_report(saved)


@quick
@given(st.data(), st.sampled_from([None, -1, 10**400, 1e308, float("nan"), "x", [], {}, [[]]]))
def test_a_damaged_baseline_is_refused_or_compared(saved, draws, value):
    data = SAVED.as_json()
    holder = draws.draw(st.sampled_from([data, data["sites"][0], data["findings"][0]]))
    holder[draws.draw(st.sampled_from(list(holder)))] = value
    saved.write_text(json.dumps(data))
    with contextlib.suppress(InstrumentError):
        compared = compare(SAVED, read_json_report(saved), parse_limits(["sectors", "findings"]))
        assert "Compared with the baseline" in text.render(compared)
