// The allocations and variables that are tracked, by address.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "protocol.h"

namespace initcheck {

struct Object {
  uint64_t address, size;
  Owner owner;
  int device;           // the number of its context, which for a primary one is the device's
  uint64_t serial = 0;  // tells it from a later object at the same address
  std::string name = "";

  bool holds(uint64_t start, uint64_t bytes) const {
    return start - address < size && bytes <= size - (start - address);
  }
};

// No method waits for the device, so the thread that takes its messages may call them.
class Objects {
 public:
  void add(Object object) {
    std::lock_guard lock(mutex_);
    object.serial = ++last_serial_;
    live_[object.address] = std::move(object);
  }

  std::optional<Object> overlapping(uint64_t address, uint64_t size) const {
    std::lock_guard lock(mutex_);
    auto after = live_.lower_bound(address + size);
    if (after == live_.begin()) return {};
    const Object& last = std::prev(after)->second;
    return last.address + last.size > address ? std::optional(last) : std::nullopt;
  }

  // False if it was gone already.
  bool remove(const Object& object) {
    std::lock_guard lock(mutex_);
    auto found = live_.find(object.address);
    if (found == live_.end() || found->second.serial != object.serial) return false;
    live_.erase(found);
    freed_.push_front(object);
    if (freed_.size() > kRemembered) freed_.pop_back();
    return true;
  }

  void remove_all_on(int device) {
    std::lock_guard lock(mutex_);
    for (auto next = live_.begin(); next != live_.end();)
      next = next->second.device == device ? live_.erase(next) : std::next(next);
  }

  // A fault may arrive after its object was freed.
  std::optional<Object> blame(uint64_t address, Owner owner) const {
    if (auto live = overlapping(address, 1); live && live->owner == owner) return live;
    std::lock_guard lock(mutex_);
    for (const Object& object : freed_)
      if (object.owner == owner && object.holds(address, 1)) return object;
    return {};
  }

 private:
  static constexpr size_t kRemembered = 4096;
  mutable std::mutex mutex_;
  std::map<uint64_t, Object> live_;
  std::deque<Object> freed_;
  uint64_t last_serial_ = 0;
};

}  // namespace initcheck
