// Correct programs whose blocks run in clusters.
#include <cooperative_groups.h>

#include <cstdio>

__global__ void __cluster_dims__(2, 1, 1) cluster_size(int* out) {
  out[blockIdx.x] = cooperative_groups::this_cluster().num_blocks();
}

// Each block of a pair writes into the other's shared memory.
template <bool InPtx>
__global__ void __cluster_dims__(2, 1, 1) exchange(int* out) {
  __shared__ int slot;
  auto cluster = cooperative_groups::this_cluster();
  cluster.sync();
  unsigned rank = cluster.block_rank(), peer;
  if (InPtx) {
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;"
                 : "=r"(peer)
                 : "r"(unsigned(__cvta_generic_to_shared(&slot))), "r"(rank ^ 1));
    asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(peer), "r"(100 + rank) : "memory");
  } else {
    *cluster.map_shared_rank(&slot, rank ^ 1) = 100 + rank;
  }
  cluster.sync();
  out[blockIdx.x] = slot;
}

int main() {
  int values[2] = {}, *out;
  cudaMalloc(&out, 8);
  auto print = [&](const char* name) {
    cudaError_t error = cudaMemcpy(values, out, 8, cudaMemcpyDeviceToHost);
    printf("%s %s %d %d\n", name, cudaGetErrorName(error), values[0], values[1]);
    cudaMemset(out, 0, 8);
  };
  cluster_size<<<2, 1>>>(out), print("size");
  exchange<true><<<2, 1>>>(out), print("ptx");
  exchange<false><<<2, 1>>>(out), print("pointer");
  cudaFree(out);
}
