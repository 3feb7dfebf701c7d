"""The HTML report, in a real browser."""

import json
import os
from pathlib import Path

import pytest
from browser import Browser
from support import cli, line_of, program

from instrument import Finding, InstrumentError, Measurement, Picture, Report, SiteInfo, Table
from instrument.ir import Frame
from instrument.reports import page, text
from instrument.reports.sources import Sources
from instrument.results.model import Process, Related

SOURCE = Path(__file__).parent / "programs" / "work.cu"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    executable = program("chromium", "google-chrome")
    started = Browser(executable, tmp_path_factory.mktemp("profile"))
    yield started
    started.close()


@pytest.fixture
def show(browser, tmp_path):
    def show(findings=(), sites=(), root=None, theme="light", reasons=(), **others):
        report = Report("cpu", 0, reasons, findings, sites, directory=str(tmp_path), **others)
        (tmp_path / "r.html").write_text(page.render(report, Sources(report, root)), "utf-8")
        return browser.open(tmp_path / "r.html", theme=theme)

    yield show
    assert browser.problems == []
    assert len(browser.requests) == 1  # the page itself


def row(line, file="a.cu", **figures):
    return Measurement("k()", file, line, "read", "global", 4, figures)


def error(line, file="a.cu"):
    return Finding("t", "bad", "error", f"bad {line}", "k()", file, line)


def test_a_real_run(work, browser, tmp_path):
    outputs = "--html", tmp_path / "r.html", "--json", tmp_path / "r.json"
    said = cli("run", work, *outputs, "--", "overrun", status=66).stderr
    faulty, reading = line_of(SOURCE, "+ offset"), line_of(SOURCE, "out[threadIdx")
    modelled = "banks are taken to be 4 bytes wide"
    assert f"Banks in use\n  line        banks\n  work.cu:{reading}     16\n" in said
    assert f"instrument: modelled: {modelled}" in said
    data = json.loads((tmp_path / "r.json").read_text())
    assert (data["modelled"], data["pictures"][0]["site"]["line"]) == ([modelled], reading)

    shown = browser.open(tmp_path / "r.html")
    assert shown.each(".line > code") == SOURCE.read_text().splitlines()
    assert shown.each(".modelled") == [f"Modelled: {modelled}"]
    assert shown.each(".line:has(+ .notes .finding) > :first-child") == [str(faulty)]
    shown.focus(".related a")
    shown.press("Enter")
    assert shown.each(":target > code") == ["  cudaMalloc(&in, 32 * sizeof(int));"]
    assert shown.each(":target + .notes a") == [f"work.cu:{faulty}"]
    assert shown.each(".line:has(+ .panel canvas) > :first-child") == [str(reading)]
    (pixels,) = shown.each("canvas", "[...e.getContext('2d').getImageData(0, 0, 32, 32).data]")
    painted = [divmod(cell, 32) for cell, opacity in enumerate(pixels[3::4]) if opacity]
    first_bank = painted[-1][1]  # that of tile[0], which lane 31 reads
    assert painted == [(lane, (first_bank + (31 - lane) * 2) % 32) for lane in range(32)]
    assert (shown.problems, len(shown.requests)) == ([], 1)


def test_everything_from_the_user_stays_text(show, tmp_path):
    evil = "</script><!--<script>\"'><img src=x onerror=alert(1)>&amp;{{7*7}}"
    name = "é <img src=x> \"'.cu"
    (tmp_path / name).write_text(f"\ufeff{evil}\r\n/* {evil}\r\n*/\f \u2028;\r\n", "utf-8")
    stack = (Frame(name, 1, 1, evil),) * 2
    site = SiteInfo(evil, evil, 4, evil, evil, name, 1, stack)
    titles = dict.fromkeys(("row_title", "column_title", "unit", "caption"), evil)
    shown = show(
        [Finding(evil, evil, "error", evil, evil, name, 1, 2, stack, (Related(evil, name, 2),))],
        [site.measurement(**{evil: 1})],
        reasons=[evil],
        modelled=[evil],
        tools=[evil],
        tables=[Table(evil, [evil, "b"], [[evil, site]], caption=evil)],
        pictures=[Picture(evil, [evil], [evil], [[1]], site=s, **titles) for s in (site, None)],
        processes=[Process(n, evil, None, evil, 0, name) for n in (1, 2)],
    )
    assert shown.each(".line > code") == [evil, f"/* {evil}", "*/\f \u2028;"]
    assert (shown.each("img"), len(shown.each("script"))) == ([], 2)
    assert shown.each("h1, .file > summary") == [name, name]
    assert shown.each("#sites td:nth-child(2), #incomplete li, figure strong") == [evil] * 4


def test_shading_follows_the_chosen_figure(show, tmp_path):
    (tmp_path / "a.cu").write_text("a;\nb;\nc;\n")
    shown = show(sites=[row(1, count=8, sectors=1), row(2, count=2, sectors=1, wavefronts=3)])

    def opacities():
        colours = shown.each(".line", "getComputedStyle(e).backgroundColor")
        return [float(each.rpartition(",")[2][:-1]) for each in colours]

    first, second, third = opacities()
    assert second > first > third == 0
    shown.focus("#metric")
    shown.press("ArrowDown")
    first, second, third = opacities()
    assert (shown.each(".line button"), first > second > third) == (["8", "2"], True)


