// The device shim: what hook code needs of the hardware, with no assumption about a warp's size.
// Code that uses only this compiles unchanged for CUDA, OpenCL, AMD and SYCL.
//
// Each target's header in shim/ gives `threadIdx`, `blockIdx`, `blockDim`, `gridDim`, and:
//   warp_size(), lane(), active_lanes()
//   count_lanes(lanes), first_lane(lanes)
//   is_leader(lanes): true for one of them, which can then act for them all
//   ballot(lanes, vote), from_lane(lanes, value, source)
// A `Site` has an `index` within its module, and converts to a number that is unique in the
// process.
#pragma once

#include "messages.h"

#define INSTRUMENT_DEVICE __device__ __attribute__((always_inline)) inline

namespace instrument {
using LaneMask = uint64_t;
}

#if defined(__SPIRV__) && defined(__HIP__)
#include "shim/spirv.h"
#elif defined(__HIP__)
#include "shim/amdgcn.h"
#else
#include "shim/nvvm.h"
#endif

namespace instrument {

// Positions counted with x fastest.
INSTRUMENT_DEVICE unsigned thread_in_block() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
INSTRUMENT_DEVICE uint64_t block_in_grid() {
  return blockIdx.x + uint64_t(gridDim.x) * (blockIdx.y + uint64_t(gridDim.y) * blockIdx.z);
}

INSTRUMENT_DEVICE uint64_t atomic_add(uint64_t* target, uint64_t amount) {
  return __scoped_atomic_fetch_add(target, amount, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

// Returns the same pointer, which must be to global memory. Accesses through it take fewer
// instructions.
template <class T>
INSTRUMENT_DEVICE auto* in_global(T* pointer) {
  return reinterpret_cast<__attribute__((address_space(1))) T*>(
      reinterpret_cast<uintptr_t>(pointer));
}

}  // namespace instrument

#ifdef __HIP__
#include "shim/buffer.h"
#else
#include "shim/ring.h"
#endif

extern "C" __device__ void __instrument_send(uint64_t header, const uint64_t* payload);

namespace instrument {

// Sends a struct to `Observer::on_message` in this tool's host code. `type` is any number below
// 0x8000 that the tool chooses; see <instrument/messages.h>.
template <class T>
INSTRUMENT_DEVICE void send(unsigned type, Site site, const T& message) {
  constexpr unsigned words = (sizeof(T) + 7) / 8;
  static_assert(words < 256, "a message holds at most 2040 bytes");
  uint64_t payload[words] = {};
  __builtin_memcpy(payload, &message, sizeof(T));
  __instrument_send(detail::message_header(type, site, words), payload);
}

}  // namespace instrument
