// Races that barriers prevent. Each kernel is right when `bug` is 0.
#include <cooperative_groups.h>

#include "../../memcheck/programs/cases.h"

namespace cg = cooperative_groups;

__global__ void reused_tile(int bug, int* out) {
  __shared__ int tile[64];
  for (int round = 0; round < 3; ++round) {
    tile[threadIdx.x] = round + threadIdx.x;
    __syncthreads();
    out[threadIdx.x] += tile[63 - threadIdx.x];  // BUG reused_tile data-race
    if (!bug) __syncthreads();
  }
}
// Here the compiler itself must see that the loop brings the write and the read together.
template <bool kBug>
__global__ void back_edge(int rounds, int* out) {
  __shared__ int tile[64];
  for (int round = 0; round < rounds; ++round) {
    tile[threadIdx.x] = round;
    __syncthreads();
    out[threadIdx.x] += tile[threadIdx.x ^ 32];  // BUG back_edge data-race
    if constexpr (!kBug) __syncthreads();
  }
}
__global__ void aliased_dynamic(int bug, int* out) {
  extern __shared__ int words[];
  extern __shared__ float reals[];
  words[threadIdx.x] = threadIdx.x;
  out[threadIdx.x] = reals[threadIdx.x ^ bug];  // BUG aliased_dynamic data-race
}
__global__ void late_writer(int bug, int* value, int* out) {
  out[threadIdx.x] = *value;
  if (!bug) __syncthreads();
  if (threadIdx.x == 0) *value = 7;  // BUG late_writer data-race
}
__global__ void far_reader(int bug, int* value, int* out) {
  if (blockIdx.x == 0 || (bug && blockIdx.x == 5 && threadIdx.x == 9)) out[blockIdx.x * 64 + threadIdx.x] = *value;
  __syncthreads();
  if (blockIdx.x == 0 && threadIdx.x == 0) *value = 7;  // BUG far_reader data-race
}
// Whole warps read at once, and must not crowd the other block's read out between them.
__global__ void crowded_readers(int writer, int* values, int* out) {
  out[blockIdx.x * blockDim.x + threadIdx.x] = values[0];
  __syncthreads();
  if (blockIdx.x == writer && threadIdx.x == 0) values[0] = 7;  // BUG first_of_crowd,last_of_crowd data-race
}
__global__ void byte_of_word(int bug, char* bytes) {
  if (threadIdx.x == 0) reinterpret_cast<int*>(bytes)[1] = -1;
  if (threadIdx.x == 1) bytes[8 - bug] = 1;  // BUG byte_of_word data-race
}
__global__ void byte_among_bytes(int bug, int* out) {
  __shared__ char bytes[64];
  bytes[threadIdx.x] = threadIdx.x;
  out[threadIdx.x] = bytes[threadIdx.x == 2 ? 2 - bug : threadIdx.x];  // BUG byte_among_bytes data-race
}
__global__ void end_of_vector(int bug, int4* vectors, int* out) {
  if (threadIdx.x == 0) vectors[0] = {1, 2, 3, 4};
  if (threadIdx.x == 40) *out = reinterpret_cast<char*>(vectors)[16 - bug];  // BUG end_of_vector data-race
}
__global__ void bulk(int size, char* bytes) {
  memset(bytes + 100 * threadIdx.x, threadIdx.x, size);  // BUG bulk data-race
}
struct Bits {
  unsigned low : 4, high : 4;
};
__global__ void bit_fields(int bug, Bits* bits) {
  if (threadIdx.x == 0) bits[0].low = 1;
  if (threadIdx.x == 1) bits[!bug].high = 1;  // BUG bit_fields data-race
}
__global__ void shift_left(const int* __restrict__ in, int* __restrict__ out) {
  int value = in[threadIdx.x + 1];
  out[threadIdx.x] = value;  // BUG aliased_arguments data-race
}
struct Pair {
  int *in, *out;
};
__global__ void in_struct(Pair pair) {
  pair.out[threadIdx.x] = pair.in[threadIdx.x + 1];  // BUG in_struct data-race
}
__global__ void loaded_pointer(int* in, int** out) {
  (*out)[threadIdx.x] = in[threadIdx.x + 1];  // BUG loaded_pointer data-race
}
__device__ int table[65];
__global__ void variable(int bug) {
  table[threadIdx.x] = table[threadIdx.x + bug] + 1;  // BUG variable data-race
}
__global__ void heap(int bug) {
  __shared__ int* block;
  if (threadIdx.x == 0) block = static_cast<int*>(malloc(256));
  __syncthreads();
  block[threadIdx.x >> bug] = threadIdx.x;  // BUG heap data-race
}
__device__ __noinline__ void put(int* row, int bug) {
  row[threadIdx.x] = threadIdx.x;  // BUG in_function data-race
  if (!bug) __syncthreads();
}
__global__ void in_function(int bug, int* out) {
  __shared__ int row[64];
  put(row, bug);
  out[threadIdx.x] = row[63 - threadIdx.x];
}
__global__ void assembly(int bug, int* data) {
  asm volatile("st.global.u32 [%0], %1;" ::"l"(data + (threadIdx.x >> bug)), "r"(threadIdx.x));  // BUG assembly data-race
}
__global__ void atomic_and_read(int bug, int* out) {
  __shared__ int total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  atomicAdd(&total, 1);
  if (!bug) __syncthreads();
  if (threadIdx.x == 0) *out = total;  // BUG atomic_and_read data-race
}
__global__ void mixed_scopes(int bug, int* total) {
  if (blockIdx.x == 0 || bug) atomicAdd(total, 1);
  if (blockIdx.x == 0 && threadIdx.x == 33) atomicAdd_block(total, 1);  // BUG mixed_scopes data-race
}
// The optimiser may load `*shared` in every thread, which the source does not.
__global__ void guarded_load(int* shared, int* out) {
  __shared__ int value;
  if (threadIdx.x == 0) value = *shared = out[64];
  out[threadIdx.x] = threadIdx.x == 0 ? value + *shared : 1;
}
__global__ void specialised(int* out) {
  __shared__ int row[32];
  if (threadIdx.x < 32) {
    row[threadIdx.x] = 1;
    cg::this_thread_block().sync();
  } else {
    cg::this_thread_block().sync();
    out[threadIdx.x] = row[threadIdx.x - 32];
  }
}

