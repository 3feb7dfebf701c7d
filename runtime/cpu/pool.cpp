#include "pool.h"

#include <map>
#include <mutex>

#include "device.h"
#include "memory.h"
#include "streams.h"

// The default pool is the only one, and it keeps nothing back, so its thresholds have no effect.
struct CUmemPoolHandle_st {
  uint64_t release_threshold = 0;
};

namespace instrument::cpu {
namespace {

struct PoolState {
  CUmemPoolHandle_st pool;
  std::mutex mutex;
  std::map<const void*, std::weak_ptr<GraphMemory>> of_graphs;
};

PoolState& pool_state() { return immortal<PoolState>(); }

}  // namespace

GraphMemory::~GraphMemory() {
  std::lock_guard lock(pool_state().mutex);
  pool_state().of_graphs.erase(address);
  release_device_memory(address);
}

std::shared_ptr<GraphMemory> allocate_for_graph(size_t bytes) {
  require(bytes);
  std::shared_ptr<GraphMemory> made(new GraphMemory{allocate_from_pool(bytes), bytes, nullptr});
  std::lock_guard lock(pool_state().mutex);
  pool_state().of_graphs[made->address] = made;
  return made;
}

std::shared_ptr<GraphMemory> graph_memory_at(const void* address) {
  std::lock_guard lock(pool_state().mutex);
  auto found = pool_state().of_graphs.find(address);
  return found == pool_state().of_graphs.end() ? nullptr : found->second.lock();
}

}  // namespace instrument::cpu

using namespace instrument::cpu;

extern "C" {

cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t stream) {
  return runtime_call([&] {
    require(address);
    if (!is_capturing(stream) || !bytes) return void(*address = allocate_from_pool(bytes));
    std::shared_ptr<GraphMemory> made = allocate_for_graph(bytes);
    enqueue(stream, MemoryChange{made, false});
    *address = made->address;
  });
}

cudaError_t cudaMallocFromPoolAsync(void** address, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  if (pool != &pool_state().pool) return remember_error(cudaErrorInvalidValue);
  return cudaMallocAsync(address, bytes, stream);
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  return runtime_call([&] {
    if (!address) return;
    std::shared_ptr<GraphMemory> of_graph = graph_memory_at(address);
    if (is_capturing(stream))
      return require(bool(of_graph)), enqueue(stream, MemoryChange{of_graph, true});
    if (of_graph) {
      require(bool(std::exchange(of_graph->while_live, nullptr)));
      return enqueue(stream, HostCall{[of_graph] {}});  // which keeps it until then
    }
    auto found = find_allocation(address);
    require(found && found->start == address && found->kind <= MemoryKind::kManaged);
    require(found->kind != MemoryKind::kManaged, cudaErrorNotSupported);
    enqueue(stream, HostCall{[address] { release_device_memory(address); }});
  });
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  return runtime_call([&] {
    require_device(device);
    out(pool) = &pool_state().pool;
  });
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int device) {
  return cudaDeviceGetDefaultMemPool(pool, device);
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t) {
  return runtime_call([&] { require(pool == &pool_state().pool); });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  return runtime_call([&] {
    require(pool == &pool_state().pool);
    if (attribute != cudaMemPoolAttrReleaseThreshold)
      unsupported(format("cudaMemPoolSetAttribute with attribute %d", attribute));
    pool->release_threshold = out(static_cast<uint64_t*>(value));
  });
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  return runtime_call([&] {
    require(pool == &pool_state().pool);
    if (attribute != cudaMemPoolAttrReleaseThreshold)
      unsupported(format("cudaMemPoolGetAttribute with attribute %d", attribute));
    out(static_cast<uint64_t*>(value)) = pool->release_threshold;
  });
}

}  // extern "C"

PER_THREAD_VARIANT(cudaMallocAsync, _ptsz)
PER_THREAD_VARIANT(cudaMallocFromPoolAsync, _ptsz)
PER_THREAD_VARIANT(cudaFreeAsync, _ptsz)
