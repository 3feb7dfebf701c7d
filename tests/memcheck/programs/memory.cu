// For memcheck.
#include "cases.h"

__device__ int table[16];
struct View {
  int* data;
  int size;
};

__global__ void one_past(int* a, int n) {
  if (threadIdx.x <= n) a[threadIdx.x] = 1;  // BUG one_past out-of-bounds
}
__global__ void into_neighbour(int* a, long distance, int* out) {
  *out = a[distance];  // BUG into_neighbour out-of-bounds
}
__global__ void shared_overrun(int* out, int k) {
  __shared__ int first[32], second[32];
  first[threadIdx.x] = second[threadIdx.x] = threadIdx.x;
  __syncthreads();
  int value = first[threadIdx.x + k];  // BUG shared_overrun out-of-bounds
  out[threadIdx.x] = value + second[31 - threadIdx.x];
}
__global__ void local_overrun(int* out, int k) {
  int digits[8];
  for (int i = 0; i < 8; ++i) digits[i] = out[i];
  int value = digits[k];  // BUG local_overrun out-of-bounds
  out[8] = value;
}
__global__ void variable_overrun(int k) {
  table[k] = 1;  // BUG variable_overrun out-of-bounds
}
__global__ void inside_struct(View view) {
  view.data[view.size] = 1;  // BUG inside_struct out-of-bounds
}
__global__ void inline_ptx(int* a, int k, int* out) {
  int value;
  asm volatile("ld.global.nc.s32 %0, [%1];" : "=r"(value) : "l"(a + k));  // BUG inline_ptx out-of-bounds
  *out = value;
}
__global__ void freed(int* a, int* out) {
  *out = a[0];  // BUG freed use-after-free
}
__global__ void misaligned(int* a, float4* out) {
  *out = *reinterpret_cast<float4*>(a + 1);  // BUG misaligned misaligned
}
__global__ void one_based(int* shifted, int n) {
  for (int i = 1; i <= n; ++i) shifted[i] = i;
}
__global__ void backwards(int* end, int n) {
  for (int i = 1; i <= n; ++i) end[-i] = i;
}
__global__ void either(int* a, int* b) { (threadIdx.x % 2 ? a : b)[threadIdx.x] = 1; }

int run_case(int argc, char** argv) {
  int *a = zeroed(128), *b = zeroed(128), *out = zeroed(128);
  CASE(one_past) one_past<<<1, 256>>>(a, 128);
  CASE(into_neighbour) into_neighbour<<<1, 1>>>(a, b - a, out);
  CASE(shared_overrun) shared_overrun<<<1, 32>>>(out, 1);
  CASE(local_overrun) local_overrun<<<1, 1>>>(out, 8);
  CASE(variable_overrun) variable_overrun<<<1, 1>>>(16);
  CASE(inside_struct) inside_struct<<<1, 1>>>({a, 128});
  CASE(inline_ptx) inline_ptx<<<1, 1>>>(a, 128, out);
  CASE(freed) {
    int* gone = zeroed(64);
    cudaFree(gone);
    freed<<<1, 1>>>(gone, out);
  }
  CASE(misaligned) misaligned<<<1, 1>>>(a, reinterpret_cast<float4*>(out));
  CASE(ok_one_based) one_based<<<1, 1>>>(b - 1, 128);
  CASE(ok_end_pointer) backwards<<<1, 1>>>(a + 128, 128);
  CASE(ok_either) either<<<1, 128>>>(a, b);
  cudaDeviceSynchronize();
  cudaFree(a), cudaFree(b), cudaFree(out);
  return 0;
}

int main(int argc, char** argv) { return run_each(run_case, argc, argv); }