// Warps

__global__ void volatile_sum(int bug, int* out) {
  __shared__ volatile int sums[64];
  sums[threadIdx.x] = sums[threadIdx.x + 32] = threadIdx.x;
  __syncwarp();
  for (int step = 16; step; step /= 2) {
    int sum = sums[threadIdx.x] + sums[threadIdx.x + step];
    if (!bug) __syncwarp();
    sums[threadIdx.x] = sum;  // BUG volatile_sum data-race
    __syncwarp();
  }
  out[threadIdx.x] = sums[0];
}
__global__ void half_masks(int bug, int* out) {
  __shared__ int row[32];
  row[threadIdx.x] = threadIdx.x;
  __syncwarp(threadIdx.x < 16 ? 0xFFFF : 0xFFFF0000);
  out[threadIdx.x] = row[threadIdx.x ^ (8 << bug)];  // BUG half_masks data-race
}
__global__ void relayed_by_lane(int bug, int* data) {
  if (threadIdx.x == 0) data[0] = 1;
  if (threadIdx.x < 2 && !bug) __syncwarp(3);
  if (threadIdx.x == 1 || threadIdx.x == 2) __syncwarp(6);
  if (threadIdx.x == 2) data[1] = data[0];  // BUG relayed_by_lane data-race
}
__global__ void warp_is_not_block(int bug, int* out) {
  __shared__ int row[64];
  for (int round = threadIdx.x / 32; round < 4; ++round) __syncwarp();
  row[threadIdx.x] = threadIdx.x;
  bug ? __syncwarp() : __syncthreads();
  out[threadIdx.x] = row[threadIdx.x ^ 32];  // BUG warp_is_not_block data-race
}
__global__ void shuffle_is_no_barrier(int bug, int* out) {
  __shared__ int row[32];
  row[threadIdx.x] = 1;
  int other = __shfl_xor_sync(~0u, threadIdx.x, 1);
  if (!bug) __syncwarp();
  out[threadIdx.x] = row[other];  // BUG shuffle_is_no_barrier data-race
}
template <int kSize>
__global__ void tiles(int bug, int* out) {
  __shared__ int row[128];
  auto tile = cg::tiled_partition<kSize>(cg::this_thread_block());
  for (int round = 0; round < 3; ++round) {
    row[threadIdx.x] = round;
    bug ? cg::tiled_partition<kSize / 2>(tile).sync() : tile.sync();
    out[threadIdx.x] = row[threadIdx.x ^ kSize / 2];  // BUG small_tiles,large_tiles data-race
    tile.sync();
  }
}
__global__ void early_exit(int* out) {
  __shared__ int row[64];
  if (threadIdx.x >= 32) {
    for (int round = 0; round < 5; ++round) __syncwarp();
    row[threadIdx.x] = 1;
    return;
  }
  __syncthreads();
  out[threadIdx.x] = row[threadIdx.x + 32];
}

