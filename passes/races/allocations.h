// The program's allocations, to size a launch's shadow by and to name the memory of a race.
#pragma once

#include <cuda.h>
#include <instrument/address_map.h>

#include <mutex>
#include <optional>

#include "protocol.h"

namespace races {

struct Range {
  uint64_t start, end;
  uint64_t size() const { return end - start; }
};

// The live allocations of all devices. It is thread-safe.
class Allocations {
 public:
  struct Allocation {
    uint64_t start, size;
    unsigned site;
    int device;
  };

  // Records an allocation. Memory that was freed in stream order stays until it is used again: a
  // kernel may yet race in it.
  void add(Allocation added) {
    std::lock_guard lock(mutex_);
    by_start_.insert(added);
    is_count_stale_ = true;
  }

  void remove(uint64_t start) {
    std::lock_guard lock(mutex_);
    is_count_stale_ |= by_start_.erase(start);
  }

  void remove_all_on(int device) {
    std::lock_guard lock(mutex_);
    by_start_.erase_if([&](const Allocation& each) { return each.device == device; });
  }

  std::optional<Allocation> holding(uint64_t address) const {
    std::lock_guard lock(mutex_);
    const Allocation* found = by_start_.holding(address);
    return found ? std::optional(*found) : std::nullopt;
  }

  // Returns all that a pointer may be meant for, since it may stand just outside its allocation.
  std::optional<Range> near(uint64_t pointer) const {
    constexpr uint64_t kMargin = 255;
    std::lock_guard lock(mutex_);
    std::optional<Range> found;
    uint64_t lowest = by_start_.starting_at(pointer) ? pointer : pointer - 1;
    for (auto& [start, each] : by_start_.overlapping(lowest, pointer + kMargin + 1))
      found = Range{found ? found->start : start, start + each.size};
    return found;
  }

  // Returns how many pages they lie in, or a few more.
  uint64_t page_count() const {
    std::lock_guard lock(mutex_);
    if (is_count_stale_) {
      uint64_t last = 0;
      pages_ = 0;
      for (auto& [start, each] : by_start_) {
        uint64_t end = ((start + each.size - 1) >> kPageBits) + 1;
        pages_ += end - std::max(last, start >> kPageBits);
        last = end;
      }
    }
    is_count_stale_ = false;
    return pages_;
  }

 private:
  mutable std::mutex mutex_;
  mutable instrument::AddressMap<Allocation> by_start_;
  mutable uint64_t pages_ = 0;
  mutable bool is_count_stale_ = false;
};

// Returns the size of an allocation that uninstrumented code made, as far as the driver knows it.
inline uint64_t foreign_size(uint64_t pointer) {
  static auto* get_range =
      instrument::driver_function<decltype(cuMemGetAddressRange)>("cuMemGetAddressRange");
  CUdeviceptr start = 0;
  size_t size = 0;
  return get_range && !get_range(&start, &size, pointer) ? size + kPageBytes : 0;
}

}  // namespace races
