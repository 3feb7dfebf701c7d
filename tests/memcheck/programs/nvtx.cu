// A pool that is annotated for NVTX's tools, and knows nothing of ours. `k` is 0 in the ok_ twins.
#include <nvtx3/nvToolsExtMem.h>

#include "cases.h"

constexpr int N = 64;

struct Pool {
  Pool(int* start, size_t count) {
    nvtxMemVirtualRangeDesc_t range{count * sizeof(int), start};
    nvtxMemHeapDesc_t wanted{NVTX_EXT_COMPATID_MEM, sizeof wanted};
    wanted.usage = NVTX_MEM_HEAP_USAGE_TYPE_SUB_ALLOCATOR, wanted.type = NVTX_MEM_TYPE_VIRTUAL_ADDRESS;
    wanted.typeSpecificDescSize = sizeof range, wanted.typeSpecificDesc = &range;
    heap = nvtxMemHeapRegister(domain, &wanted);
  }
  int* take(int* start, size_t count) {
    nvtxMemVirtualRangeDesc_t range{count * sizeof(int), start};
    nvtxMemRegionsRegisterBatch_t batch{NVTX_EXT_COMPATID_MEM, sizeof batch, NVTX_MEM_TYPE_VIRTUAL_ADDRESS, heap, 1, sizeof range, &range};
    nvtxMemRegionsRegister(domain, &batch);
    return start;
  }
  void resize(int* start, size_t count) {
    nvtxMemVirtualRangeDesc_t range{count * sizeof(int), start};
    nvtxMemRegionsResizeBatch_t batch{NVTX_EXT_COMPATID_MEM, sizeof batch, NVTX_MEM_TYPE_VIRTUAL_ADDRESS, 1, sizeof range, &range};
    nvtxMemRegionsResize(domain, &batch);
  }
  void give_back(int* start) {
    nvtxMemRegionRef_t region{start};
    nvtxMemRegionsUnregisterBatch_t batch{NVTX_EXT_COMPATID_MEM, sizeof batch, NVTX_MEM_REGION_REF_TYPE_POINTER, 1, sizeof region, &region};
    nvtxMemRegionsUnregister(domain, &batch);  // BUG twice double-free
  }

  nvtxDomainHandle_t domain = nvtxDomainCreateA("pool");
  nvtxMemHeapHandle_t heap;
};

__global__ void put(int* p, int index) {
  p[index] = 7;  // BUG into_next,not_handed_out,shrunk,grown,nested,beside_heap out-of-bounds
}
__global__ void use(int** p) {
  **p = 7;  // BUG given_back,reset use-after-free
}

int main(int argc, char** argv) {
  int k = choose_twin(argc, argv), *memory = zeroed(100 * N), **holder = zeroed<int*>(1), host[2 * N];
  Pool pool(memory, 90 * N);
  int *first = pool.take(memory, N), *second = pool.take(memory + N, N);
  pool.take(memory + 2 * N, N);
  cudaMemcpy(holder, &second, sizeof second, cudaMemcpyDefault);
  CASE(into_next) put<<<1, 1>>>(second, N - 1 + k);
  CASE(not_handed_out) put<<<1, 1>>>(memory + k * 50 * N, 0);
  CASE(copy_into_next) cudaMemset(first, 0, sizeof(int) * (N + k));  // BUG copy_into_next out-of-bounds
  CASE(whole_heap) cudaMemset(memory, 0, 90 * N * sizeof(int));
  CASE(from_the_end) {
    put<<<1, 1>>>(first + N, -1);
    cudaMemcpy(host, first, N * sizeof(int), cudaMemcpyDefault);
    if (host[N - 1] != 7) return 3;
  }
  CASE(shrunk) pool.resize(second, 8), put<<<1, 1>>>(second, 7 + k);
  CASE(grown) pool.resize(memory + 2 * N, 3 * N), put<<<1, 1>>>(memory + 2 * N, 3 * N - 1 + k);
  CASE(given_back) {
    use<<<1, 1>>>(holder), pool.give_back(second);
    if (!k) pool.take(second, 1);
    use<<<1, 1>>>(holder);
  }
  CASE(twice) {
    pool.give_back(second);
    if (k) pool.give_back(second);
  }
  CASE(reset) {
    nvtxMemHeapReset(pool.domain, pool.heap);
    if (!k) pool.take(second, N);
    use<<<1, 1>>>(holder);
  }
  CASE(nested) {
    Pool inner(second, N);
    put<<<1, 1>>>(inner.take(second + 8, 8), 7 + k);
    cudaDeviceSynchronize(), nvtxMemHeapUnregister(inner.domain, inner.heap);
    put<<<1, 1>>>(second, N - 1);
  }
  CASE(beside_heap) put<<<1, 1>>>(memory + 90 * N, 10 * N - 1 + k);
  CASE(unregistered) nvtxMemHeapUnregister(pool.domain, pool.heap), put<<<1, 1>>>(memory, 100 * N - 1);
  CASE(on_the_host) {
    Pool own(host, 2 * N);
    own.give_back(own.take(host, N));
  }
  cudaFree(memory), cudaFree(holder);
  return cudaDeviceSynchronize();
}
