// The protocol between profile's device code and its host code.
#pragma once

#include <instrument/common.h>

namespace profile {

using instrument::Kind;
using instrument::Space;

constexpr unsigned kLanes = 32, kSectorBytes = 32, kBanks = 32, kBankBytes = 4;
constexpr unsigned kShards = 128;  // copies of each counter, so that multiprocessors do not contend
constexpr unsigned kTrafficRows = 2048, kTrafficColumns = 4;

// Sectors of global memory or wavefronts of shared memory, and the fewest that could have served.
struct Cost {
  unsigned actual, ideal;
};

// The facts of a request that are known before it runs; insertion.py packs them.
struct Shape {
  unsigned bits;

  INSTRUMENT_ANYWHERE unsigned size() const { return bits & 63; }  // 0 for a bulk copy
  INSTRUMENT_ANYWHERE Space space() const { return Space(bits >> 6 & 7); }
  INSTRUMENT_ANYWHERE Kind kind() const { return Kind(bits >> 9 & 3); }
  INSTRUMENT_ANYWHERE bool is_serial() const { return bits >> 11 & 1; }
  INSTRUMENT_ANYWHERE bool is_uniform() const { return bits >> 12 & 1; }
  INSTRUMENT_ANYWHERE bool has_one_allocation() const { return bits >> 13 & 1; }
  INSTRUMENT_ANYWHERE unsigned copies() const { return bits >> 14; }

  // Returns the cost for a full warp at one address, or else at consecutive, aligned ones. Counters
  // hold only the difference from this.
  INSTRUMENT_ANYWHERE unsigned expected_cost() const {
    if (space() == Space::global) return is_uniform() ? 1 : size();
    if (space() != Space::shared) return 0;
    unsigned phases = size() / kBankBytes >> is_uniform();
    return phases ? phases : 1;
  }
};

// One live allocation. The device has them in order, and the first is empty and starts at 0.
struct alignas(16) Range {
  uint64_t start;
  uint64_t size_and_row;
  static constexpr unsigned kRowBits = 16;
};

// The hints that earlier requests of a pattern have left for later ones.
struct alignas(8) Hints {
  unsigned rank;   // of the worst
  unsigned range;  // the index of the allocation that one was in
};

// A pattern's worst request, for the report's picture and advice. Each lane keeps the greatest
// word: a rank, a hash of the warp, and the low half of an address. Those that share the greatest
// high half are of one request, however many warps raced.
struct Sample {
  static constexpr unsigned kHashBits = 24;
  uint64_t lanes[kLanes];
};

// A module's counters, and the table of allocations. It is in constant memory.
struct State {
  const Range* ranges;
  unsigned range_count;
  unsigned counter_stride;
  uint64_t* counters;  // [shard][counter]
  uint64_t* traffic;   // [shard][row][kind], in sectors
  Hints* hints;        // [counter]
  Sample* samples;     // [counter]
};

}  // namespace profile
