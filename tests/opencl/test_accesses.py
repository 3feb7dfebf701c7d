"""The sites of OpenCL C, and hooks at them. They run on PoCL, if there is no other device."""

from pathlib import Path

import numpy as np
import pytest
from support import ROOT, marked_counts, reported_counts

from instrument import Counters, InstrumentError, Records, Tool, guard, hook, sites

ACCESSES = Path(__file__).parent / "programs" / "accesses.cl"


@pytest.mark.parametrize("tools", [["count"], ["trace", "memcheck"]])
def test_counts_are_exact_and_results_unchanged(compile_opencl, tools):
    module = compile_opencl(ACCESSES, tools, flags="-cl-std=CL3.0")
    x, n, i = np.arange(2048, dtype="f4"), np.zeros(128, "i4"), np.arange(64)
    module["plain"].launch(2, 32, x.copy(), n, np.int32([10, 20, 30, 40]), np.int32([0, 500, 0]))
    assert list(n[:64]) == list((31 - i) % 4 + 1 + 10 * (i % 4 + 1) + 500)
    module["vectors"].launch(2, 32, floats := x.copy(), halves := np.zeros(256, "f2"))
    assert list(halves) == list(range(256)) and list(floats[512:640:2]) == list(7 * i + 2)
    module["atomics"].launch(2, 32, n := np.zeros(66, "i4"), modern := np.zeros(65, "i4"))
    assert list(n) == [64, 0, *[7] * 64] and modern[0] == sum(range(64))
    module["copies"].launch(2, 32, x)
    assert list(x[300:380:2]) == list(range(200, 240)) and x[301] == 301
    report = module.results()
    assert report.complete and not report.findings
    assert reported_counts(report) == marked_counts(ACCESSES)


class Values(Tool):
    """What the device shim says of each access."""

    seen = Records(kind="u8", low="u64", high="u64", thread="u32", block="u64", lanes="u32")
    on_access = hook(
        sites.accesses("global"),
        when="after",
        cuda="""
        using namespace instrument;
        if (is_leader(active_lanes()))
          seen.push(site, uint8_t(access.kind), access.bits, access.high_bits, thread_in_block(),
                    block_in_grid(), count_lanes(ballot(active_lanes(), true)));""",
    )

    def report(self, results):
        type(self).rows = [(each.site.line, *each[1:]) for each in results[self.seen]]
        return ()


def test_hooks_see_values_and_positions(compile_opencl):
    module = compile_opencl(
        """typedef struct { int a, b, c; } Triple;
        kernel void k(global int* n) {
          if (get_global_id(0) != 3 || get_global_id(1) != 5) return;
          int4 four = vload4(0, n);
          ((global short2*)n)[8] = (short2)(-1, four.y);
          ((global Triple*)n)[2] = ((global Triple*)n)[0];
          atomic_add(n + 3, 100);
        }""",
        [Values],
    )
    module["k"].launch((2, 2), (2, 4), np.arange(1, 10, dtype="i4"))
    module.results()
    where = 1 + 2 * 1, 1 + 2 * 1, 1  # item (1,1) of group (1,1), in a warp of its own
    assert Values.rows == [
        (4, 0, 2 << 32 | 1, 4 << 32 | 3, *where),
        (5, 1, 2 << 16 | 0xFFFF, 0, *where),
        (6, 0, 2 << 32 | 1, 3, *where),
        (6, 1, 2 << 32 | 1, 3, *where),
        (7, 2, 4, 0, *where),
    ]


class Synchronisation(Tool):
    tally = Counters("times")
    on_each = hook(sites.barriers() | sites.fences(), cuda="tally.times.add(site, 1);")
    first_group_only = guard(sites.atomics(), cuda="return blockIdx.x == 0;")

    def report(self, results):
        for site, counted in results[self.tally].items():
            yield site.note(f"{counted.times} of {site.kind} {site.operation}")


