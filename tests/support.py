"""What several test files share."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from instrument.platforms.cuda.build import choose_archs
from instrument.platforms.cuda.sdk import find_cuda

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = ROOT / "tests" / "programs"
WORKLOADS = ROOT / "benchmarks" / "workloads"
COMMAND = [sys.executable, "-m", "instrument"]


def cli(*words, cwd=None, status=0, **environment):
    """Run the command as a user would. Whatever happens, it must not show a traceback."""
    done = subprocess.run(
        [*COMMAND, *map(str, words)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def refusal(*words, **options):
    """The message of a command that must fail as bad usage."""
    return cli(*words, status=2, **options).stderr


def program(*names):
    """The first of these that is installed; the test is skipped if none is."""
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]}")


def nvcc(*words):
    """Run NVIDIA's own compiler, for the GPU that is present."""
    cuda, (arch,) = find_cuda(), choose_archs([], "gpu")
    command = [
        program(cuda.program("nvcc"), "nvcc"),
        f"-arch={arch}",
        f"-L{cuda.library_directory}",
    ]
    subprocess.run([*command, *words], check=True)


def seeded(examples):
    """Hypothesis settings with which every run is the same."""
    hypothesis = pytest.importorskip("hypothesis")
    fixed = {"derandomize": True, "deadline": None, "database": None}
    lenient = list(hypothesis.HealthCheck)
    return hypothesis.settings(max_examples=examples, suppress_health_check=lenient, **fixed)


def line_of(path, text):
    (number,) = (n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line)
    return number


def marked_counts(path):
    """From comments such as `// => read global 4 x 32; write shared 4 x 32`."""
    counts = Counter()
    for number, line in enumerate(path.read_text().splitlines(), 1):
        for access, space, size, count in re.findall(
            r"(\w+) (\w+) (\w+) x (\d+)", line.partition("// =>")[2]
        ):
            counts[number, access, space, None if size == "any" else int(size)] += int(count)
    return dict(counts)


def reported_counts(report):
    counts = Counter()
    for row in report.sites:
        counts[row.line, row.access, row.space, row.size] += row.count
    return dict(counts)
