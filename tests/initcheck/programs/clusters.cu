// The shared memory of another block of the cluster, which only a GPU has.
#include <cooperative_groups.h>

#include "cases.h"

namespace cg = cooperative_groups;

template <class T>
__global__ void __cluster_dims__(2) remote_read(int* out, int skip) {
  __shared__ alignas(4) T row[64];
  cg::cluster_group cluster = cg::this_cluster();
  if (blockIdx.x != 3 || threadIdx.x != skip) row[threadIdx.x] = T(kPoison);
  cluster.sync();
  T* other = cluster.map_shared_rank(row, cluster.block_rank() ^ 1);
  out[threadIdx.x] = other[threadIdx.x];  // remote_read
  cluster.sync();
}

template <class T>
__global__ void __cluster_dims__(1, 2) remote_write(int* out, int skip) {
  __shared__ alignas(4) T row[64];
  cg::cluster_group cluster = cg::this_cluster();
  cluster.sync();
  if (blockIdx.x != 1 || blockIdx.y != 3 || threadIdx.x != skip)
    cluster.map_shared_rank(row, cluster.block_rank() ^ 1)[threadIdx.x] = T(kPoison);
  cluster.sync();
  out[threadIdx.x] = row[threadIdx.x];  // remote_write
}

__global__ void __cluster_dims__(2) remote_atomic(int skip) {
  __shared__ int bins[64];
  cg::cluster_group cluster = cg::this_cluster();
  if (blockIdx.x || threadIdx.x != skip) bins[threadIdx.x] = 0;
  cluster.sync();
  int* other = cluster.map_shared_rank(bins, cluster.block_rank() ^ 1);
  atomicAdd(other + threadIdx.x, 1);  // remote_atomic
  cluster.sync();
}

void run_case(const char* name, bool ok) {
  int *out = fresh(64), skip = ok ? -1 : 5;
  CASE(read_words) remote_read<unsigned><<<4, 64>>>(out, skip);
  CASE(read_bytes) remote_read<unsigned char><<<4, 64>>>(out, skip);
  CASE(write_words) remote_write<unsigned><<<dim3(2, 4), 64>>>(out, skip);
  CASE(write_bytes) remote_write<unsigned char><<<dim3(2, 4), 64>>>(out, skip);
  CASE(atomic) remote_atomic<<<2, 64>>>(skip);
}