int run_case(int argc, char** argv) {
  int bug = choose_twin(argc, argv);
  int *a = zeroed(4096), *b = zeroed(4096), **holder = zeroed<int*>(1);
  int* maybe_a = bug ? a : b;
  cudaMemcpy(holder, &maybe_a, sizeof maybe_a, cudaMemcpyDefault);
  CASE(reused_tile) reused_tile<<<1, 64>>>(bug, a);
  CASE(back_edge)(bug ? back_edge<true> : back_edge<false>)<<<1, 64>>>(2, a);
  CASE(aliased_dynamic) aliased_dynamic<<<1, 64, 256>>>(bug, a);
  CASE(late_writer) late_writer<<<1, 256>>>(bug, a, b);
  CASE(far_reader) far_reader<<<8, 64>>>(bug, a, b);
  CASE(first_of_crowd) crowded_readers<<<1 + bug, 256>>>(0, a, b);
  CASE(last_of_crowd) crowded_readers<<<1 + bug, 256>>>(1, a, b);
  CASE(byte_of_word) byte_of_word<<<1, 2>>>(bug, reinterpret_cast<char*>(a));
  CASE(byte_among_bytes) byte_among_bytes<<<1, 64>>>(bug, a);
  CASE(end_of_vector) end_of_vector<<<1, 64>>>(bug, reinterpret_cast<int4*>(a), b);
  CASE(bulk) bulk<<<1, 2>>>(100 + bug, reinterpret_cast<char*>(a));
  CASE(bit_fields) bit_fields<<<1, 2>>>(bug, reinterpret_cast<Bits*>(a));
  CASE(aliased_arguments) shift_left<<<1, 64>>>(a + 8, maybe_a + 8);
  CASE(in_struct) in_struct<<<1, 64>>>({a, maybe_a});
  CASE(loaded_pointer) loaded_pointer<<<1, 64>>>(a, holder);
  CASE(variable) variable<<<1, 64>>>(bug);
  CASE(heap) heap<<<2, 64>>>(bug);
  CASE(in_function) in_function<<<1, 64>>>(bug, a);
  CASE(assembly) assembly<<<1, 64>>>(bug, a);
  CASE(atomic_and_read) atomic_and_read<<<1, 64>>>(bug, a);
  CASE(mixed_scopes) mixed_scopes<<<4, 64>>>(bug, a);
  CASE(guarded_load) guarded_load<<<1, 64>>>(a, b);
  CASE(specialised) specialised<<<1, 64>>>(a);
  CASE(volatile_sum) volatile_sum<<<1, 32>>>(bug, a);
  CASE(half_masks) half_masks<<<1, 32>>>(bug, a);
  CASE(relayed_by_lane) relayed_by_lane<<<1, 32>>>(bug, a);
  CASE(warp_is_not_block) warp_is_not_block<<<1, 64>>>(bug, a);
  CASE(shuffle_is_no_barrier) shuffle_is_no_barrier<<<1, 32>>>(bug, a);
  CASE(small_tiles) tiles<8><<<1, 128>>>(bug, a);
  CASE(large_tiles) tiles<64><<<1, 128>>>(bug, a);
  CASE(early_exit) early_exit<<<1, 64>>>(a);
  return cudaDeviceSynchronize();
}

int main(int argc, char** argv) { return run_each(run_case, argc, argv); }
