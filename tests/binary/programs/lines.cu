// Accesses in inlined calls, a real call, a loop and inline assembly, for their source lines.
#include "inlined.cuh"

__device__ int table[4] = {1, 2, 3, 4};

__device__ __noinline__ void put(float* p, float value) { *p = value; }

__global__ void gather(float* out, const float* in, int n) {
  __shared__ float tile[64];
  int i = threadIdx.x;
  float x = outer(in, i);
  tile[i] = x;
  __syncthreads();
  for (int j = 0; j < n; ++j) x += tile[j % 64];
  put(out + i, x);
  asm volatile(
      "{ .reg .b32 t;\n"
      "ld.global.u32 t, [%0];\n"
      "st.global.u32 [%0+4], t; }" ::"l"(out));
  out[n] = table[n];
}

__global__ void count(int* total) { atomicAdd(total, 1); }
