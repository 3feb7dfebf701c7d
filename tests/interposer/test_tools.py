"""The bundled tools but memcheck, on a program that nvcc built and optimised."""

from pathlib import Path

import pytest
from support import line_of

HABITS = Path(__file__).parent / "programs" / "habits.cu"
CLOSED = """
__global__ void fill(unsigned* words) { words[threadIdx.x] = threadIdx.x == 9 ? 0xF9B7D3A9 : 1; }
void fill_unseen(unsigned* words, int count) { fill<<<1, count>>>(words); }
"""
READER = """
void fill_unseen(unsigned* words, int count);
__global__ void twice(unsigned* words) { words[threadIdx.x] *= 2; }
__global__ void thrice(unsigned* words) { words[threadIdx.x] *= 3; }
int main() {
  unsigned* words;
  cudaMalloc(&words, 128);
  fill_unseen(words, 31);
  twice<<<1, 31>>>(words), thrice<<<1, 32>>>(words);
  cudaDeviceSynchronize();
}
"""


@pytest.fixture
def habits(by_nvcc, cuda_device):
    return by_nvcc(cuda_device, HABITS, "habits", "-O3", "-lineinfo", "-g")


def at(comment):
    return line_of(HABITS, f"// {comment}")


def found(report, severity="error"):
    return {(f["kind"], f["line"]) for f in report["findings"] if f["severity"] == severity}


def test_initcheck_reports_only_the_reads_that_the_source_has(run, habits):
    report = run(habits, tool="initcheck")
    assert (report["findings"], report["complete"]) == ([], True)
    report = run(habits, "--", "faults", tool="initcheck", status=66)
    reads = ("copies", "loads the point", "reads the table", "sums")
    assert found(report) == {("uninitialized-read", at(each)) for each in reads}
    assert found(report, "warning") == {("uninitialized-copy", at("fetches"))}


def test_racecheck_reports_only_the_reads_that_the_source_has(run, habits):
    # memcheck guards the loads, and adds code to the unit that holds racecheck's kernels.
    report = run(habits, "--tool", "memcheck:leaks=false", tool="racecheck")
    assert (report["findings"], report["complete"]) == ([], True)
    races = run(habits, "--", "faults", tool="racecheck", status=66)["findings"]
    lines = [{each["line"], *(other["line"] for other in each["related"])} for each in races]
    reads = {at("loads the point"), at("sums")}
    assert {line for each in lines for line in each & reads} == reads
    assert all(each & reads for each in lines)


def test_synccheck_tells_a_return_from_a_skipped_barrier(run, habits):
    report = run(habits, tool="synccheck")
    assert found(report, "warning") == {("barrier-divergence", at("meets"))}
    report = run(habits, "--", "faults", tool="synccheck", status=66)
    assert found(report) == {("barrier-divergence", at("meets"))}


@pytest.mark.parametrize("tool", ["count", "profile", "trace"])
def test_each_unit_is_counted(run, habits, tool):
    report = run(habits, tool=tool)
    stores = [each for each in report["sites"] if each["line"] == at("meets") + 1]
    assert [(each["access"], each["count"]) for each in stores] == [("write", 48)]
    if tool == "profile":  # two kernels read the table, each in one request of one sector
        (traffic,) = (each for each in report["tables"] if "allocation" in each["title"])
        assert [row[2:4] for row in traffic["rows"] if row[0] == "table"] == [[32, 2 * 32]]


@pytest.mark.devices("gpu")
def test_initcheck_takes_a_closed_kernels_writes_and_no_more(run, by_nvcc, cuda_device, tmp_path):
    (tmp_path / "closed.cu").write_text(CLOSED)
    (tmp_path / "reader.cu").write_text(READER)
    only_cubin = "-c", "-arch=compute_90", "-code=sm_90"
    closed = by_nvcc(cuda_device, tmp_path / "closed.cu", "closed.o", *only_cubin)
    reader = by_nvcc(cuda_device, tmp_path / "reader.cu", "reader", "-lineinfo", closed)
    report = run(reader, tool="initcheck", status=66)
    assert found(report, "warning") == {("uninitialized-read", 3)}
    assert found(report) == {("uninitialized-read", 4)}
