// For racecheck. The marked line is one of the two accesses.
#include "../../memcheck/programs/cases.h"

__global__ void missing_barrier(int* out) {
  __shared__ int row[128];
  row[threadIdx.x] = threadIdx.x;
  out[threadIdx.x] = row[127 - threadIdx.x];  // BUG missing_barrier data-race
}
__global__ void lockstep_assumed(int* out) {
  __shared__ int row[32];
  row[threadIdx.x] = threadIdx.x;
  out[threadIdx.x] = row[threadIdx.x ^ 1];  // BUG lockstep_assumed data-race
}
__global__ void global_counter(int* total) {
  if (threadIdx.x == 0) *total += blockIdx.x;  // BUG global_counter data-race
}
__global__ void barrier_across_blocks(int* a, int* out) {
  int i = blockIdx.x * 32 + threadIdx.x;
  a[i] = i;
  __syncthreads();
  out[i] = a[(i + 32) % 64];  // BUG barrier_across_blocks data-race
}
__global__ void narrow_scope(int* total) {
  atomicAdd_block(total, 1);  // BUG narrow_scope data-race
}
__global__ void synced_warp(int* out) {
  __shared__ int row[32];
  row[threadIdx.x] = threadIdx.x;
  __syncwarp();
  out[threadIdx.x] = row[threadIdx.x ^ 1];
}
__global__ void neighbouring_bytes(char* bytes) { bytes[blockIdx.x * 32 + threadIdx.x] = 1; }
__global__ void last_block_sums(int* partial, int* done, int* out) {
  if (threadIdx.x) return;
  partial[blockIdx.x] = blockIdx.x;
  __threadfence();
  if (atomicAdd(done, 1) != gridDim.x - 1) return;
  __threadfence();
  for (int block = 0; block < gridDim.x; ++block) *out += partial[block];
}
__global__ void locked(int* lock, int* total) {
  if (threadIdx.x) return;
  while (atomicCAS(lock, 0, 1)) {
  }
  __threadfence();
  *total += 1;
  __threadfence();
  atomicExch(lock, 0);
}
__global__ void rotate(const int* in, int* out) { out[threadIdx.x] = in[(threadIdx.x + 1) % 64]; }

int run_case(int argc, char** argv) {
  int *a = zeroed(128), *b = zeroed(128), *out = zeroed(128);
  CASE(missing_barrier) missing_barrier<<<1, 128>>>(out);
  CASE(lockstep_assumed) lockstep_assumed<<<1, 32>>>(out);
  CASE(global_counter) global_counter<<<4, 32>>>(a);
  CASE(barrier_across_blocks) barrier_across_blocks<<<2, 32>>>(a, out);
  CASE(narrow_scope) narrow_scope<<<2, 32>>>(a);
  CASE(ok_synced_warp) synced_warp<<<1, 32>>>(out);
  CASE(ok_neighbouring_bytes) neighbouring_bytes<<<4, 32>>>(reinterpret_cast<char*>(a));
  CASE(ok_last_block_sums) last_block_sums<<<8, 32>>>(a, b, out);
  CASE(ok_locked) locked<<<8, 32>>>(a, b);
  CASE(ok_two_launches) {
    rotate<<<1, 64>>>(a, b);
    rotate<<<1, 64>>>(b, a);
  }
  cudaDeviceSynchronize();
  cudaFree(a), cudaFree(b), cudaFree(out);
  return 0;
}

int main(int argc, char** argv) { return run_each(run_case, argc, argv); }
