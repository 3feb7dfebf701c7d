// Makes one record of each warp's access, and sends it to the host.
#include <instrument/device_support.h>

#include "filters.cuh"

extern "C" {
__constant__ trace::State __trace_state;
}

namespace trace {
namespace {

using instrument::from_lane;
using instrument::in_global;
using instrument::is_leader;

constexpr unsigned kNoRoom = ~0u;

// Returns the grid's ID. Unlike `instrument::grid_id`, this lets the optimiser read the register
// just once.
INSTRUMENT_DEVICE unsigned grid_id() {
  uint64_t id;
  asm("mov.u64 %0, %%gridid;" : "=l"(id));
  return id;
}

// Returns the number of this launch. A kernel that does not directly follow its mark, such as one
// in a graph, takes the latest.
INSTRUMENT_DEVICE unsigned current_launch() {
  const auto* shared = in_global(__trace_state.shared);
  uint64_t mark = shared->marks[grid_id() % Shared::kMarks];
  return mark >> 32 == grid_id() ? mark : shared->latest_launch;
}

INSTRUMENT_DEVICE void drop(unsigned lanes, Reason reason) {
  unsigned shard = __nvvm_read_ptx_sreg_smid() % Shared::kShards;
  if (is_leader(lanes))
    instrument::atomic_add(&__trace_state.shared->dropped[shard][reason], __popc(lanes));
}

// Returns where in the ring a record may go, or kNoRoom.
INSTRUMENT_DEVICE unsigned reserve(unsigned words) {
  auto* known = in_global<volatile uint64_t>(&__trace_state.shared->taken);
  uint64_t taken = *known;
  if (taken & kClosed) return kNoRoom;
  uint64_t start = __scoped_atomic_fetch_add(in_global(&__trace_state.shared->reserved), words,
                                             __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
  for (uint64_t limit; start + words > (limit = (taken & ~kClosed) + kRingWords); taken = *known) {
    // Only the one record that straddles the limit asks across the bus; the rest wait for it.
    if (start > limit) {
      __nanosleep(20000);
      continue;
    }
    uint64_t fresh = *in_global<volatile uint64_t>(&__trace_state.ring->taken);
    if (fresh == taken) __nanosleep(2000);
    *known = fresh;
  }
  return start % kRingWords;
}

INSTRUMENT_DEVICE void put(unsigned position, uint64_t word) {
  if (word) *in_global<volatile uint64_t>(&__trace_state.ring->words[position % kRingWords]) = word;
}

INSTRUMENT_DEVICE void compress(unsigned lanes, unsigned rank, uint64_t address, Record& record,
                                Rows& rows) {
  unsigned later = lanes & (lanes - 1);
  record.address = from_lane(lanes, address, __ffs(lanes) - 1);
  int64_t offset = address - record.address;
  int stride = __shfl_sync(lanes, int(offset), __ffs(later ? later : lanes) - 1);
  record.stride = stride;
  if (record.stride != stride) record.stride = 0;
  unsigned others = __ballot_sync(lanes, offset != int64_t(rank) * record.stride);
  if (!others) return;
  unsigned width = __popc(lanes & ((others & -others) - 1));
  rows.width = width;
  rows.pitch = __shfl_sync(lanes, int(offset), __ffs(others) - 1);
  int64_t expected = int64_t(rank % width) * record.stride + int64_t(rank / width) * rows.pitch;
  record.form = __all_sync(lanes, offset == expected) ? kRows : kListed;
  if (record.form == kListed) record.stride = 0, rows = {};
}

INSTRUMENT_DEVICE void send(unsigned lanes, Record record, uint64_t address, uint64_t size,
                            uint64_t low, uint64_t high) {
  unsigned rank = __popc(instrument::lanes_below(lanes)), count = __popc(lanes);
  Rows rows = {};
  compress(lanes, rank, address, record, rows);
  record.has_sizes = size > Record::kLargestSize;
  record.size = record.has_sizes ? 0 : size;

  const uint64_t entries[] = {address, size, low, high};
  const bool is_listed[] = {record.form == kListed, record.has_sizes != 0, record.value_words > 0,
                            record.value_words > 1};
  uint64_t head[Record::kWords + 1];
  __builtin_memcpy(head, &record, sizeof record);
  __builtin_memcpy(head + Record::kWords, &rows, sizeof rows);
  unsigned nonzero = 0;
#pragma unroll
  for (unsigned index = 0; index < 4; ++index) {
    nonzero += head[index + 1] != 0;
    if (is_listed[index]) nonzero += __popc(__ballot_sync(lanes, entries[index] != 0));
  }
  record.nonzero_words = nonzero;
  __builtin_memcpy(head, &record, sizeof head[0]);

  unsigned start = __shfl_sync(lanes, rank ? 0 : reserve(record.words()), __ffs(lanes) - 1);
  if (start == kNoRoom) return drop(lanes, kWhenClosed);
  unsigned position = start + record.lists_start() + rank;
#pragma unroll
  for (unsigned index = 0; index < 4; ++index)
    if (is_listed[index]) put(position, entries[index]), position += count;
  // Neighbouring lanes store neighbouring words, which travel together.
  for (unsigned index = rank; index < record.lists_start(); index += count) {
    uint64_t pair = index < 2 ? head[0] : head[2], other = index < 2 ? head[1] : head[3];
    put(start + index, index == 4 ? head[4] : index % 2 ? other : pair);
  }
}

// Records one warp's access. `kinds` has the kind, the space and the words of the value, in a byte
// each.
__device__ __noinline__ void record_access(unsigned together, unsigned site, unsigned kinds,
                                           uint64_t address, uint64_t size, uint64_t low,
                                           uint64_t high) {
  // Lanes that differ in space, or in a size that the header holds, have separate records.
  unsigned short_size = size > Record::kLargestSize ? Record::kLargestSize + 1 : size;
  unsigned lanes = __match_any_sync(together, kinds | short_size << 20);
  uint64_t block = instrument::block_in_grid();
  Record record = {};
  record.site = site, record.mark = Record::kMark, record.lanes = lanes, record.block = block;
  record.kind = kinds & 255, record.space = kinds >> 8 & 255, record.value_words = kinds >> 16;
  record.warp = instrument::thread_in_block() / kLanes;
  record.launch = __shfl_sync(lanes, current_launch(), __ffs(lanes) - 1);
  if (is_outside(record.launch, options::first_launch, options::last_launch))
    drop(lanes, kByLaunch);
  else if (is_outside(block, options::first_block, options::last_block))
    drop(lanes, kByBlock);
  else if (!is_sampled(block, record.warp))
    drop(lanes, kBySampling);
  else
    send(lanes, record, address, size, low, high);
  __syncwarp(together);
}

INSTRUMENT_DEVICE void record(instrument::Site site, const instrument::Access& access) {
  unsigned value_words = options::values && access.has_value ? 1 + (access.size > 8) : 0;
  uint64_t address = access.space == instrument::Space::shared
                         ? unsigned(__cvta_generic_to_shared(access.address))
                         : reinterpret_cast<uint64_t>(access.address);
  unsigned kinds = unsigned(access.kind) | unsigned(access.space) << 8 | value_words << 16;
  record_access(__activemask(), site, kinds, address, access.size, value_words ? access.bits : 0,
                value_words > 1 ? access.high_bits : 0);
}

}  // namespace

INLINED void __trace_skip() { drop(__activemask(), kByCode); }

// Runs just before each launch, in its stream. Grids get their ids in the order of launching.
extern "C" __global__ void __trace_mark(Shared* shared, unsigned launch) {
  unsigned next = grid_id() + 1;
  shared->marks[next % Shared::kMarks] = uint64_t{next} << 32 | launch;
  shared->latest_launch = launch;
}

}  // namespace trace
