// One context's copy of the table of allocations, brought up to date only where it has changed.
#pragma once

#include "allocations.h"

namespace memcheck {

// The table in which kernels look pointers up. protocol.h gives its layout.
class DeviceTable {
 public:
  static constexpr unsigned kFlags = 1 << 12;

  explicit DeviceTable(int context)
      : slots(instrument::allocate_state<uint64_t>(kSlots)), context_(context) {}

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
    if (!entries.empty())
      instrument::copy_state(start, entries.data(), entries.size() * sizeof(Entry));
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
      allocations.for_slot(slot, [&](const Allocation& each, Allocations::Margins margins) {
        // One that is freed and released may have been handed to uninstrumented code since.
        if (each.is_freed && !each.is_quarantined && !each.is_free_deferred) return;
        bool is_pending = each.pending_flag >= 0 && each.context == context_;
        bool is_empty = each.is_freed && each.pending_flag < 0 && !each.is_free_deferred;
        // A freed object keeps its margins, as bytes past its end.
        uint64_t size = is_empty ? 0 : each.size, after = margins.after + each.size - size;
        entries.push_back({each.start, size, uint32_t(std::min<uint64_t>(after, UINT32_MAX)),
                           uint16_t(margins.before), each.owner == Owner::foreign,
                           allocations.ambiguity_of(each),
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
    arena_ = instrument::allocate_state<Entry>(2 * half_);
    if (!arena_) half_ = 0;
    return arena_;
  }

  void upload_slots(const std::vector<unsigned>& changed) {
    constexpr unsigned kWorthSkipping = 4096;
    for (size_t first = 0, last = 0; first < changed.size(); first = ++last) {
      while (last + 1 < changed.size() && changed[last + 1] - changed[last] < kWorthSkipping)
        ++last;
      size_t count = changed[last] - changed[first] + 1;
      instrument::copy_state(slots + changed[first], &mirror_[changed[first]],
                             count * sizeof(uint64_t));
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
