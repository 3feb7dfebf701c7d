// Correct programs that pass tensor maps by value.
#include <cuda.h>

#include <cstdio>

// As CUTLASS does, this drops the attribute when it detects clang.
#if defined(__clang__) && defined(__CUDA__)
#define GRID_CONSTANT
#else
#define GRID_CONSTANT __grid_constant__
#endif
#define SHARED(pointer) unsigned(__cvta_generic_to_shared(pointer))

// Loads a box of 8 rows of 32 ints, and gives the first two of its first row.
__device__ __forceinline__ void load_box(const CUtensorMap& map, int row, int* out) {
  __shared__ alignas(128) int tile[8 * 32];
  __shared__ unsigned long long word;
  unsigned barrier = SHARED(&word), ready = 0;
  asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 1024;" ::"r"(barrier) : "memory");
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4}], [%2];" ::"r"(SHARED(tile)),
      "l"(&map), "r"(barrier), "r"(0), "r"(row)
      : "memory");
  for (int tries = 0; tries < 1 << 20 && !ready; ++tries)
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
        : "=r"(ready)
        : "r"(barrier)
        : "memory");
  out[0] = tile[0], out[1] = tile[1];
}

struct Parameters {
  int row, *out;
  CUtensorMap maps[2];
};

__device__ __noinline__ void load_apart(const Parameters& given, int which) {
  load_box(given.maps[which], given.row, given.out);
}

extern "C" {
__global__ void bare_map(GRID_CONSTANT const CUtensorMap map, int row, int* out) {
  load_box(map, row, out);
}

__global__ void map_in_struct(GRID_CONSTANT const Parameters given, int which) {
  load_apart(given, which);
}

// This parameter is written, so it must stay each thread's own copy.
__global__ void written_struct(Parameters given, const CUtensorMap* map, int which) {
  reinterpret_cast<int*>(given.maps)[which] = 3;
  load_box(*map, reinterpret_cast<int*>(given.maps)[threadIdx.x + 1], given.out);
}
}

CUtensorMap describe(int* matrix, cuuint64_t rows) {
  void* encode;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault);
  CUtensorMap map;
  cuuint64_t sizes[] = {32, rows}, strides[] = {128};
  cuuint32_t box[] = {32, 8}, steps[] = {1, 1};
  reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, matrix, sizes, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

int main() {
  int values[12 * 32], *matrix, *out;
  CUtensorMap* on_device;
  for (int i = 0; i < 12 * 32; ++i) values[i] = i;
  cudaMalloc(&matrix, sizeof values), cudaMalloc(&out, 8),
      cudaMalloc(&on_device, sizeof *on_device);
  cudaMemcpy(matrix, values, sizeof values, cudaMemcpyHostToDevice);
  auto print = [&](const char* name) {
    cudaError_t error = cudaMemcpy(values, out, 8, cudaMemcpyDeviceToHost);
    printf("%s %s %d %d\n", name, cudaGetErrorName(error), values[0], values[1]);
    cudaMemset(out, 0, 8);
  };
  CUtensorMap map = describe(matrix, 12);
  cudaMemcpy(on_device, &map, sizeof map, cudaMemcpyHostToDevice);
  bare_map<<<1, 1>>>(map, 0, out), print("box");
  bare_map<<<1, 1>>>(map, 8, out), print("overhang");
  map_in_struct<<<1, 1>>>({2, out, {{}, map}}, 1), print("struct");
  written_struct<<<1, 1>>>({0, out, {}}, on_device, 1), print("written");
  cudaFree(matrix), cudaFree(out), cudaFree(on_device);
}
