"""Finding the toolchain, and installing the package."""

import errno
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
from support import COMMAND, PROGRAMS, ROOT, cli, program, refusal

from instrument.platforms.cuda.gpu import present_gpu
from instrument.platforms.cuda.sdk import find_cuda
from instrument.support import cache
from instrument.support.errors import InstrumentError
from instrument.toolchain import OLDEST_GCC
from instrument.toolchain.clang import find_clang

BUILD = "build", PROGRAMS / "endings.cu", "-o", "out"


def test_doctor_shows_what_was_found():
    lines = cli("doctor").stdout.splitlines()
    found = {line.split()[1]: line for line in lines if line.startswith("ok")}
    assert str(find_clang().path) in found["clang"]
    assert str(find_cuda().root) in found["CUDA"]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("INSTRUMENT_CLANG", "/absent", "INSTRUMENT_CLANG is /absent, which is not a program"),
        ("INSTRUMENT_CLANG", "g++", "is not clang"),
        ("INSTRUMENT_CUDA", "/absent", "there is no CUDA folder /absent"),
        ("INSTRUMENT_CUDA", ROOT, "lacks bin/ptxas"),
        ("INSTRUMENT_CXX", "absent++", "the host compiler absent++ was not found"),
        ("INSTRUMENT_CACHE", ROOT / "LICENSE", "cannot make the cache folder"),
    ],
)
def test_what_is_missing_is_named_with_its_mend(tmp_path, variable, value, message):
    said = refusal(*BUILD, cwd=tmp_path, **{variable: value})
    assert message in said
    assert "to mend it" in said
    assert message in cli("doctor", status=1, **{variable: value}).stdout


def test_clang_of_another_version_is_refused(tmp_path):
    clang = script(tmp_path / "clang", "echo clang version 23.1.0")
    assert "is clang 23.1.0, but" in refusal(*BUILD, cwd=tmp_path, INSTRUMENT_CLANG=clang)


def test_fetching_clang_can_be_forbidden(tmp_path):
    bare = {"PATH": tmp_path, "INSTRUMENT_CACHE": tmp_path / "cache", "INSTRUMENT_CLANG": ""}
    said = refusal(*BUILD, cwd=tmp_path, INSTRUMENT_NO_DOWNLOAD=1, **bare)
    assert "INSTRUMENT_NO_DOWNLOAD forbids" in said
    doctor = cli("doctor", status=1, INSTRUMENT_NO_DOWNLOAD=0, **bare).stdout
    assert "the first build that needs it fetches it from conda-forge" in doctor
    assert not (tmp_path / "cache" / "clang-22").exists()


