// PTX's mma.sync, in the shapes m16n8k*, whose fragments are laid out alike for every type.
#include <cstring>

#include "abi.h"

using instrument::cpu::WarpOperation;

extern "C" uint64_t __instrument_cpu_exchange(WarpOperation, uint32_t, uint64_t, uint32_t);
extern "C" double __instrument_cpu_decode(uint32_t bits, uint32_t format);

namespace {

// The type of a matrix's elements. Those below `kSignedByte` are numbered as in
// instrument/platforms/cpu/abi.py.
enum Element : uint32_t { kHalf = 2, kBfloat, kTf32, kSignedByte = 7, kUnsignedByte };

unsigned bits_of(Element type) { return type == kTf32 ? 32 : type < kTf32 ? 16 : 8; }

double item(uint64_t packed, unsigned index, Element type) {
  uint32_t bits = packed >> index * bits_of(type) & ~0u >> (32 - bits_of(type));
  if (type >= kSignedByte) return type == kSignedByte ? int8_t(bits) : int(bits);
  return __instrument_cpu_decode(type == kTf32 ? bits >> 13 : bits, type);
}

uint64_t from_lane(uint64_t own, uint32_t lane) {
  return uint32_t(__instrument_cpu_exchange(WarpOperation::kShuffle, ~0u, uint32_t(own), lane)) |
         __instrument_cpu_exchange(WarpOperation::kShuffle, ~0u, own >> 32, lane) << 32;
}

}  // namespace

// Computes a lane's part of a matrix product. Four neighbouring lanes hold a row of A between them,
// and a column of B. Each lane holds two adjacent elements of that row of the result, which this
// gives.
extern "C" uint64_t __instrument_cpu_multiply_row(uint64_t a, uint64_t b, uint64_t c, Element in_a,
                                                  Element in_b) {
  uint32_t lane = __instrument_cpu_thread->rank % 32;
  double sums[2] = {};
  for (uint32_t part = 0; part < 4; ++part) {
    uint64_t row = from_lane(a, lane / 4 * 4 + part);
    for (uint32_t side = 0; side < 2; ++side) {
      uint64_t column = from_lane(b, (lane % 4 * 2 + side) * 4 + part);
      for (unsigned index = 0; index < 64 / bits_of(in_a); ++index)
        sums[side] += item(row, index, in_a) * item(column, index, in_b);
    }
  }
  uint32_t integers[2];
  float reals[2];
  memcpy(integers, &c, sizeof c), memcpy(reals, &c, sizeof c);
  for (uint32_t side = 0; side < 2; ++side) {
    if (in_a >= kSignedByte) integers[side] += int32_t(sums[side]);
    reals[side] = reals[side] + sums[side];
  }
  memcpy(&c, in_a >= kSignedByte ? static_cast<void*>(integers) : reals, sizeof c);
  return c;
}
