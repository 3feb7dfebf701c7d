"""Finding the toolchain, and installing the package."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import PROGRAMS, ROOT, cli, refusal

from instrument.toolchain import find_clang, find_cuda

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
    (clang := tmp_path / "clang").write_text("#!/bin/sh\necho clang version 23.1.0\n")
    clang.chmod(0o755)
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
