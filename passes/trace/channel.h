// The host's end of one device's ring. Taking records makes no CUDA call, since the program may
// be inside one that waits for a kernel, which in turn waits for room in the ring.
#pragma once

#include <instrument/device_state.h>
#include <sys/mman.h>

#include <memory>

#include "writer.h"

namespace trace {

// One context's ring, and the state on the device that goes with it.
class Channel {
 public:
  // Our own memory, not CUDA's, so that records outlive a failed or reset context.
  Channel() {
    void* memory =
        mmap(0, sizeof(Ring), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    ring_ = static_cast<Ring*>(memory);
    instrument::OutsideCapture outside;
    state_.shared = instrument::allocate_state<Shared>(1);
    instrument::succeeded(instrument::map_to_device(ring_, state_.ring),
                          "mapping host memory for the trace failed");
  }

  Channel(const Channel&) = delete;

  ~Channel() {
    if (instrument::is_cpu_device())
      instrument::free_state(state_.shared);
    else
      cudaHostUnregister(ring_);
    munmap(ring_, sizeof(Ring));
  }

  // Frees the channel's memory on the device. Do not call it after a reset, which has freed it.
  void free_device_memory() {
    if (!instrument::is_cpu_device()) instrument::free_on_device(state_.shared);
  }

  const State& state() const { return state_; }

  // Takes a batch of records; false if there was none.
  bool drain(Writer& writer) {
    unsigned count = 0;
    while (count < kBatch && take_one(writer)) ++count;
    if (count)
      __atomic_store_n(&ring_->taken, position_ | kClosed * writer.is_closed(), __ATOMIC_RELEASE);
    return count;
  }

  // Takes all that the ring holds now, but no more, should kernels still be running.
  void drain_all(Writer& writer) {
    for (uint64_t end = position_ + kRingWords; position_ < end && drain(writer);) continue;
  }

  // Takes the records behind any that a dead kernel left unfinished.
  void salvage(Writer& writer) {
    for (uint64_t end = position_ + kRingWords; position_ < end;)
      if (!take_one(writer, true)) position_ += Record::kWords;
  }

  // Returns the accesses that the device has left out since the last call.
  std::array<uint64_t, kDeviceReasons> take_dropped() {
    std::array<uint64_t, kDeviceReasons> sums{};
    std::vector<uint64_t> counts(sizeof(Shared::dropped) / sizeof(uint64_t));
    if (!instrument::copy_state(counts.data(), state_.shared->dropped, sizeof(Shared::dropped)))
      return sums;
    size_t stride = counts.size() / Shared::kShards;
    for (unsigned reason = 0; reason < kDeviceReasons; ++reason) {
      for (size_t at = reason; at < counts.size(); at += stride) sums[reason] += counts[at];
      sums[reason] -= std::exchange(dropped_[reason], sums[reason]);
    }
    return sums;
  }

 private:
  static constexpr unsigned kBatch = 4096, kPrefetchWords = 256;

  // Takes the next record, if it is complete. A record's first words are never split by the end of
  // the ring.
  bool take_one(Writer& writer, bool may_be_data = false) {
    uint64_t* start = &ring_->words[position_ % kRingWords];
    __builtin_prefetch(&ring_->words[(position_ + kPrefetchWords) % kRingWords]);
    // Read once, and only then looked at, since more of it may arrive at any moment.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    Record record;
    memcpy(&record, start, sizeof record);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (record.mark != Record::kMark || !record.lanes) return false;
    if (may_be_data && instrument::locate(record.site).kernel.empty()) return false;
    unsigned length = record.words();
    unsigned missing = record.nonzero_words - 1 - (word_of(record, 2) != 0) - (record.address != 0);
    if (length == Record::kWords) {
      if (missing) return false;
      writer.add(record, {}, nullptr);
    } else if (!take_rest(writer, record, missing)) {
      return false;
    }
    std::fill_n(start, Record::kWords, 0);
    position_ += length;
    return true;
  }

  __attribute__((noinline)) bool take_rest(Writer& writer, const Record& record, unsigned missing) {
    uint64_t words[kMostWords + kLanes];  // room for whatever data passes for a header
    unsigned length = record.words();
    auto word = [&](unsigned index) { return &ring_->words[(position_ + index) % kRingWords]; };
    for (unsigned index = Record::kWords; index < length; ++index)
      missing -= (words[index] = __atomic_load_n(word(index), __ATOMIC_RELAXED)) != 0;
    if (missing) return false;
    Rows rows = {};
    if (record.form == kRows) memcpy(&rows, words + Record::kWords, sizeof rows);
    writer.add(record, rows, words + record.lists_start());
    for (unsigned index = Record::kWords; index < length; ++index) *word(index) = 0;
    return true;
  }

  Ring* ring_;
  State state_;
  uint64_t position_ = 0;
  std::array<uint64_t, kDeviceReasons> dropped_{};
};

}  // namespace trace
