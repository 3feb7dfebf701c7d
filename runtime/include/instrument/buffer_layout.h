// The one buffer of 64-bit words in which tools keep their state on targets other than CUDA.
#pragma once

#include <stdint.h>

namespace instrument::buffer {

// The header's words. Those that say where a part starts count words from the buffer's start.
enum Word : unsigned {
  kSiteBase,
  kCounters,
  kCounterStride,
  kIndexedCounters,
  kTallies,  // pairs of a key and a count
  kTallyCount,
  kArguments,  // the bytes behind each of the kernel's arguments
  kArgumentCount,
  kMessages,
  kMessageCapacity,
  kMessageWordsWanted = 16,  // the device writes these two, so they have a cache line of their own
  kMessagesDropped,
  kHeaderWords = 32,
};

constexpr unsigned kShards = 16;  // copies of the counters, so that groups seldom contend
constexpr uint64_t kUnknownSize = ~uint64_t{0};

// A message whose site has this bit starts with the number of its tally, or `kNoTally`.
constexpr unsigned kIsTallied = 1u << 31;
constexpr uint64_t kNoTally = ~uint64_t{0};

}  // namespace instrument::buffer
