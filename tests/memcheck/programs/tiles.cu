// Tensor-core loads and stores. Every kernel runs, the correct twin and then the faulty one.
#include <cuda_fp16.h>
#include <mma.h>

#include <cstdio>

#include "cases.h"

using namespace nvcuda::wmma;
using Sums = fragment<accumulator, 16, 16, 16, float>;

template <int Rows>
__global__ void square(float* out) {
  __shared__ __align__(32) __half tile[Rows * 16];
  for (int i = threadIdx.x; i < Rows * 16; i += 32) tile[i] = __float2half(1);
  __syncwarp();
  fragment<matrix_a, 16, 16, 16, __half, row_major> a;
  load_matrix_sync(a, tile, 16);  // BUG shared out-of-bounds
  float sum = 0;
  for (int i = 0; i < a.num_elements; ++i) sum += __half2float(a.x[i]);
  out[threadIdx.x] = sum;
}

__global__ void fill(float* out, unsigned stride) {
  Sums c;
  fill_fragment(c, 7);
  store_matrix_sync(out, c, stride, mem_row_major);  // BUG stored out-of-bounds
}

__global__ void strided(const float* in, unsigned stride, float* out) {
  Sums c;
  load_matrix_sync(c, in, stride, mem_col_major);  // BUG stride misaligned
  out[threadIdx.x] = c.x[0];
}

__global__ void shifted(const float* in, float* out) {
  Sums c;
  load_matrix_sync(c, in, 16, mem_row_major);  // BUG start misaligned
  out[threadIdx.x] = c.x[0];
}

// Its 8 columns have 16 bytes each.
__global__ void narrow(signed char* const* in, float* out) {
  fragment<matrix_b, 32, 8, 16, signed char, col_major> b;
  load_matrix_sync(b, *in, 32);  // BUG loaded out-of-bounds
  out[threadIdx.x] = b.x[0];
}

void print_first(const float* values) {
  float first = -1;
  cudaMemcpy(&first, values, sizeof first, cudaMemcpyDeviceToHost);
  printf("%g ", first);
}

int main(int argc, char**) {
  float *out = zeroed<float>(32), *matrix = zeroed<float>(15 * 20 + 16);
  signed char** pointer = zeroed<signed char*>(1);
  for (int bad = 0; bad < argc; ++bad) {
    (bad ? square<15> : square<16>)<<<1, 32>>>(out);
    print_first(out);
    cudaMemset(matrix, 0, sizeof(float));
    fill<<<1, 32>>>(matrix, bad ? 24 : 20);
    print_first(matrix);
    strided<<<1, 32>>>(matrix, bad ? 17 : 20, out);
    shifted<<<1, 32>>>(matrix + (bad ? 1 : 8), out);
    signed char* bytes = zeroed<signed char>(7 * 32 + 16 - bad);
    cudaMemcpy(pointer, &bytes, sizeof bytes, cudaMemcpyHostToDevice);
    narrow<<<1, 32>>>(pointer, out);
    cudaFree(bytes);
  }
  cudaFree(out), cudaFree(matrix), cudaFree(pointer);
  return cudaDeviceSynchronize();
}
