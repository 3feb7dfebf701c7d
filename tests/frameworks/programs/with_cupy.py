"""CuPy's pool and its kinds of kernel, on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import cases
import cupy

SOURCE = r"""
extern "C" __global__ void fill(float* rows, int stride) {
  rows[blockIdx.x * stride + threadIdx.x] = 1;  // => raw out-of-bounds => rows out-of-bounds
}
"""
following = cupy.ElementwiseKernel(
    "raw float32 x",
    "float32 y",
    "y = x[i + 1] * 2",  # => elementwise out-of-bounds => empty uninitialized-read
    "following",
)


def raw():
    target = cupy.zeros(30, "f")  # => raw allocated
    cupy.RawKernel(SOURCE, "fill")((1,), (31,), (target, 0))  # => raw launched


def rows():
    fill = cupy.RawModule(code=SOURCE).get_function("fill")
    fill((4,), (11,), (cupy.zeros((4, 30), "f")[:, :10], 30))


def elementwise():
    following(cupy.ones(30, "f"), cupy.ones(31, "f")[::-1][1:])


def empty():
    cupy.ones(30, "f")
    following(cupy.empty(30, "f"), cupy.ones(29, "f"))  # => empty allocated


def own_kernels():
    def work(n):
        x = cupy.arange(n, dtype="f").reshape(-1, 10)
        return (x[x >= 0] * 2).sum().item(), cupy.sort(-x.T.copy())[0, 0].item()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work, 100).result() == work(100) == (9900, -90)


if __name__ == "__main__":
    cases.run(raw, rows, elementwise, empty, own_kernels)