def test_a_wheel_holds_everything_and_works_elsewhere(tmp_path):
    pytest.importorskip("setuptools", "77")
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    copy, site = tmp_path / "copy", tmp_path / "site"
    wanted = set()
    for package, folder in packages["package-dir"].items():
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
        files = (path for path in (copy / folder).rglob("*") if path.is_file())
        wanted |= {Path(*package.split("."), file.relative_to(copy / folder)) for file in files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    offline = "--quiet", "--no-index", "--no-deps", "--no-build-isolation"
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", site, copy]
    subprocess.run(pip, check=True)
    assert wanted - {path.relative_to(site) for path in site.rglob("*")} == set()

    shutil.rmtree(copy)
    (tmp_path / "k.ll").write_text(
        'target triple = "nvptx64-nvidia-cuda"\n'
        "define ptx_kernel void @k(ptr %p) { store i32 1, ptr %p\n ret void }"
    )
    script = (
        "from instrument import cli, passes, runtime, toolchain;"
        "print(cli.__file__, passes.__file__, toolchain.RUNTIME);"
        "exit(cli.main('opt --tool count k.ll -o k.ptx'.split()))"
    )
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, 'site'); {script}"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert all((tmp_path / path).is_relative_to(site) for path in done.stdout.split())
    assert "red.relaxed" in (tmp_path / "k.ptx").read_text()

    # Python finds the clone first. -S hides an editable install's finder, as a user has none.
    path = os.pathsep.join([str(site), *filter(None, sys.path)])
    in_clone = [
        sys.executable,
        "-S",
        "-c",
        "import instrument.passes.count as c; print(c.__file__)",
    ]
    environment = {**os.environ, "PYTHONPATH": path}
    done = subprocess.run(in_clone, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout == f"{ROOT / 'passes' / 'count.py'}\n", done.stderr


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_too_old_a_host_compiler_is_named(tmp_path):
    old = script(tmp_path / "g++", "echo 'g++ (GCC) 7.3.1 20180303 (Red Hat 7.3.1-5)'")
    message = f"is g++ 7.3.1, and {OLDEST_GCC} or later is needed"
    assert message in refusal(*BUILD, cwd=tmp_path, INSTRUMENT_CXX=old)
    assert message in cli("doctor", status=1, INSTRUMENT_CXX=old).stdout


@pytest.mark.skipif(present_gpu() is not None, reason="the real driver would be loaded")
@pytest.mark.parametrize(
    ("version", "status", "message"),
    [
        (11040, 0, "too old: it supports CUDA 11.4"),
        (13000, 803, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
    ],
)
def test_a_driver_that_is_in_the_way_is_named(tmp_path, version, status, message):
    (source := tmp_path / "driver.c").write_text(
        f"int cuDriverGetVersion(int* version) {{ *version = {version}; return 0; }}"
        f"int cuInit(int flags) {{ return {status}; }}"
        + "int cuGetProcAddress_v2(void* name, void** found) { *found = cuInit; return 0; }"
        * (version >= 12000)
    )
    library = tmp_path / "libcuda.so.1"
    subprocess.run([program("gcc"), "-shared", "-fPIC", source, "-o", library], check=True)
    said = cli("run", ROOT / "examples/demo.cu", LD_LIBRARY_PATH=tmp_path).stderr
    assert message in said
    assert "on the CPU device" in said
    assert "no GPU" not in said
    assert re.search(f"UNUSABLE GPU .*{message}", cli("doctor", LD_LIBRARY_PATH=tmp_path).stdout)


@pytest.mark.parametrize(
    ("number", "message"), [(errno.ENOSPC, "is full"), (errno.EROFS, "is read-only")]
)
@pytest.mark.parametrize("call", ["os.open", "pathlib.Path.open", "pathlib.Path.mkdir"])
def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch, call, number, message):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setenv("INSTRUMENT_CACHE", str(tmp_path))
    with pytest.raises(InstrumentError) as caught, monkeypatch.context() as patch:
        patch.setattr(call, refuse)
        cache.obtain("key", lambda: cache.Product(b"data"))
    assert f"the cache folder {tmp_path} {message}" in caught.value.cause
    assert "INSTRUMENT_CACHE" in caught.value.mend


@pytest.mark.parametrize(
    "number, thread", [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGTERM, 1)]
)
def test_a_signal_stops_a_build_and_its_compilers(tmp_path, number, thread):
    """The compiler never ends, and keeps starting children, which hold a pipe open."""
    os.mkfifo(pipe := tmp_path / "pipe")
    compiler = script(
        tmp_path / "clang",
        f'[ "$1" = --version ] && exec {find_clang().path} --version\n'
        f'exec > "{pipe}"; for each in $(seq 100); do (echo started; exec sleep 90) & done; wait',
    )
    (scratch := tmp_path / "scratch").mkdir()
    with (
        subprocess.Popen(
            [*COMMAND, *BUILD, "--device=cpu"],
            cwd=tmp_path,
            env={**os.environ, "INSTRUMENT_CLANG": str(compiler), "TMPDIR": str(scratch)},
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as build,
        pipe.open() as alive,
    ):
        assert alive.readline() == "started\n"
        if thread:  # the system may choose any; let the main one fall asleep first
            time.sleep(1)
        os.kill(int(os.listdir(f"/proc/{build.pid}/task")[thread]), number)
        assert build.communicate(timeout=60)[1] == "instrument: interrupted\n"
        closing = select.poll()
        closing.register(alive, select.POLLHUP)
        assert closing.poll(60_000)
        assert set(alive.read().split()) <= {"started"}
    assert build.returncode == 130
    assert not (tmp_path / "out").exists()
    assert [each for each in scratch.iterdir() if each.is_dir()] == []
