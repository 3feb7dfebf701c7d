"""What `instrument.compile` costs: compiling, launching, and memory over many rounds.

python benchmarks/run_time.py [--device cpu] [--tools memcheck] [--rounds 1000]

On a GPU it also compares a launch with cuda-python's own, and Triton's kernels under the tools with
themselves.
"""

import argparse
import ctypes
import gc
import math
import statistics
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np

import instrument

SOURCE = """extern "C" __global__ void saxpy(int n, float a, const float* x, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i] + y[i];
}"""
N = 32


def median_seconds(work, times, repeats=1, wait=lambda: None):
    taken = []
    for _ in range(times):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        taken.append((time.perf_counter() - start) / repeats)
        wait()
    return statistics.median(taken)


def compiling(tools, device):
    def compile_and_close(source):
        instrument.compile(source, tools, device).close()

    miss = median_seconds(lambda: compile_and_close(f"{SOURCE} // {uuid.uuid4()}"), 9)
    hit = median_seconds(lambda: compile_and_close(SOURCE), 21)
    print(f"compiling: {miss:.2f} s on a miss, {1000 * hit:.0f} ms on a hit")


def bare_launch(x, y):
    """The same kernel, with no tool, through cuda-python with its arguments already packed."""
    from cuda.bindings import driver

    with tempfile.TemporaryDirectory() as folder:
        instrument.compile(SOURCE, [], "gpu", keep=folder).close()
        _, module = driver.cuModuleLoadData(next(Path(folder).glob("*.cubin")).read_bytes())
    _, function = driver.cuModuleGetFunction(module, b"saxpy")
    types = ctypes.c_int, ctypes.c_float, ctypes.c_void_p, ctypes.c_void_p
    values = N, 2.0, x.data_ptr(), y.data_ptr()
    return lambda: driver.cuLaunchKernel(function, 1, 1, 1, N, 1, 1, 0, 0, (values, types), 0)


def launching(module):
    import torch

    x, y = torch.zeros(2, N, device={"gpu": "cuda", "cpu": "cpu"}[module.device])
    kernel = module["saxpy"]
    ours = median_seconds(lambda: kernel.launch(1, N, N, 2.0, x, y), 31, 200, module.synchronize)
    if module.device == "cpu":
        return print(f"launching: {1e6 * ours:.1f} us, which includes running the kernel")
    bare = median_seconds(bare_launch(x, y), 31, 200, module.synchronize)
    print(f"launching: {1e6 * ours:.1f} us, and {1e6 * bare:.1f} us with cuda-python alone")


def memory_in_use(device):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    used = {"host": int(status["VmRSS"].split()[0]) << 10}
    if device == "gpu":
        from cuda.bindings import driver

        _, free, total = driver.cuMemGetInfo()
        used["device"] = total - free
    return used


def leaking(tools, device, rounds):
    def go_round(count):
        for _ in range(count):
            with instrument.compile(SOURCE, tools, device) as module:
                module["saxpy"].launch(1, N, N, 2.0, np.ones(N, "f4"), np.ones(N, "f4"))
                assert not module.results().errors
        return memory_in_use(device)

    before, after = go_round(rounds), go_round(rounds)  # Python's own tables grow at first
    growth = ", ".join(f"{name} {(after[name] - before[name]) >> 10:+} KiB" for name in after)
    print(f"{rounds} rounds of compile, launch and close, after as many to warm up: {growth}")


def triton_slowdowns(tools):
    import sys

    import torch
    from triton.testing import do_bench

    sys.path.append(str(Path(__file__).parents[1] / "tests" / "jit" / "programs"))
    import triton_kernels as kernels

    size = 4096
    x, out = torch.rand(2, 4 * size, size, device="cuda")
    a, b = torch.rand(2, size, size, device="cuda").half()

    def banded(n):
        left, right = (each.view(-1)[: n * n] for each in (a, b))
        launch = kernels.banded_matmul[(math.ceil(n / 128) * math.ceil(n / 256),)]
        return lambda: launch(left, right, out, n, n, n, 128, 256, 64, num_warps=8)

    work = {
        "add": lambda: kernels.add[(x.numel() // 1024,)](x, x, out, x.numel(), BLOCK=1024),
        "softmax": lambda: kernels.softmax[(len(x),)](out, x, size, size, BLOCK=size),
        "matmul": lambda: kernels.matmul[(64, 64)](a, b, out, size, size, size, 64, "tf32"),
        "banded matmul": banded(size),
        "banded matmul that ends within a tile": banded(4000),
    }
    for name, run in work.items():
        plain = do_bench(run, return_mode="median")
        with instrument.TritonKernels(tools, "gpu"):
            print(f"Triton's {name}: {do_bench(run, return_mode='median') / plain:.2f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tools", nargs="*", default=["memcheck"])
    parser.add_argument("--rounds", type=int, default=1000)
    arguments = parser.parse_args()
    with instrument.compile(SOURCE, arguments.tools, arguments.device) as module:
        print(f"{', '.join(arguments.tools) or 'no tool'} on the {module.device.upper()}")
        compiling(arguments.tools, module.device)
        launching(module)
    leaking(arguments.tools, module.device, arguments.rounds)
    if module.device == "gpu":
        triton_slowdowns(arguments.tools)


if __name__ == "__main__":
    main()
