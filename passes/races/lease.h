// Lends each running block a number of its own, by which it finds its state in global memory.
// Shared memory would be simpler, but a kernel may be using all of it.
#pragma once

#include <instrument/common.h>

namespace races {

constexpr unsigned kNoLease = ~0u;

struct Leases {
  unsigned long long* holders;  // a block's key, above the number of its threads that still run
  unsigned count;               // at least the number of blocks that can run at once
};

}  // namespace races

#ifdef __CUDA__

#include <instrument/device.h>

#define INLINED extern "C" __device__ __attribute__((always_inline))
#define OUT_OF_LINE extern "C" __device__ __noinline__

namespace races {

// As the whole device sees it now.
template <class T>
INSTRUMENT_DEVICE T load_fresh(const T* source) {
  return __scoped_atomic_load_n(instrument::in_global(source), __ATOMIC_RELAXED,
                                __MEMORY_SCOPE_DEVICE);
}

INSTRUMENT_DEVICE unsigned block_size() { return blockDim.x * blockDim.y * blockDim.z; }

constexpr unsigned kThreadCountBits = 11;

INSTRUMENT_DEVICE bool is_held(uint64_t holder) { return holder % (1 << kThreadCountBits); }

INSTRUMENT_DEVICE uint64_t grid_id() {
  uint64_t id;
  asm volatile("mov.u64 %0, %%gridid;" : "=l"(id));
  return id;
}

// It differs among the blocks that run at any moment.
INSTRUMENT_DEVICE uint64_t lease_key(uint64_t block = instrument::block_in_grid()) {
  return (grid_id() & 0x1FFFFF) << 32 | unsigned(block);
}

// Blocks start in order, so a block's first choice was most likely given up long ago.
INSTRUMENT_DEVICE unsigned first_choice(Leases leases, uint64_t key) {
  return (unsigned(key) + unsigned(key >> 32) * 1237) % leases.count;
}

// For one thread of the block. After a barrier, the others can find it.
INSTRUMENT_DEVICE unsigned take_lease(Leases leases) {
  uint64_t key = lease_key();
#pragma nounroll
  for (unsigned index = first_choice(leases, key);; index = (index + 1) % leases.count) {
    unsigned long long last = load_fresh(leases.holders + index);
    if (!is_held(last) &&
        atomicCAS(leases.holders + index, last, key << kThreadCountBits | block_size()) == last)
      return index;
  }
}

INSTRUMENT_DEVICE unsigned find_lease(Leases leases, uint64_t key = lease_key()) {
  unsigned index = first_choice(leases, key);
#pragma nounroll
  for (unsigned left = leases.count; left; --left, index = (index + 1) % leases.count) {
    uint64_t holder = load_fresh(leases.holders + index);
    if (holder >> kThreadCountBits == key && is_held(holder)) return index;
  }
  return kNoLease;
}

// For each thread as it ends, once its writes to the block's state are done.
INSTRUMENT_DEVICE void leave_lease(Leases leases, unsigned index) {
  instrument::LaneMask lanes = INSTRUMENT_CPU ? 0 : instrument::active_lanes();
  if (instrument::is_leader(lanes))
    atomicAdd(leases.holders + index, -uint64_t(max(1u, instrument::count_lanes(lanes))));
}

}  // namespace races

#else

#include <instrument/device_state.h>

#include <algorithm>

namespace races {

using instrument::coordinates;
using instrument::current_context;

// An upper bound on the blocks of one size that the current device runs at once.
inline unsigned most_resident_blocks(unsigned threads, size_t shared_bytes = 0) {
  auto attribute = [](cudaDeviceAttr which) {
    int value = 0;
    cudaDeviceGetAttribute(&value, which, instrument::current_device());
    return size_t(value);
  };
  size_t blocks = std::min(
      {attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
       attribute(cudaDevAttrMaxThreadsPerMultiProcessor) / threads,
       attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / std::max<size_t>(shared_bytes, 1)});
  return std::max<size_t>(blocks * attribute(cudaDevAttrMultiProcessorCount), 1);
}

}  // namespace races

#endif
