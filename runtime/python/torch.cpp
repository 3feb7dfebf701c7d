// Follows PyTorch's caching allocator, through the tracker that it calls under its own lock.
#include <c10/cuda/CUDACachingAllocator.h>
#include <instrument/python.h>
#include <instrument/tensors.h>

namespace instrument::python {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

uint64_t number_of(c10::MempoolId_t pool) { return pool.first << 32 | pool.second; }

void pass_on(Tell* tell, const allocator::TraceEntry& entry) {
  using Entry = allocator::TraceEntry;
  constexpr std::pair<Entry::Action, TensorChange::What> kMeanings[] = {
      {Entry::ALLOC, TensorChange::allocate},
      {Entry::FREE_REQUESTED, TensorChange::free},
      {Entry::SEGMENT_ALLOC, TensorChange::add_segment},
      {Entry::SEGMENT_MAP, TensorChange::add_segment},
      {Entry::SEGMENT_FREE, TensorChange::remove_segment},
      {Entry::SEGMENT_UNMAP, TensorChange::remove_segment}};
  for (auto [action, what] : kMeanings)
    if (entry.action_ == action)
      tell(what, entry.addr_, entry.size_, entry.stream_, number_of(entry.mempool_));
}

}  // namespace

extern "C" FollowTorch instrument_probe;
const char* instrument_probe(Tell* tell) try {
  allocator::attachAllocatorTraceTracker([tell](auto& entry) { pass_on(tell, entry); });
  for (const auto& segment : allocator::snapshot().segments) {
    uint64_t start = segment.address, pool = number_of(segment.owner_private_pool_id);
    tell(TensorChange::add_segment, start, segment.total_size, segment.stream, pool);
    for (const auto& block : segment.blocks) {
      if (block.allocated)
        tell(TensorChange::adopt, start, block.requested_size, segment.stream, pool);
      start += block.size;
    }
  }
  return nullptr;
} catch (const c10::Error& error) {
  return strdup(error.what_without_backtrace());
}

}  // namespace instrument::python
