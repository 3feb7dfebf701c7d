// trace's device code for OpenCL: a message for each work-item's access.
#include "buffered.h"
#include "filters.cuh"

namespace trace {
namespace {

__device__ __noinline__ void record_access(unsigned index, unsigned kinds, uint64_t address,
                                           uint64_t size, uint64_t low, uint64_t high) {
  instrument::Site site{index};
  uint64_t block = instrument::block_in_grid(), thread = instrument::thread_in_block();
  bool is_in_blocks = !is_outside(block, options::first_block, options::last_block);
  if (!is_in_blocks || !is_sampled(block, thread / kLanes))
    return instrument::send_first(kDropped + (is_in_blocks ? kBySampling : kByBlock), site);
  unsigned value_words = kinds >> 16;
  instrument::OutgoingMessage message(sizeof(ItemAccess) / 8 + value_words);
  message.put(0, kinds | thread << 24);
  message.put(1, block);
  message.put(2, address);
  message.put(3, size);
  if (value_words > 0) message.put(4, low);
  if (value_words > 1) message.put(5, high);
  message.finish(kAccess, site);
}

INSTRUMENT_DEVICE void record(instrument::Site site, const instrument::Access& access) {
  unsigned value_words = options::values && access.has_value ? 1 + (access.size > 8) : 0;
  unsigned kinds = unsigned(access.kind) | unsigned(access.space) << 8 | value_words << 16;
  record_access(site.index, kinds, reinterpret_cast<uint64_t>(access.address), access.size,
                access.bits, access.high_bits);
}

}  // namespace

// Counts the accesses that filters leave out. They have no site in the table, so they are counted
// at the first that has one.
extern "C" __device__ void __trace_skip() { instrument::send_first(kDropped + kByCode, {0}); }

extern "C" __device__ void __trace_buffer(unsigned site, unsigned index, uint64_t address) {
  if (instrument::block_in_grid() || instrument::thread_in_block()) return;
  instrument::send(kBuffer, {site}, BufferArgument{address, instrument::argument_bytes(index)});
}

}  // namespace trace
