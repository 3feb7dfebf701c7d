"""The proof that a loop fills an array, against running the loop; and what it saves on a GPU."""

import operator
import re

import pytest
from support import cli, seeded

from instrument import ir
from instrument.passes.initcheck.slots import Slots

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

TESTS = {"slt": operator.lt, "sle": operator.le, "sgt": operator.gt, "sge": operator.ge}
NEST = """
define ptx_kernel void @k(i1 %maybe, i64 %any) {{
entry:
  %array = alloca [{size} x i32]
  br label %outer
outer:
  %i = phi i32 [ 0, %entry ], [ %i.next, %outer.latch ]
  %i.test = icmp slt i32 %i, {rows}
  br i1 %i.test, label %inner, label %done
inner:
  %j = phi i32 [ {first}, %outer ], [ %j.next, %inner.latch ]
  %j.test = icmp {test} i32 %j, {bound}
  br i1 %j.test, label %body, label %outer.latch
body:
  %row = mul i32 %i, {stride}
  %index = add i32 %row, %j
  %wide = sext i32 %index to i64
  %place = getelementptr [{size} x i32], ptr %array, i64 0, i64 %wide
  {detour}
write:
  store i32 0, ptr %place
  br label %inner.latch
inner.latch:
  %j.next = add i32 %j, {step}
  br label %inner
outer.latch:
  %i.next = add i32 %i, 1
  br label %outer
done:
  %source = getelementptr i32, ptr %array, i64 %any
  %value = load i32, ptr %source
  ret void
}}
"""
small = st.integers(0, 3)


@seeded(300)
@hypothesis.given(
    st.integers(1, 6),
    small,
    small,
    st.tuples(small, small),
    st.sampled_from(list(TESTS)),
    st.integers(1, 2),
    st.sampled_from([None, None, None, "inner.latch", "outer.latch", "done"]),
)
@hypothesis.example(6, 2, 3, (0, 3), "slt", 1, None)
@hypothesis.example(6, 2, 3, (2, 0), "sge", 1, None)
@hypothesis.example(6, 2, 3, (2, 0), "sgt", 1, None)
@hypothesis.example(6, 2, 3, (0, 3), "slt", 1, "inner.latch")
@hypothesis.example(6, 2, 3, (0, 3), "slt", 1, "done")
def test_an_array_is_proved_written_exactly_if_it_is(size, rows, stride, ends, test, step, skip):
    (first, bound), step = ends, -step if "g" in test else step
    detour = f"br i1 %maybe, label %write, label %{skip}" if skip else "br label %write"
    (kernel,) = ir.Module(NEST.format(**locals())).kernels
    columns = [j for j in range(first, 9 * step, step) if TESTS[test](j, bound)]
    written = set() if skip else {i * stride + j for i in range(rows) for j in columns}
    assert bool(Slots(kernel).maybe_unwritten()) == bool(set(range(size)) - written)


def test_a_tile_of_sums_stays_in_registers(tmp_path):
    (source := tmp_path / "tile.cu").write_text("""
        __global__ void tile(const float* in, float* out, int n) {
          float sums[8][8], row[8];
          for (auto& some : sums) for (float& sum : some) sum = 0;
          for (int k = 0; k < n; ++k) {
            for (int i = 0; i < 8; ++i) row[i] = in[8 * k + i];
            for (int i = 0; i < 8; ++i) for (int j = 0; j < 8; ++j) sums[i][j] += row[i] * row[j];
          }
          for (int i = 0; i < 64; ++i) out[i] = sums[i / 8][i % 8];
        }
        int main() {}""")
    options = "--tool=initcheck", "--arch=sm_90", "-O3", "--keep", tmp_path
    cli("build", *options, source, "-o", tmp_path / "tile")
    final = (tmp_path / "tile.sm_90.5-final.ll").read_text()
    assert "alloca [8 x [8 x float]]" in (tmp_path / "tile.sm_90.2-source.ll").read_text()
    assert not re.search(r"alloca \[8 x (\[|float)|report_use", final)
