"""numba-cuda's kernels, which ask for no line information, on a GPU."""

import cases
import numpy

numpy.row_stack = numpy.vstack  # numba-cuda 0.30 wants this, which NumPy 2.5 removed
from numba import cuda  # noqa: E402


@cuda.jit(cache=True)
def differences(x, out, n):
    i = cuda.grid(1)
    if i < n:
        out[i] = x[i + 1] - x[i]  # => neighbour out-of-bounds


def launch(n):
    out = cuda.device_array(101, "f")
    differences[1, 128](cuda.to_device(numpy.arange(101, dtype="f")), out, n)
    return out


def in_bounds():
    assert launch(100)[:100].copy_to_host().sum() == 100


def neighbour():
    launch(101)  # => neighbour launched


cases.run(in_bounds, neighbour)
