// An operator and a pybind11 function, which extension.py builds. cases.py explains the marks.
#include <ATen/core/Tensor.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

__global__ void fill_rows(float* rows, int64_t stride) {
  // clang-format off
  rows[blockIdx.x * stride + threadIdx.x] = 1;  // => operator_rows out-of-bounds => function_tail out-of-bounds
  // clang-format on
}

static void fill(at::Tensor rows, int64_t width) {
  fill_rows<<<rows.size(0), width>>>(rows.data_ptr<float>(), rows.stride(0));
}

TORCH_LIBRARY(filling, library) { library.def("fill(Tensor(a!) rows, int width) -> ()", fill); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("fill", fill); }
