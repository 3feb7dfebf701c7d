// The protocol between trace's device code and its host code.
//
// Records travel through a ring in host memory, without fences. The host clears what it takes, and
// a record's header says how many of its other words are not zero. Each word arrives whole, so the
// record is complete exactly when that many are there.
#pragma once

#include <instrument/common.h>

namespace trace {

constexpr unsigned kLanes = 32;
constexpr uint64_t kRingWords = 1 << 21;
constexpr uint64_t kClosed = uint64_t{1} << 63;  // in `taken`: the host wants no more records

struct Ring {
  alignas(128) uint64_t taken;
  alignas(128) uint64_t words[kRingWords];
};

// The way in which addresses follow from the rank of a lane among the active ones.
enum Form : unsigned {
  kStrided,  // address + rank * stride
  kRows,     // address + rank % width * stride + rank / width * pitch
  kListed,
};

// A record's first four words. After them come `Rows`, if that is its form, and then a word for
// each lane in each of its lists: addresses, sizes, values, and the values' second halves.
struct Record {
  static constexpr unsigned kWords = 4, kMark = 0b10110, kLargestSize = 255;

  uint64_t site : 28, warp : 5, space : 3, kind : 2, form : 2, has_sizes : 1, value_words : 2;
  uint64_t size : 8, nonzero_words : 8, mark : 5;
  uint64_t lanes : 32, launch : 32;
  int64_t stride : 24;
  uint64_t block : 40;
  uint64_t address;

  INSTRUMENT_ANYWHERE unsigned lists_start() const { return kWords + (form == kRows); }
  INSTRUMENT_ANYWHERE unsigned list_words() const {
    unsigned lists = (form == kListed) + has_sizes + value_words;
    return lists ? lists * __builtin_popcount(lanes) : 0;
  }
  // Returns the record's length, in whole sectors, so that a short record crosses the bus in one
  // piece.
  INSTRUMENT_ANYWHERE unsigned words() const {
    return (lists_start() + list_words() + kWords - 1) / kWords * kWords;
  }
};
static_assert(sizeof(Record) == 8 * Record::kWords);

struct Rows {
  uint32_t width;
  int32_t pitch;
};

constexpr unsigned kMostWords = 2 * Record::kWords + 4 * kLanes;

enum Reason : unsigned { kByCode, kByLaunch, kByBlock, kBySampling, kWhenClosed, kDeviceReasons };

// The part of a channel that lies in device memory.
struct Shared {
  static constexpr unsigned kMarks = 4096, kShards = 128;

  alignas(128) uint64_t reserved;
  alignas(128) uint64_t taken;  // the ring's, as last read
  alignas(128) uint64_t latest_launch;
  uint64_t marks[kMarks];  // the low half of a grid's id, above the number of its launch
  uint64_t dropped[kShards][16];
};

// The device's end of the channel. Each module has one, in constant memory.
struct State {
  Ring* ring;
  Shared* shared;
};

}  // namespace trace
