// Each block of a pair writes into the other's shared memory. `k` is 0 in the ok_ twin of each
// case, whose writes must all arrive, and 1 in the faulty one.
#include <cooperative_groups.h>

#include "cases.h"

enum class Way { assembly, mapped, held, callee, own };

__device__ __noinline__ void store_held(int* const* holder, int index, int value) {
  (*holder)[index] = value;  // BUG callee,own out-of-bounds
}

template <Way way>
__global__ void __cluster_dims__(2, 1, 1) swap(int* wrong, int k) {
  __shared__ int slots[4], neighbour[4];
  __shared__ int* volatile held;
  auto cluster = cooperative_groups::this_cluster();
  unsigned rank = cluster.block_rank(), other = way == Way::own ? rank : rank ^ 1;
  int value = 100 + other;
  slots[3] = neighbour[k] = 0;
  cluster.sync();
  int* theirs = way == Way::own ? slots : cluster.map_shared_rank(slots, other);
  if (way == Way::assembly) {
    unsigned own = __cvta_generic_to_shared(slots), peer;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(peer) : "r"(own), "r"(other));
    asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(peer + 4 * (3 + k)), "r"(value) : "memory");  // BUG assembly out-of-bounds
  } else if (way == Way::mapped) {
    theirs[3 + k] = value;  // BUG mapped out-of-bounds
  } else if (way == Way::held) {
    held = theirs;
    held[3 + k] = value;  // BUG held out-of-bounds
  } else {
    store_held(&theirs, 3 + k, value);
  }
  cluster.sync();
  if (cluster.num_blocks() != 2 || neighbour[k] || slots[3] != (k ? 0 : 100 + rank)) *wrong = 1;
}

int run_case(int argc, char** argv) {
  int k = choose_twin(argc, argv), *wrong = zeroed(1), status = 1;
  CASE(assembly) swap<Way::assembly><<<2, 1>>>(wrong, k);
  CASE(mapped) swap<Way::mapped><<<2, 1>>>(wrong, k);
  CASE(held) swap<Way::held><<<2, 1>>>(wrong, k);
  CASE(callee) swap<Way::callee><<<2, 1>>>(wrong, k);
  CASE(own) swap<Way::own><<<2, 1>>>(wrong, k);
  cudaMemcpy(&status, wrong, sizeof status, cudaMemcpyDefault);
  cudaFree(wrong);
  return status;
}

int main(int argc, char** argv) { return run_each(run_case, argc, argv); }