def test_the_keyboard_reaches_findings_panels_and_cells(show, tmp_path):
    (tmp_path / "a.cu").write_text("a;\nb;\nc;\n")
    picture = Picture(
        "p", "ab", "xy", [[1, None], [3, 4000]], row_title="r", column_title="c", unit="u"
    )
    shown = show([error(1), error(3)], [row(2, count=5)], pictures=[picture])
    stops = []
    for key in "nnnnp":
        shown.press(key)
        stops += shown.each(":focus", "e.querySelector('p, code').textContent")
    assert stops == ["error bad 1", "b;", "error bad 3", "error bad 1", "error bad 3"]
    shown.press("p", "Tab", "Enter")
    assert shown.each(".panel td") == ["read", "global", "4", "5"]
    shown.focus(".grid")
    shown.press("ArrowRight")
    assert shown.each(".readout") == ["r a, c y: none"]
    shown.press("ArrowDown", "ArrowDown")
    assert shown.each(".readout") == ["r b, c y: 4,000 u"]


def test_tables_sort_and_filter_rows_that_are_not_drawn_yet(show):
    rows = [[f"item {n}", n * 7 % 1000] for n in range(1, 1000)] + [
        ["huge", 2**64 - 1],
        ["no", None],
    ]
    shown = show(tables=[Table("t", ["name", "value"], rows)])
    shown.focus("th:last-child button")
    shown.press("Enter")
    assert shown.each("td:last-child")[:3] == ["18,446,744,073,709,551,615", "999", "998"]
    shown.press("Enter")
    assert shown.each("td:last-child")[:3] == ["1", "2", "3"]
    assert shown.each("th", "e.ariaSort") == [None, "ascending"]
    shown.press("Tab", *"m 143")
    assert shown.each("td") == ["item 143", "1"]


def test_themes(show):
    def is_light():
        (colour,) = shown.each("body", "getComputedStyle(e).backgroundColor")
        return int(colour[4:].partition(",")[0]) > 128

    shown = show(theme="dark")
    assert not is_light()
    shown.focus("#theme")
    shown.press("Enter")
    assert is_light()


def test_sources_that_have_gone_moved_or_changed(show, tmp_path):
    (moved := tmp_path / "new" / "src" / "a.cu").parent.mkdir(parents=True)
    moved.write_text("one;\ntwo;\n")
    os.utime(moved, (2000, 2000))
    (tmp_path / "private.key").write_text("secret")
    findings = [error(2, "/old/src/a.cu"), error(1, "private.key")]
    shown = show(findings)
    assert shown.each(".finding p:first-child") == ["error bad 2", "error bad 1"]
    assert "give --source-root" in shown.each(".file .notice")[0]
    assert "secret" not in (tmp_path / "r.html").read_text()
    for built, warnings in ((3000, 0), (1000, 1)):
        shown = show(findings[:1], root=tmp_path / "new", processes=[Process(built=built)])
        assert shown.each(".line > code") == ["one;", "two;"]
        assert ["newer" in each for each in shown.each(".file .notice")] == [True] * warnings


def test_a_big_report_shows_what_matters_and_says_what_it_leaves_out(show, tmp_path):
    (tmp_path / "a.cu").write_text("".join(f"x{n};\n" for n in range(1, 100_001)))
    shown = show([error(99_999)] * 500, [row(n, count=n) for n in range(1, 6001)])
    assert shown.each("#source > .notice") == [
        "1,001 lines of least importance are only in the tables."
    ]
    assert shown.each("#f0-6000 code, #f0-99999 code, #f0-50000") == ["x6000;", "x99999;"]
    assert (len(shown.each(".finding")), "495 more" in shown.each(".notes")[0]) == (5, True)
    assert shown.each("#sites [role=status]") == ["15 of 6,000 rows"]


def test_malformed_tables_and_pictures_are_refused():
    for make, message in [
        (lambda: Picture("p", "ab", "x", [[1]]), "needs 2 rows of 1 values"),
        (lambda: Picture("p", "a", "x", [[float("nan")]]), "nan is not a finite number"),
        (lambda: Picture("p", "a" * 257, "x" * 256, []), "65,536 cells"),
        (lambda: Table("t", ["a"], [[1, 2]]), "a cell for each column"),
    ]:
        with pytest.raises(InstrumentError, match=message):
            make()


def test_the_terminal_shows_the_start_of_a_table():
    table = Table("Sizes", ["name", "size"], [["\x1b[2J", 0.5]] * 20)
    lines = text.render(Report("cpu", 0, [], [], [], [table])).splitlines()
    assert lines[:3] == ["Sizes", "  name     size", "  \\x1b[2J  0.50"]
    assert lines[17] == "  and 5 more rows; --json has them all"
