// The device runtime of targets whose tools keep their state in one buffer.
#include <instrument/device_support.h>

using namespace instrument;
using namespace instrument::buffer;

namespace {

INSTRUMENT_DEVICE uint64_t add(Pointer target, uint64_t amount) {
  return __scoped_atomic_fetch_add(target, amount, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

INSTRUMENT_DEVICE void add_to_shard(unsigned counter, uint64_t amount) {
  // With one address for a whole wavefront, LLVM 22 sums the amounts in a loop that it may then
  // fail to encode for AMD GPUs.
  unsigned shard = (blockIdx.x + blockIdx.y + blockIdx.z + lane()) % kShards;
  add(part(kCounters) + shard * header(kCounterStride) + counter, amount);
}

}  // namespace

INLINED void __instrument_add_one(unsigned counter) {
  LaneMask lanes = active_lanes();
  if (is_leader(lanes)) add_to_shard(counter, count_lanes(lanes));
}

INLINED void __instrument_add(unsigned counter, uint64_t amount) {
  if (amount) add_to_shard(counter, amount);
}

INLINED void __instrument_add_indexed(unsigned slot, uint64_t amount) {
  add(part(kIndexedCounters) + slot, amount);
}

INLINED uint64_t __instrument_begin_message(unsigned words) {
  uint64_t start = add(__instrument_buffer() + kMessageWordsWanted, words + 1);
  if (start + words + 1 <= header(kMessageCapacity)) return start;
  if (start < header(kMessageCapacity)) part(kMessages)[start] = 0;  // the host stops here
  add(__instrument_buffer() + kMessagesDropped, 1);
  return kNoRoom;
}

INLINED void __instrument_send(uint64_t header, const uint64_t* payload) {
  unsigned words = detail::MessageHeader{header}.words();
  OutgoingMessage message(words);
  for (unsigned word = 0; word < words; ++word) message.put(word, payload[word]);
  message.finish(header);
}

// Counts one occurrence of a key that is not zero. True if it needs a message: it is the first, or
// the table is too full to count it.
INLINED bool __instrument_tally(uint64_t key, uint64_t* tally) {
  constexpr unsigned kProbes = 16;
  for (unsigned probe = 0; probe < kProbes; ++probe) {
    *tally = ((key * 0x9E3779B97F4A7C15 >> 40) + probe) % header(kTallyCount);
    Pointer entry = part(kTallies) + 2 * *tally;
    uint64_t found = 0;
    __scoped_atomic_compare_exchange_n(entry, &found, key, false, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
    if (!found || found == key) return add(entry + 1, 1) == 0;
  }
  *tally = kNoTally;
  return true;
}
