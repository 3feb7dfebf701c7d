// Kernels whose PTX has calls, variables and each kind of memory.

struct Span {
  char tag;
  int* data;
  int steps[3];
};

__constant__ int weights[4] = {2, 3, 5};
__device__ int totals[2] = {100, 200};
__device__ int* second_total = &totals[1];

__device__ __noinline__ Span advanced(Span span, signed char by) {
  span.data += by;
  span.steps[by & 1] += span.tag;
  return span;
}

__device__ int twice(int x) { return 2 * x; }
__device__ int negated(int x) { return -x; }
__device__ int (*operations[2])(int) = {twice, negated};

__device__ __noinline__ int fibonacci(int n) {
  return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

extern "C" __global__ void calls(int* data, int by) {
  Span span = advanced({7, data + 2, {10, 20, 30}}, by);
  int i = threadIdx.x;
  span.data[i] = operations[i & 1](span.steps[i % 3]) + fibonacci(i) * weights[i & 3];
  atomicAdd(second_total, i);
}

extern "C" __global__ void __launch_bounds__(64, 2) reverse_and_sum(float* data, double* sum) {
  __shared__ float fixed[64];
  extern __shared__ float sized[];
  fixed[threadIdx.x] = sized[threadIdx.x] = data[threadIdx.x];
  __syncthreads();
  data[threadIdx.x] = (threadIdx.x & 1 ? fixed : sized)[63 - threadIdx.x];
  double own = fixed[threadIdx.x];
  for (int step = 16; step; step /= 2) own += __shfl_down_sync(~0u, own, step);
  if (threadIdx.x % 32 == 0) atomicAdd(sum, own);
}

extern "C" __global__ void wide_product(const unsigned long long* in, unsigned __int128* out) {
  *out = *out * in[0] + in[1];
}

__device__ __forceinline__ void put(int* at, int value) {
  *at = value;  // puts
}

extern "C" __global__ void overruns(int* out, int which, int index) {
  __shared__ int tile[8], after[8];
  int first[4], second[4];
  for (int i = 0; i < 4; ++i) first[i] = second[i] = tile[i] = after[i] = which;
  if (which == 0) put(out + index, 1);  // calls put
  if (which == 1) tile[index] = 1;      // in shared memory
  if (which == 2) first[index] = 1;     // on the stack
  out[0] = first[which] + second[index & 3] + tile[which] + after[index & 3];
}

extern "C" __global__ void __cluster_dims__(2, 1, 1)
    layout(char a, const __grid_constant__ Span b, short c, double d, int4 e, bool f,
           const void** out) {
  *out = a + c + d + e.w + f ? &b : nullptr;
}
