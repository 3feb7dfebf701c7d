// The program's allocations, to size a launch's shadow by and to name the memory of a race.
#pragma once

#include <cuda.h>

#include <map>
#include <mutex>
#include <optional>

#include "protocol.h"

namespace races {

struct Range {
  uint64_t start, end;
  uint64_t size() const { return end - start; }
};

class Allocations {
 public:
  struct Allocation {
    Range range;
    unsigned site;
    int device;
  };

  // Memory that was freed in stream order stays until it is used again: a kernel may yet race in
  // it.
  void add(Allocation added) {
    std::lock_guard lock(mutex_);
    auto stale = first_ending_after(added.range.start);
    while (stale != by_start_.end() && stale->first < added.range.end)
      stale = by_start_.erase(stale);
    by_start_[added.range.start] = added;
    is_count_stale_ = true;
  }

  void remove(uint64_t start) {
    std::lock_guard lock(mutex_);
    is_count_stale_ |= by_start_.erase(start);
  }

  void remove_all_on(int device) {
    std::lock_guard lock(mutex_);
    for (auto next = by_start_.cbegin(); next != by_start_.end();)
      next = next->second.device == device ? by_start_.erase(next) : std::next(next);
  }

  std::optional<Allocation> holding(uint64_t address) const {
    std::lock_guard lock(mutex_);
    auto found = first_ending_after(address);
    if (found == by_start_.end() || found->first > address) return {};
    return found->second;
  }

  // All that a pointer may be meant for, since it may stand just outside its allocation.
  std::optional<Range> near(uint64_t pointer) const {
    constexpr uint64_t kMargin = 255;
    std::lock_guard lock(mutex_);
    std::optional<Range> found;
    auto next = first_ending_after(pointer - !by_start_.count(pointer));
    for (; next != by_start_.end() && next->first <= pointer + kMargin; ++next)
      found = Range{found ? found->start : next->first, next->second.range.end};
    return found;
  }

  // How many pages they lie in, or a few more.
  uint64_t page_count() const {
    std::lock_guard lock(mutex_);
    if (is_count_stale_) {
      uint64_t last = 0;
      pages_ = 0;
      for (auto& [start, each] : by_start_) {
        uint64_t end = ((each.range.end - 1) >> kPageBits) + 1;
        pages_ += end - std::max(last, start >> kPageBits);
        last = end;
      }
    }
    is_count_stale_ = false;
    return pages_;
  }

 private:
  using Position = std::map<uint64_t, Allocation>::const_iterator;

  Position first_ending_after(uint64_t address) const {
    Position after = by_start_.upper_bound(address);
    bool is_inside = after != by_start_.begin() && std::prev(after)->second.range.end > address;
    return is_inside ? std::prev(after) : after;
  }

  mutable std::mutex mutex_;
  std::map<uint64_t, Allocation> by_start_;
  mutable uint64_t pages_ = 0;
  mutable bool is_count_stale_ = false;
};

// The size of an allocation that uninstrumented code made, as far as the driver knows it.
inline uint64_t foreign_size(uint64_t pointer) {
  static auto* get_range =
      instrument::driver_function<decltype(cuMemGetAddressRange)>("cuMemGetAddressRange");
  CUdeviceptr start = 0;
  size_t size = 0;
  return get_range && !get_range(&start, &size, pointer) ? size + kPageBytes : 0;
}

}  // namespace races
