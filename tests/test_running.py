"""Exit statuses, reports, and the ways in which a program can end."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, PROGRAMS, ROOT, cli, line_of, refusal

SOURCE = PROGRAMS / "endings.cu"


@pytest.fixture
def program(cuda):
    return cuda.build(SOURCE, tools=["count"])


def test_the_contract(cuda, tmp_path):
    file = tmp_path / "report.json"
    done = cli("run", SOURCE, "--device", cuda.device, "--json", file, "--", "a b", "--tool", "-o")
    assert done.stdout == "[a b][--tool][-o]"
    assert done.stderr.endswith(f"instrument: 32 writes (on the {cuda.device.upper()})\n")
    assert json.loads(file.read_text()) == {
        "schema": 1,
        "device": cuda.device,
        "complete": True,
        "reasons": [],
        "exit_code": 0,
        "tools": ["count"],
        "findings": [],
        "suppressed": 0,
        "coverage": [{"kernel": "fill(int*)", "launches": 1, "checked": 1, "reason": None}],
        "sites": [
            {
                "kernel": "fill(int*)",
                "file": str(SOURCE),
                "line": line_of(SOURCE, "void fill"),
                "access": "write",
                "space": "global",
                "size": 4,
                "count": 32,
                "bytes": 128,
                "requests": 0,
                "sectors": 0,
                "wavefronts": 0,
            }
        ],
    }


def test_auto_says_which_device_it_took():
    first, *_, last = cli("run", SOURCE).stderr.splitlines()
    assert f"running on the {last[-4:-1]}" in first


def test_endings(program):
    def ending(how):
        run = program.run(how)
        return run.exit_code, run.report.complete, run.count("write")

    assert ending("unsynchronised") == (0, True, 32)
    assert ending("status") == (7, True, 32)
    assert ending("reset") == (0, True, 64)
    assert ending("fork") == (0, True, 32)
    assert ending("abort") == (128 + signal.SIGABRT, False, 32)
    assert ending("crash") == (128 + signal.SIGSEGV, False, 32)
    assert ending("_exit") == (0, True, 32)
    assert ending("exec")[:2] == (0, False)


def test_exit_statuses(program):
    cli("run", program.path, "--", "status", status=7)
    said = cli("run", program.path, "--", "crash", status=139).stderr
    assert "incomplete: the program was killed by signal 11" in said


def test_an_error_finding_gives_66_unless_the_program_fails(cuda, tmp_path):
    (tool := tmp_path / "complain.py").write_text(
        "from instrument import Pass\n"
        "class Complain(Pass):\n"
        "    cpp = '''static int once =\n"
        '        (instrument::report({"complain", "bad", "it is bad", {}, ~0u, {}, 1}), 0);\'\'\'\n'
        "    def run(self, module, context): pass\n"
    )
    path = cuda.build(SOURCE, tools=[tool]).path
    assert cli("run", path, status=66).stderr.count("error: it is bad [complain: bad]") == 1
    cli("run", path, "--", "status", status=7)
    alone = subprocess.run([path, "x"], cwd=tmp_path, capture_output=True, text=True, env=bare())
    assert (alone.returncode, alone.stdout) == (66, "[x]")
    assert "it is bad" in alone.stderr
    examples = ROOT / "examples"
    cli("run", "--tool", examples / "nan_stores.py", examples / "averages.cu", status=66)


def bare():
    return {**os.environ, "PATH": "/nowhere"}


def test_an_executable_moves_and_needs_no_python(program, tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    shutil.move(program.path, folder / "app")
    for _ in range(2):  # the second run's results replace the first's
        done = subprocess.run(["./app"], cwd=folder, env=bare(), capture_output=True, check=True)
    assert f"instrument report {folder}/app.results" in done.stderr.decode()
    assert "instrument: 32 writes" in cli("report", folder / "app.results").stderr


def test_a_script_may_start_several_programs(program, tmp_path):
    (script := tmp_path / "both").write_text(f"#!/bin/sh\n{program.path}\n{program.path}\n")
    script.chmod(0o755)
    assert "instrument: 64 writes" in cli("run", script).stderr


def is_alive(pid):
    return Path("/proc", pid).exists()


def test_timeout_keeps_results_and_leaves_no_process(program):
    for seconds in (2, 10, 60):  # until it is long enough for the program to reach its hang
        done = cli("run", "--timeout", seconds, program.path, "--", "hang", status=124)
        if done.stdout:
            break
    assert f"incomplete: the program ran past the timeout of {seconds} s" in done.stderr
    assert "instrument: 32 writes" in done.stderr
    assert [is_alive(pid) for pid in done.stdout.split()] == [False, False]


def test_timeout_before_anything_was_recorded():
    said = cli("run", "--timeout=0.1", shutil.which("sleep"), "--", 600, status=124).stderr
    assert "ran past the timeout" in said


@pytest.mark.parametrize("how", ["terminal", "interrupt", "terminate"])
def test_ctrl_c_keeps_results_and_leaves_no_process(program, how):
    with subprocess.Popen(
        [*COMMAND, "run", program.path, "--", "hang"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell makes its background jobs ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as running:
        pids = running.stdout.readline().split()
        assert list(map(is_alive, pids)) == [True, True]
        if how == "terminal":  # which signals the whole foreground group
            os.killpg(running.pid, signal.SIGINT)
        else:
            running.send_signal(signal.SIGINT if how == "interrupt" else signal.SIGTERM)
        said = running.communicate(timeout=60)[1]
    assert running.returncode == 130
    assert "the program was interrupted" in said
    assert "instrument: 32 writes" in said
    assert list(map(is_alive, pids)) == [False, False]


def test_an_executable_is_not_taken_for_what_it_is_not(cuda, program):
    other = {"cpu": "gpu", "gpu": "cpu"}[cuda.device]
    assert f"built for the {cuda.device.upper()}" in refusal("run", program.path, "--device", other)
    tool = ROOT / "examples/zero_stores.py"
    assert "not built with the tool zero-stores" in refusal("run", program.path, "--tool", tool)
    assert "arguments after --" in refusal("run", program.path, "-v")
    assert "left no results" in refusal("run", shutil.which("true"))


def test_only_an_executables_site_tables_say_what_it_was_built_with(tmp_path):
    tool = dict.fromkeys(("file", "digest", "reports")) | {"keeps_files": True, "options": {}}
    table = {"format": 1, "source": "a.cu", "device": "cpu", "tools": [{"name": "trace", **tool}]}
    table |= {"frames": [], "device_sites": [], "host_sites": []}

    def run(section, text, status=2):
        place = f'__attribute__((section("{section}"), used))'
        source = f"const char table[] {place} = {json.dumps(text)}; int main() {{}}"
        subprocess.run(["g++", "-xc++", "-", "-o", "app"], input=source.encode(), cwd=tmp_path)
        return cli("run", "./app", "--tool", "trace", cwd=tmp_path, status=status).stderr

    assert "a site table is malformed" in run(".instrument", json.dumps(table)[:-1])
    assert not (tmp_path / "app.results").exists()
    assert "left no results" in run(".instrument", json.dumps(table, indent=1))
    assert (tmp_path / "app.results").is_dir()
    assert "app did not use CUDA" in run(".rodata", json.dumps(table, separators=",:"), status=0)
