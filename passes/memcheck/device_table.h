// One context's copy of the table of allocations, brought up to date only where it has changed.
#pragma once

#include <cstdlib>

#include "allocations.h"

namespace memcheck {

// The CPU device reads plain memory, which can be written while a kernel waits for it.
inline void* allocate_state(size_t size) {
  if (!instrument::is_cpu_device()) return instrument::allocate_on_device(size);
  return memset(aligned_alloc(256, (size + 255) / 256 * 256), 0, size);
}

inline void free_state(void* memory) {
  instrument::is_cpu_device() ? free(memory) : instrument::free_on_device(memory);
}

inline void copy_state(void* destination, const void* source, size_t size) {
  if (!instrument::is_cpu_device()) return void(instrument::copy_now(destination, source, size));
  for (size_t word = 0; word < size / 8; ++word)
    __atomic_store_n(static_cast<uint64_t*>(destination) + word,
                     static_cast<const uint64_t*>(source)[word], __ATOMIC_RELEASE);
}

class DeviceTable {
 public:
  static constexpr unsigned kFlags = 1 << 12;

  explicit DeviceTable(int context)
      : slots(static_cast<uint64_t*>(allocate_state(kSlots * sizeof(uint64_t)))),
        context_(context) {}

  void update(Allocations& allocations) {
    if (version_ == allocations.version() || !slots) return;
    std::vector<unsigned> changed = allocations.slots_changed_since(version_);
    std::vector<Entry> entries;
    std::vector<Run> runs = make_runs(allocations, changed, entries);
    if (used_ + entries.size() > half_) {
      // Start over in the other half, which no kernel has looked at since this one was begun.
      changed = allocations.slots_changed_since(0);
      entries.clear();
      runs = make_runs(allocations, changed, entries);
      if (!switch_halves(entries.size())) return;
    }
    Entry* start = arena_ + (is_in_upper_half_ ? half_ : 0) + used_;
    if (!entries.empty()) copy_state(start, entries.data(), entries.size() * sizeof(Entry));
    used_ += entries.size();
    for (size_t index = 0; index < changed.size(); ++index)
      mirror_[changed[index]] = pack_run(start + runs[index].first, runs[index].count);
    upload_slots(changed);
    version_ = allocations.version();
  }

  uint64_t* const slots;
  uint32_t* flags = nullptr;  // for asynchronous frees

 private:
  struct Run {
    size_t first, count;
  };

  std::vector<Run> make_runs(Allocations& allocations, const std::vector<unsigned>& changed,
                             std::vector<Entry>& entries) const {
    std::vector<Run> runs;
    for (unsigned slot : changed) {
      Run run{entries.size(), 0};
      allocations.for_slot(slot, [&](const Allocation& each, Allocations::Claim claim) {
        // One that is freed and released may have been handed to uninstrumented code since.
        if (each.is_freed && !each.is_held && !each.is_lingering) return;
        bool is_pending = each.pending_flag >= 0 && each.context == context_;
        bool is_empty = each.is_freed && each.pending_flag < 0 && !each.is_lingering;
        // A freed object keeps its claim, as bytes past its end.
        uint64_t size = is_empty ? 0 : each.size, after = claim.after + each.size - size;
        entries.push_back({each.base, size, uint32_t(std::min<uint64_t>(after, UINT32_MAX)),
                           uint16_t(claim.before), each.owner == Owner::foreign,
                           allocations.doubt_about(each),
                           is_pending ? flags + each.pending_flag : nullptr});
        ++run.count;
      });
      // All the slots within a large allocation share one run.
      if (run.count == 1 && !runs.empty() && runs.back().count == 1 &&
          entries[runs.back().first].base == entries.back().base) {
        entries.pop_back();
        run = runs.back();
      }
      runs.push_back(run);
    }
    return runs;
  }

  bool switch_halves(size_t needed) {
    used_ = 0;
    is_in_upper_half_ = !is_in_upper_half_;
    if (needed + needed / 4 <= half_) return true;
    // A running kernel may still read the old arena, and freeing would wait for it. Each is at
    // least twice the last, so they add up to less than twice the newest.
    half_ = std::max({needed + needed / 2, 2 * half_, kLeastEntries});
    arena_ = static_cast<Entry*>(allocate_state(2 * half_ * sizeof(Entry)));
    if (!arena_) half_ = 0;
    return arena_;
  }

  void upload_slots(const std::vector<unsigned>& changed) {
    constexpr unsigned kWorthSkipping = 4096;
    for (size_t first = 0, last = 0; first < changed.size(); first = ++last) {
      while (last + 1 < changed.size() && changed[last + 1] - changed[last] < kWorthSkipping)
        ++last;
      size_t count = changed[last] - changed[first] + 1;
      copy_state(slots + changed[first], &mirror_[changed[first]], count * sizeof(uint64_t));
    }
  }

  static constexpr size_t kLeastEntries = 1 << 14;
  int context_;
  std::vector<uint64_t> mirror_ = std::vector<uint64_t>(kSlots);
  Entry* arena_ = nullptr;
  size_t half_ = 0, used_ = 0;
  bool is_in_upper_half_ = false;
  uint64_t version_ = 0;
};

}  // namespace memcheck
