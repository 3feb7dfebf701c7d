"""The tools' address map, against a model that keeps the owner of every byte."""

import json
import subprocess
from collections import Counter

import pytest
from support import PROGRAMS, ROOT, program, seeded

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies

QUERIES = "holding", "starting_at", "overlapping", "first_starting_after", "first_ending_after"
OPERATIONS = st.sampled_from(["insert"] * 4 + ["erase", "erase_span", "erase_smaller", *QUERIES])
STEPS = st.lists(st.tuples(OPERATIONS, st.integers(0, 30), st.integers(1, 9)), min_size=30)


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    built = tmp_path_factory.mktemp("map") / "echo"
    sources = PROGRAMS / "address_map_echo.cpp", ROOT / "runtime/host/json.cpp"
    flags = "-std=c++17", "-D_GLIBCXX_DEBUG", f"-I{ROOT}/runtime/include"
    subprocess.run([program("g++"), *flags, *sources, "-o", built], check=True)
    return built


def modelled(steps):
    owners = {}  # for each byte, the start of its range
    for operation, start, size in steps:
        sizes = Counter(owners.values())
        touched = sorted({owners[byte] for byte in range(start, start + size) if byte in owners})
        exact = [start] if start in sizes else []
        answer, gone = {
            "insert": (touched, touched),
            "erase": (exact, exact),
            "erase_span": ([], touched),
            "erase_smaller": ([], [each for each in sizes if sizes[each] < size]),
            "holding": ([owners[start]] if start in owners else [], []),
            "starting_at": (exact, []),
            "overlapping": (touched, []),
            "first_starting_after": (sorted(each for each in sizes if each > start)[:1], []),
            "first_ending_after": (sorted(owners[b] for b in owners if b >= start)[:1], []),
        }[operation]
        owners = {byte: owner for byte, owner in owners.items() if owner not in gone}
        if operation == "insert":
            owners |= dict.fromkeys(range(start, start + size), start)
        yield [answer, sorted(map(list, Counter(owners.values()).items()))]


@seeded(60)
@given(STEPS, st.sampled_from([0, 2**47, 2**64 - 40]))
def test_it_agrees_with_the_model(echo, steps, lowest):
    steps = [(operation, lowest + start, size) for operation, start, size in steps]
    lines = "".join(" ".join(map(str, step)) + "\n" for step in steps)
    said = subprocess.run(echo, input=lines, capture_output=True, text=True, check=True).stdout
    assert list(map(json.loads, said.splitlines())) == list(modelled(steps))
