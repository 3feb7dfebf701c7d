// Chooses the launches, blocks and warps that a trace keeps.
#pragma once

#include <instrument/device.h>

#include "protocol.h"

namespace trace {
namespace {

INSTRUMENT_DEVICE bool is_outside(uint64_t number, int64_t first, int64_t last) {
  return number < uint64_t(first) || (last >= 0 && number > uint64_t(last));
}

// Returns whether a warp is in the sample. It uses a hash, since every Nth warp would often be the
// same warp of each block.
INSTRUMENT_DEVICE bool is_sampled(uint64_t block, unsigned warp) {
  uint64_t hash = (block * kLanes + warp) * 0x9E3779B97F4A7C15;
  hash = (hash ^ hash >> 32) * 0xD6E8FEB86659FD93;
  return (hash >> 32) % options::sample == 0;
}

}  // namespace
}  // namespace trace
