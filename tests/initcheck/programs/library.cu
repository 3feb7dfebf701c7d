// CUB works on whole tiles and whole words, of which only a part may be valid.
#include <cub/block/block_load.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>

#include "cases.h"

// It fetches one key past its shared tile, and never uses it.
__global__ void merge_sort(int* out, int skip) {
  using Sort = cub::BlockMergeSort<int, 32, 2>;
  __shared__ Sort::TempStorage storage;
  __shared__ int input[64];
  for (int i = threadIdx.x; i < 64; i += 32)
    if (i != skip) input[i] = i * 37 % 64;
  __syncthreads();
  int keys[2];
  cub::LoadDirectBlocked(threadIdx.x, input, keys);  // load
  Sort(storage).Sort(keys, [](int a, int b) { return a < b; });
  out[threadIdx.x] = keys[1];
}

struct Padded {
  int key;
  long index;
};
__global__ void padded_words(Padded* items, int* out, int skip) {
  if (threadIdx.x != skip) items[threadIdx.x].key = 32, items[threadIdx.x].index = threadIdx.x;
  Padded item = cub::ThreadLoad<cub::LOAD_LDG>(items + threadIdx.x);  // padded_words
  out[threadIdx.x] = item.key + item.index;
}

__global__ void vector_words(int* in, int* out, int skip) {
  for (int i = 4 * threadIdx.x; i < 4 * threadIdx.x + 4; ++i)
    if (i != skip) in[i] = 63;
  int items[4];
  cub::LoadDirectBlockedVectorized(threadIdx.x, in, items);  // vector_words
  out[threadIdx.x] = items[3];
}

__global__ void partial_tile(const int* in, int* out, int loaded, int stored) {
  using Scan = cub::BlockScan<int, 32>;
  __shared__ Scan::TempStorage storage;
  int items[4], sums[4];
  cub::LoadDirectBlocked(threadIdx.x, in, items, loaded);
  for (int& item : items) item += 1;  // partial_tile
  Scan(storage).ExclusiveSum(items, sums);
  cub::StoreDirectBlocked(threadIdx.x, out + 32, items, stored);
  cub::StoreDirectBlocked(threadIdx.x, out - 32, sums, loaded);
}

__global__ void reduced(int* out, int count) {
  using Reduce = cub::BlockReduce<int, 32>;
  __shared__ Reduce::TempStorage storage;
  int items[2];
  for (int i = 0; i < count; ++i) items[i] = 1;
  int sum = Reduce(storage).Sum(items);  // reduced
  if (threadIdx.x == 0) out[31] = sum - 1;
}

void run_case(const char* name, bool ok) {
  int *out = fresh(256) + 32, skip = ok ? -1 : 5;
  CASE(merge_sort) merge_sort<<<1, 32>>>(out, skip);
  CASE(padded_words) padded_words<<<1, 32>>>(fresh<Padded>(32), out, skip);
  CASE(vector_words) vector_words<<<1, 32>>>(fresh(128), out, skip);
  CASE(partial_tile) partial_tile<<<1, 32>>>(zeroed(66), out, 66, 66 + !ok);
  CASE(reduced) reduced<<<1, 32>>>(out, 1 + ok);
  REQUIRE(fetch(out + 31) == 63 || !ok);
}