def test_barriers_fences_and_guards(compile_opencl):
    module = compile_opencl(
        """kernel void k(global int* n) {
          for (int round = 0; round < 3; ++round) barrier(CLK_LOCAL_MEM_FENCE);
          mem_fence(CLK_GLOBAL_MEM_FENCE);
          atomic_inc(n);
        }""",
        [Synchronisation],
    )
    module["k"].launch(5, 8, total := np.zeros(1, "i4"))
    notes = [(each.line, each.message) for each in module.results().findings]
    assert notes == [(2, "120 of barrier barrier"), (3, "40 of fence mem_fence")]
    assert total[0] == 8


def test_an_example_with_records(compile_opencl):
    source = "kernel void k(global float* x) {\n x[get_global_id(0)] /= x[get_global_id(0)];\n}"
    module = compile_opencl(source, [ROOT / "examples" / "nan_stores.py"])
    module["k"].launch(2, 4, np.float32([1, 2, 3, 4, 5, 0, 0, 8]))
    (found,) = module.results().findings
    assert (found.line, found.count) == (2, 2)
    assert found.message == "thread 1 of block 1 stored a NaN"


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("*n = read_imagei(image, (int2)0).x;", "cannot decode the access made by read_imagei"),
        ("local int l; *(*n ? (int*)n : (int*)&l) = 1;", "cannot tell which memory"),
    ],
)
def test_what_cannot_be_described_makes_the_report_incomplete(compile_opencl, statement, reason):
    cl = pytest.importorskip("pyopencl")
    source = f"kernel void k(global int* n, read_only image2d_t image) {{\n{statement}\n}}"
    module = compile_opencl(source, ["count"], flags="-cl-std=CL3.0")
    assert module.results().complete
    image = cl.image_from_array(module.queue.context, np.ones((2, 2, 4), np.int32), 4)
    module["k"].launch(1, 1, np.ones(16, np.int32), image)
    assert f"kernel.cl:2: {reason}" in module.results().reasons[0]


def test_the_manuals_example():
    pytest.importorskip("pyopencl")
    example = (ROOT / "docs" / "opencl.md").read_text().partition("```python\n")[2]
    exec(example.partition("```")[0], names := {})
    assert names["module"].device == "opencl"


def test_arguments_are_checked(compile_opencl):
    source = "kernel void k(global const float4* x, global uint* n, local int* l, uchar small) {}"
    module = compile_opencl(source)
    x, n = np.zeros(8, "f4"), np.zeros(8, "u4")
    for values, problem in [
        ((x, n, 4), "takes 4 arguments, and got 3"),
        ((n, n, 4, 1), "must be an array of float4, not of uint32"),
        ((x[:6], n, 4, 1), "no whole number of elements"),
        ((x, x.view("u4")[2:], 4, 1), "overlaps an earlier argument"),
        ((x, n, n, 1), "must be a positive number of bytes"),
        ((x, n, 4, 256), "must be from 0 to 255"),
    ]:
        with pytest.raises(TypeError, match=problem):
            module["k"].launch(1, 1, *values)
    with pytest.raises(InstrumentError, match="INVALID_WORK_GROUP_SIZE"):
        module["k"].launch(1, 1 << 20, x, n, 4, 1)
    with pytest.raises(KeyError, match="no kernel 'j'"):
        module["j"]
    module.close()
    with pytest.raises(InstrumentError, match="closed"):
        module["k"]


def test_pyopencls_arrays_stay_on_the_device_and_modules_apart(compile_opencl):
    import pyopencl as cl
    from pyopencl import array

    source = "kernel void twice(global int* n) { n[get_global_id(0)] *= 2; }"
    first, second = (compile_opencl(source, ["count"]) for _ in range(2))
    other_context = cl.Context([first.queue.device])
    numbers = array.to_device(cl.CommandQueue(other_context), np.arange(8, dtype="i4"))
    for module in (first, second, second):
        module["twice"].launch(1, 8, numbers)
    assert list(numbers.get()) == list(range(0, 64, 8))
    second.close()
    assert [sum(row.count for row in m.results().sites) for m in (first, second)] == [16, 32]
