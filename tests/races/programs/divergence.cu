// For synccheck. Each kernel is right when `bug` is 0.
#include <cooperative_groups.h>

#include "../../memcheck/programs/cases.h"

namespace cg = cooperative_groups;

__global__ void skipped(int limit, int* out) {
  if (threadIdx.x < limit) __syncthreads();  // BUG skipped_by_lanes,skipped_by_warp barrier-divergence
  out[threadIdx.x] = 1;
}
__global__ void skipped_at_end(int bug) {
  if (!bug || threadIdx.y) __syncthreads();  // BUG skipped_at_end barrier-divergence
}
__global__ void uneven_loop(int size, int* out) {
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    out[i] = 1;
    cg::this_thread_block().sync();  // BUG uneven_loop barrier-divergence
  }
}
__global__ void two_barriers(int bug, int* out) {
  if (threadIdx.x < 32 && bug)
    __syncthreads();
  else
    out[threadIdx.x] = 1, __syncthreads();  // BUG two_barriers barrier-divergence
}
__device__ __noinline__ void meet() { __syncthreads(); }  // BUG in_function barrier-divergence
__global__ void in_function(int bug, int* out) {
  if (!bug || threadIdx.x < 32) meet();
  out[threadIdx.x] = 1;
}
__global__ void uniform_by_block(int* out) {
  for (int round = 0; round < blockIdx.x % 4; ++round) __syncthreads();
  if (threadIdx.x < 32)
    cg::this_thread_block().sync();
  else
    cg::this_thread_block().sync();
  out[threadIdx.x] = 1;
}
__global__ void returns(int size, int* out) {
  int scratch[2] = {size, 1};
  if (threadIdx.x >= size) return;
  for (int round = 0; round < 3; ++round) {
    int inner[2] = {round, size};
    if (threadIdx.x >= inner[scratch[1]] - round) return;
    __syncthreads();                                             // returned before the barrier
    out[threadIdx.x] = __shfl_sync(~0u, scratch[round % 2], 0);  // returned before the shuffle
  }
}

__global__ void absent_lanes(int bug, int* out) {
  int value = 0;
  if (threadIdx.x < 16) value = __shfl_sync(bug ? ~0u : 0xFFFF, 1, 0);  // BUG absent_lanes warp-mask
  out[threadIdx.x] = value;
}
__global__ void lanes_at_barrier(int bug, int* out) {
  if (threadIdx.x < 16) out[threadIdx.x] = __ballot_sync(bug ? ~0u : 0xFFFF, 1);  // BUG lanes_at_barrier warp-mask
  __syncthreads();
}
__global__ void own_lane(int bug) {
  if (threadIdx.x == 3) __syncwarp(bug ? 1 : 8);  // BUG own_lane warp-mask
}
__global__ void unequal_masks(int bug) {
  if (threadIdx.x < 3) __syncwarp(bug && threadIdx.x == 0 ? 3 : 7);  // BUG unequal_masks warp-mask
}
__global__ void from_two_lines(int* out) {
  for (int round = 0; round < 20; ++round) {
    if ((threadIdx.x + round) % 3) {
      out[threadIdx.x] += __shfl_xor_sync(~0u, round, 1);
    } else {
      __nanosleep(100);
      out[threadIdx.x] -= __shfl_xor_sync(~0u, round, 1);
    }
  }
}
__global__ void groups(int* out) {
  auto tile = cg::tiled_partition<4>(cg::this_thread_block());
  if (tile.meta_group_rank() % 2) out[threadIdx.x] = tile.shfl(1, 0);
  if (threadIdx.x % 3) out[threadIdx.x] = cg::coalesced_threads().ballot(1);
  __syncwarp();
}

int run_case(int argc, char** argv) {
  int bug = choose_twin(argc, argv);
  int* out = zeroed(1024);
  CASE(skipped_by_lanes) skipped<<<1, 64>>>(bug ? 16 : 64, out);
  CASE(skipped_by_warp) skipped<<<1, 1024>>>(bug ? 992 : 1024, out);
  CASE(skipped_at_end) skipped_at_end<<<2, dim3(32, 3)>>>(bug);
  CASE(uneven_loop) uneven_loop<<<1, 64>>>(bug ? 96 : 128, out);
  CASE(two_barriers) two_barriers<<<1, 64>>>(bug, out);
  CASE(in_function) in_function<<<1, 64>>>(bug, out);
  CASE(uniform_by_block) uniform_by_block<<<9000, 33>>>(out);
  CASE(returns) returns<<<1, 64>>>(bug ? 40 : 64 + 2, out);
  CASE(absent_lanes) absent_lanes<<<1, 32>>>(bug, out);
  CASE(lanes_at_barrier) lanes_at_barrier<<<1, 32>>>(bug, out);
  CASE(own_lane) own_lane<<<1, 32>>>(bug);
  CASE(unequal_masks) unequal_masks<<<1, 32>>>(bug);
  CASE(from_two_lines) from_two_lines<<<1, 64>>>(out);
  CASE(groups) groups<<<1, 44>>>(out);
  return cudaDeviceSynchronize();
}

int main(int argc, char** argv) { return run_each(run_case, argc, argv); }
