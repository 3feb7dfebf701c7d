// The allocations and variables that are tracked, by address.
#pragma once

#include <instrument/address_map.h>

#include <cstring>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "protocol.h"

namespace initcheck {

// An allocation or a variable.
struct Object {
  uint64_t start, size;
  Owner owner;
  int device;           // the number of its context, which for a primary one is the device's
  uint64_t serial = 0;  // tells it from a later object at the same address
  std::string name = "";
  bool is_exposed = false;  // to a kernel that we cannot see into

  bool holds(uint64_t address, uint64_t bytes) const {
    return address - start < size && bytes <= size - (address - start);
  }
};

// The live objects, and those freed lately. No method waits for the device, so the thread that
// takes its messages may call them.
class Objects {
 public:
  void add(Object object) {
    std::lock_guard lock(mutex_);
    object.serial = ++last_serial_;
    live_.insert(std::move(object));
  }

  // Adds a piece of an object that a framework has handed out. It serves only to explain faults.
  void add_tensor(Object tensor) {
    std::lock_guard lock(mutex_);
    tensors_.insert(std::move(tensor), [&](const Object& stale) { remember(stale); });
  }

  // Returns the last one that has any of these bytes.
  std::optional<Object> overlapping(uint64_t address, uint64_t size) const {
    std::lock_guard lock(mutex_);
    auto found = live_.overlapping(address, address + size);
    if (found.empty()) return {};
    return std::prev(found.last)->second;
  }

  // Notes the objects that some bytes may point to.
  void expose(const char* bytes, size_t size) {
    std::lock_guard lock(mutex_);
    for (uint64_t pointer; size >= sizeof pointer;
         bytes += sizeof pointer, size -= sizeof pointer) {
      memcpy(&pointer, bytes, sizeof pointer);
      for (auto* objects : {&live_, &tensors_})
        if (Object* found = objects->holding(pointer)) found->is_exposed = true;
    }
  }

  // Removes an object. Returns false if it was gone already.
  bool remove(const Object& object) {
    std::lock_guard lock(mutex_);
    const Object* found = live_.starting_at(object.start);
    if (!found || found->serial != object.serial) return false;
    remember(*found);
    live_.erase(object.start);
    return true;
  }

  void remove_all_on(int device) {
    std::lock_guard lock(mutex_);
    live_.erase_if([&](const Object& each) { return each.device == device; });
  }

  // Returns the object that a fault lies in. A fault may arrive after its object was freed.
  std::optional<Object> blame(uint64_t address, Owner owner) const {
    std::lock_guard lock(mutex_);
    for (auto* objects : {&tensors_, &live_})
      if (const Object* found = objects->holding(address); found && found->owner == owner)
        return *found;
    for (const Object& object : freed_)
      if (object.owner == owner && object.holds(address, 1)) return object;
    return {};
  }

 private:
  void remember(const Object& freed) {
    freed_.push_front(freed);
    if (freed_.size() > kRemembered) freed_.pop_back();
  }

  static constexpr size_t kRemembered = 4096;
  mutable std::mutex mutex_;
  mutable instrument::AddressMap<Object> live_, tensors_;
  std::deque<Object> freed_;
  uint64_t last_serial_ = 0;
};

}  // namespace initcheck
