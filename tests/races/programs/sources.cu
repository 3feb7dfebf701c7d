// Shuffles that read a lane which is not there. Each kernel is right when `bug` is 0.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include <cstdio>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

#include "../../memcheck/programs/cases.h"

namespace cg = cooperative_groups;

// These run in the lower half of a warp. Lane 0's result is right if the first step is 8, though
// the other lanes read the upper half; it is undefined if the first step is 16.
constexpr unsigned kHalf = 0xFFFF;

__global__ void sum(int first, int* out) {
  if (threadIdx.x >= 16) return;
  int value = threadIdx.x;
  for (int step = first; step; step /= 2) value += __shfl_down_sync(kHalf, value, step);  // BUG sum warp-mask
  if (value != 0 && threadIdx.x == 0) atomicAdd(out, value);                              // the sum is used
}
__global__ void largest(int first, int* out) {
  if (threadIdx.x >= 16) return;
  float value = threadIdx.x;
  int index = threadIdx.x;
  for (int step = first; step; step /= 2) {
    float other = __shfl_down_sync(kHalf, value, step);  // BUG largest warp-mask
    if (other <= value) continue;
    value = fmaxf(value, other), index = step;
  }
  out[1 + threadIdx.x] = 1;
  if (threadIdx.x == 0) *out = index;
}
__global__ void in_array(int first, int count, double2* out) {
  if (threadIdx.x >= 16) return;
  double2 values[3] = {};
  for (int step = first; step; step /= 2)
    for (int index = 0; index < count; ++index) values[index].y += __shfl_down_sync(kHalf, values[index].y, step);  // BUG in_array warp-mask
  out[1 + threadIdx.x].x = values[count - 1].x;
  if (threadIdx.x == 0) *out = values[count - 1];
}
__device__ const float& larger(const float& one, const float& other) { return one < other ? other : one; }
__global__ void by_reference(int first, float* out) {
  if (threadIdx.x >= 16) return;
  float values[2] = {1, 2};
  for (float& value : values)
    for (int step = first; step; step /= 2) value = larger(value, __shfl_down_sync(kHalf, value, step));  // BUG by_reference warp-mask
  if (threadIdx.x == 0) *out = values[1];
}
__device__ __noinline__ int add_next(int value, int step) {
  return value + __shfl_down_sync(kHalf, value, step);  // BUG through_calls warp-mask
}
__device__ __noinline__ void store_first(int* out, int lane, int value) {
  if (lane == 0) *out = value;
}
__global__ void through_calls(int first, int* out) {
  if (threadIdx.x >= 16) return;
  int value = 1;
  for (int step = first; step; step /= 2) value = add_next(value, step);
  store_first(out, threadIdx.x, value);
}
__global__ void assembly(int first, int* out) {
  if (threadIdx.x >= 16) return;
  int value = 1;
  for (int step = first; step; step /= 2) asm volatile("shfl.sync.down.b32 %0, %0, %1, 0x1f, 0xffff;" : "+r"(value) : "r"(step));  // BUG assembly warp-mask
  out[threadIdx.x] = __shfl_sync(kHalf, value, 0);
}
// Lane 0 reads only lanes that are there, but one of them has read a lane that is not.
__global__ void second_hand(int bug, int* out) {
  if (threadIdx.x >= 12 + 4 * !bug) return;
  int value = 1;
  for (int step = 8; step; step /= 2) value += __shfl_xor_sync(bug ? 0xFFF : kHalf, value, step);  // BUG second_hand warp-mask
  if (threadIdx.x == 0) *out = value;
}

enum Use { kGuarded, kBranch, kAddress, kPrinted, kVote };
__global__ void uses(Use use, int* out) {
  if (threadIdx.x >= 16) return;
  int next = __shfl_down_sync(kHalf, 1, 1);  // BUG branch,address,printed,vote warp-mask
  bool is_there = threadIdx.x < 15;
  if (use == kGuarded) out[threadIdx.x] = (is_there ? next : 0) + next * is_there + (is_there & (next > 0));
  if (use == kBranch && next == 77) *out = 1;
  if (use == kAddress) out[threadIdx.x] = out[32 + (next & 1)];
  if (use == kPrinted) printf("%d", next);
  if (use == kVote) out[threadIdx.x] = __any_sync(kHalf, next);
}
__global__ void missing(int count, int* out) {
  if (threadIdx.x >= count) return;
  out[threadIdx.x] = __shfl_sync(~0u, 1, 24);  // BUG exited,short_block warp-mask
}
__global__ void above(int width, int* out) {
  if (threadIdx.x >= 16) out[threadIdx.x] = __shfl_up_sync(~kHalf, 1, 1, width);  // BUG above warp-mask
}

__global__ void libraries(int count, double* out) {
  __shared__ cub::WarpReduce<double>::TempStorage whole;
  __shared__ cub::WarpScan<int, 8>::TempStorage part;
  double total = cub::WarpReduce<double>(whole).Sum(1.0, count);
  if (threadIdx.x == 0) *out = total;
  if (threadIdx.x >= 8) return;
  int before, all;
  cub::WarpScan<int, 8>(part).ExclusiveSum(1, before, all);
  if (threadIdx.x % 3) out[threadIdx.x] = cg::reduce(cg::coalesced_threads(), double(before + all), cg::plus<double>());
}

__global__ void cluster(int bug, int* out) {
  if (!bug || threadIdx.x < 32) cg::this_cluster().sync();  // BUG cluster barrier-divergence
  out[threadIdx.x] = 1;
}

int run_case(int argc, char** argv) {
  int bug = choose_twin(argc, argv), first = 8 << bug;
  int* out = zeroed(256);
  CASE(sum) sum<<<1, 32>>>(first, out);
  CASE(largest) largest<<<1, 32>>>(first, out);
  CASE(in_array) in_array<<<1, 32>>>(first, 3, reinterpret_cast<double2*>(out));
  CASE(by_reference) by_reference<<<1, 32>>>(first, reinterpret_cast<float*>(out));
  CASE(through_calls) through_calls<<<1, 32>>>(first, out);
  CASE(assembly) assembly<<<1, 32>>>(first, out);
  CASE(second_hand) second_hand<<<1, 32>>>(bug, out);
  CASE(branch) uses<<<1, 32>>>(bug ? kBranch : kGuarded, out);
  CASE(address) uses<<<1, 32>>>(bug ? kAddress : kGuarded, out);
  CASE(printed) uses<<<1, 32>>>(bug ? kPrinted : kGuarded, out);
  CASE(vote) uses<<<1, 32>>>(bug ? kVote : kGuarded, out);
  CASE(exited) missing<<<1, 32>>>(bug ? 20 : 32, out);
  CASE(short_block) missing<<<1, bug ? 20 : 28>>>(32, out);
  CASE(above) above<<<1, 32>>>(16 << bug, out);
  CASE(libraries) libraries<<<1, 32>>>(11, reinterpret_cast<double*>(out));
  CASE(cluster) cluster<<<1, 64>>>(bug, out);
  return cudaDeviceSynchronize();
}

int main(int argc, char** argv) { return run_each(run_case, argc, argv); }
