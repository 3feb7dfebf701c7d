"""Many processes, and results that were cut short. Each launch of work.cu writes 64 times."""

import json
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, cli, line_of, refusal

from instrument import InstrumentError, Results
from instrument.results import merging
from instrument.run.reporting import make_report

SOURCE = Path(__file__).parent / "programs" / "work.cu"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(*command, limit=None, **environment):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    return subprocess.Popen(
        command,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        preexec_fn=None if limit is None else limit_files,
        text=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    )


def finish(*command, **options):
    with start(*command, **options) as process:
        said = process.communicate()[1]
    return process.returncode, said


def report(folder="work.results"):
    return make_report(merging.read(Path(folder)))


def writes(made):
    return sum(row.count for row in made.sites if row.access == "write")


def as_rank(rank, job="job", size=3):
    return {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": size, "PMIX_NAMESPACE": job}


def test_a_forked_child_adds_its_own_work_and_not_its_parents(work):
    said = cli("run", work, "--json", "r.json", "--", "launch", "fork", "overrun", status=66).stderr
    assert "192 writes, 1 error (on the CPU, in 2 processes)" in said
    assert "is in every process" in said
    data = json.loads(Path("r.json").read_text())
    assert [(each["count"], each["processes"]) for each in data["findings"]] == [(2, [0, 1])]
    assert [each["exit_code"] for each in data["processes"]] == [0, 0]
    assert sorted(data["tables"][-1]["rows"]) == [[32], [64]]


def test_a_killed_child_makes_the_report_incomplete(work):
    assert finish(work, "launch", "leave", "launch", "kill")[0] == 0
    made = report()
    (child,) = (each for each in made.processes if each.exit_code is None)
    assert (made.reasons, writes(made)) == ([f"process {child.pid} did not end normally"], 64)


def test_findings_outlive_sigkill_and_counts_a_hangup(work):
    assert finish(work, "overrun", "kill")[0] == -signal.SIGKILL
    said = cli("report", "work.results", "--html", "r.html", status=66).stderr
    assert f"work.cu:{line_of(SOURCE, '+ offset')}: error: read of 4 bytes" in said
    assert "This report is incomplete" in Path("r.html").read_text()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup would have it ignored
        finish(work, "launch", "hangup")
        assert (report().exit_code, report().complete, writes(report())) == (129, False, 64)


def test_processes_that_overlap_are_one_run(work):
    finish(work, "launch")
    Path(stale := str(next(Path("work.results").iterdir()).with_suffix(".trace"))).touch()
    Path("work.results/notes.txt").touch()
    with start(work, "pause", "launch") as first:
        assert first.stdout.readline() == "paused\n"
        for each in [start(work, "launch") for _ in range(8)]:
            each.communicate()
        assert report().reasons == [f"process {first.pid} is still running"]
        first.communicate()
    assert (report().complete, writes(report())) == (True, 9 * 64)
    assert (Path(stale).exists(), Path("work.results/notes.txt").exists()) == (False, True)


def test_the_tests_of_one_ctest_are_one_run(work):
    Path("ctest").symlink_to(shutil.which("sh"))  # it is known by its name
    for _ in range(2):
        finish("./ctest", "-c", '"$0" launch; "$0" overrun; "$0" fail; true', work)
        assert (len(report().processes), writes(report())) == (3, 128)
    said = cli("report", "work.results", status=3).stderr
    assert "(work overrun)\n" in said
    assert "(work fail) ended with status 3" in said


def test_ranks_are_one_run_and_a_missing_one_is_named(work):
    finish(work, "launch", **as_rank(1, job="yesterday"))
    finish(work, "overrun", **as_rank(2))
    finish(work, "launch", **as_rank(0))
    assert report().reasons == ["1 of 3 ranks left no results here: 1"]
    finish(work, "launch", **as_rank(1))
    made = report()
    assert (made.complete, writes(made), made.findings[0].processes) == (True, 192, (2,))
    assert [each.rank for each in made.processes] == [0, 1, 2]


def test_each_rank_may_have_its_own_instrument_run(work):
    command = *COMMAND, "run", work, "--results", "shared", "--"
    finish(work, "launch", INSTRUMENT_RESULTS="shared")  # an earlier run, to be replaced
    with start(*command, "launch", "pause", **as_rank(0, size=2)) as slow:
        assert slow.stdout.readline() == "paused\n"
        said = [
            finish(*command, "launch", "launch", **as_rank(1, size=2))[1],
            slow.communicate()[1],
        ]
    assert [each.splitlines()[-1] for each in said] == [
        "instrument: 128 reads, 128 writes (on the CPU); 2 of 2 launches checked",
        "instrument: 64 reads, 64 writes (on the CPU); 1 of 1 launch checked",
    ]
    assert (report("shared").complete, writes(report("shared"))) == (True, 192)


def test_run_finds_a_launcher_on_the_path(work):
    said = cli("run", "sh", "--", "-c", '"$0" launch & "$0" launch; wait', work).stderr
    assert "128 writes (on the CPU, in 2 processes)" in said


def test_folders_merge_and_namesakes_stay_apart(work):
    finish(work, "overrun")
    (journal,) = Path("work.results").iterdir()
    Path("other").mkdir()
    elsewhere = SOURCE.parents[1] / "elsewhere"
    moved = journal.read_text().replace(json.dumps(str(SOURCE.parent)), json.dumps(str(elsewhere)))
    Path("other", journal.name).write_text(moved)
    cli("report", "work.results", "other", journal, "--json", "r.json", status=66)
    data = json.loads(Path("r.json").read_text())
    files = ["elsewhere/work.cu", "programs/work.cu"]
    assert sorted(each["file"] for each in data["findings"]) == files
    assert sorted(each["related"][0]["file"] for each in data["findings"]) == files
    assert sorted((r["file"], r["count"]) for r in data["sites"] if r["space"] == "shared") == [
        (file, 32) for file in files for _ in ("read", "write")
    ]


@pytest.mark.parametrize("room", [0, 60, 1000])
def test_a_full_disk_spares_the_program_and_loses_no_failure(work, room):
    status, said = finish(work, "overrun", limit=room, INSTRUMENT_RUN="a run")
    assert (status, said.count("incomplete: cannot write results in")) == (66, 1)
    cause = "could not write all its results: File too large" if room == 1000 else "holds nothing"
    assert [cause in reason for reason in report().reasons] == [True]


def test_damage_is_named_and_writes_nothing(work):
    finish(work, "launch")
    (journal,) = Path("work.results").iterdir()
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:-1]) + bytes(4096))  # as after a power cut
    assert (report().complete, writes(report())) == (False, 64)
    journal.write_bytes(b"".join([*lines[:2], b"\xff" + lines[2], *lines[3:]]))
    Path("r.html").write_text("the last report")
    assert f"{journal} is damaged at line 3" in refusal("report", "work.results", "--html=r.html")
    assert Path("r.html").read_text() == "the last report"
    for content in (work.read_bytes(), b"[" * 100_000 + b"\n"):
        journal.write_bytes(content)
        with pytest.raises(InstrumentError, match="is not a results file"):
            report()


def test_a_tool_can_open_stored_results(work):
    with start(work, "launch") as process:
        process.communicate()
    (own,) = Results.open("work.results", "banks").processes
    (journal,) = Path("work.results").iterdir()
    assert (own.pid, own.file("bin")) == (process.pid, journal.with_suffix(".bin"))
    assert line_of(SOURCE, "out[threadIdx") in {site.line for site in own.sites.values()}
    own.mark_incomplete("it ran out of room")
    assert own.reasons == ["it ran out of room"]
    with pytest.raises(InstrumentError, match="has no results of the tool trace"):
        Results.open("work.results", "trace")
