"""One example plugin, unchanged, on the same kernel in CUDA, OpenCL and SYCL."""

import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, reported_counts

import instrument
from instrument.run import running

# All have their accesses on the same lines.
CUDA = """extern "C" __global__ void thin(const int* in, int* out, int n) {
  __shared__ int tile[64]; int l = threadIdx.x, i = blockIdx.x * 64 + l;
  tile[l] = i < n ? in[i] : 0;
  __syncthreads();
  if (i < n)
    for (int round = 0; round < 3; ++round) out[round * n + i] = i % 4 ? 0 : tile[l];
  if (l == 0) atomicAdd(out + 3 * n, 1);
}"""
OPENCL = """kernel void thin(global const int* in, global int* out, int n) {
  local int tile[64]; int l = get_local_id(0), i = get_global_id(0);
  tile[l] = i < n ? in[i] : 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (i < n)
    for (int round = 0; round < 3; ++round) out[round * n + i] = i % 4 ? 0 : tile[l];
  if (l == 0) atomic_add(out + 3 * n, 1);
}"""
SYCL = """void thin(sycl::nd_item<1> item, int* tile, const int* in, int* out, int n) {
  int l = item.get_local_id(0), i = item.get_global_id(0);
  tile[l] = i < n ? in[i] : 0;
  sycl::group_barrier(item.get_group());
  if (i < n)
    for (int round = 0; round < 3; ++round) out[round * n + i] = i % 4 ? 0 : tile[l];
  if (l == 0) sycl::atomic_ref<int, sycl::memory_order_relaxed, sycl::memory_scope_device>(
      out[3 * n])++;
}
int main() {
  sycl::queue queue;
  int *in = sycl::malloc_shared<int>(N, queue), *out = sycl::malloc_shared<int>(3 * N + 1, queue);
  for (int i = 0; i < N; ++i) in[i] = i + 1;
  out[3 * N] = 0;
  queue.submit([&](sycl::handler& handler) {
    sycl::local_accessor<int> tile(64, handler);
    handler.parallel_for(sycl::nd_range<1>(GROUPS * 64, 64),
                         [=](sycl::nd_item<1> item) { thin(item, &tile[0], in, out, N); });
  }).wait();
  for (int i = 0; i <= 3 * N; ++i) printf("%d ", out[i]);
}"""
N, GROUPS = 1000, 16
TOOLS = [ROOT / "examples" / "zero_stores.py", "count"]


def check(out, report):
    assert out == [0 if i % 4 else i + 1 for i in range(N)] * 3 + [GROUPS]
    assert report.complete
    notes = [(each.line, each.message) for each in report.findings]
    assert notes == [(6, f"{3 * N * 3 // 4} of {3 * N} stores wrote zero")]
    assert reported_counts(report) == {
        (3, "read", "global", 4): N,
        (3, "write", "shared", 4): GROUPS * 64,
        (6, "read", "shared", 4): 3 * N // 4,
        (6, "write", "global", 4): 3 * N,
        (7, "atomic", "global", 4): GROUPS,
    }


def test_cuda_and_opencl_agree_with_arithmetic(compile_opencl):
    for module in (instrument.compile(CUDA, TOOLS, "cpu"), compile_opencl(OPENCL, TOOLS)):
        out = np.zeros(3 * N + 1, "i4")
        module["thin"].launch(GROUPS, 64, np.arange(1, N + 1, dtype="i4"), out, N)
        check(list(out), module.results())


@pytest.mark.dpcpp
@pytest.mark.parametrize("target", ["spir64", "spir64_x86_64"])
def test_so_does_sycl(tmp_path, target):
    sizes = f"constexpr int N = {N}, GROUPS = {GROUPS};"
    (tmp_path / "thin.cpp").write_text(f"#include <sycl/sycl.hpp>\n{sizes}\n#line 1\n{SYCL}")
    compiler = Path(sysconfig.get_path("scripts"), "instrument-cc")
    subprocess.run(
        [compiler, "-fsycl", f"-fsycl-targets={target}", "thin.cpp", "-o", "thin"],
        cwd=tmp_path,
        env=os.environ | {"INSTRUMENT_TOOLS": f'"{TOOLS[0]}" {TOOLS[1]}'},
        check=True,
    )
    outcome = running.run(tmp_path / "thin", capture=True)
    check(list(map(int, outcome.finished.stdout.split())), outcome.report)
