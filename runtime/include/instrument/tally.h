// Exact counts for a finding that may repeat millions of times, at the cost of a few messages.
#pragma once

#include "common.h"

namespace instrument {

struct Tally {
  unsigned long long key, count;
};
constexpr unsigned kTallies = 1 << 14;  // a table has this many, in zeroed device memory

// One occurrence. Send it to the host, with the finding's details, if it is worth sending.
struct Tallied {
  uint64_t ordinal;
  unsigned index;  // `kTallies` if the table is full

  // Picks the powers of two. The host reads the exact count at the end, and these keep it within
  // half if the device is lost.
  INSTRUMENT_ANYWHERE bool is_worth_sending() const { return !(ordinal & (ordinal - 1)); }
};

}  // namespace instrument

#ifdef __CUDA__

namespace instrument {

// Counts one occurrence. `key` tells findings apart, and is not zero.
__device__ __attribute__((always_inline)) inline Tallied tally(Tally* table, uint64_t key) {
  constexpr unsigned kProbes = 64;
#pragma nounroll
  for (unsigned probe = 0; probe < kProbes; ++probe) {
    unsigned index = (unsigned(key * 0x9E3779B97F4A7C15 >> 40) + probe) % kTallies;
    unsigned long long found = *static_cast<volatile unsigned long long*>(&table[index].key);
    if (!found) found = atomicCAS(&table[index].key, 0, key);
    if (!found || found == key) return {atomicAdd(&table[index].count, 1) + 1, index};
  }
  return {1, kTallies};
}

}  // namespace instrument

#else

#include <map>
#include <mutex>

#include "device_state.h"

namespace instrument {

// A finding whose count the device keeps, and tells the host now and then.
struct CountedFinding {
  Finding finding;
  uint64_t reported = 0;

  // Reports the occurrences that are new. Totals may arrive in any order.
  void count_up_to(uint64_t total) {
    if (total <= reported) return;
    finding.count = total - std::exchange(reported, total);
    report(finding);
  }
};

// The host's side of one table on each device.
class TalliedFindings {
 public:
  // Takes an occurrence that the device sent. `describe` gives the `Finding`, and is called only
  // for a new one.
  template <class Describe>
  void add(unsigned device, Tallied tallied, Describe describe) {
    std::lock_guard lock(mutex_);
    if (tallied.index == kTallies) return report(describe());
    auto [entry, is_new] = counted_.try_emplace({device, tallied.index});
    if (is_new) entry->second.finding = describe();
    entry->second.count_up_to(tallied.ordinal);
  }

  // Reads the exact counts, for `Observer::collect`. After a reset the device counts from zero
  // again.
  void collect(unsigned device, const Tally* table, bool is_reset) {
    std::unique_lock lock(mutex_);
    if (first_of(device) == first_of(device + 1)) return;
    lock.unlock();
    std::vector<Tally> tallies(kTallies);
    copy_state(tallies.data(), table, kTallies * sizeof(Tally));
    lock.lock();
    for (auto entry = first_of(device); entry != first_of(device + 1); ++entry)
      entry->second.count_up_to(tallies[entry->first.second].count);
    if (is_reset) counted_.erase(first_of(device), first_of(device + 1));
  }

 private:
  using Counts = std::map<std::pair<unsigned, unsigned>, CountedFinding>;  // by device and index

  Counts::iterator first_of(unsigned device) { return counted_.lower_bound({device, 0}); }

  std::mutex mutex_;
  Counts counted_;
};

}  // namespace instrument

#endif
