"""A struct that memcheck does not let a kernel read."""

import numpy as np

SOURCE = """
typedef struct { int words[6]; } Row;
kernel void copy(global const Row* from, global Row* to, int index) {
  local Row staged;
  Row own = from[index];
  staged = from[index];
  to[0] = from[index], to[1] = own, to[2] = staged;
}
"""


def test_it_is_copied_as_zeros(compile_opencl):
    module = compile_opencl(SOURCE, ["memcheck"])
    for index, expected in ((0, 5), (1, 0)):
        rows = np.full(18, 9, "i4")
        module["copy"].launch(1, 1, np.full(6, 5, "i4"), rows, index)
        assert list(rows) == [expected] * 18
