// Follows texture and surface objects, and tells kernels which of them must not be used.
#pragma once

#include <deque>
#include <mutex>

#include "copies.h"

namespace memcheck {

using instrument::TextureChange;

// The objects that we saw made. One is dead once it is destroyed, or what it lies over is freed.
class Textures {
 public:
  // `memory` is the start of the allocation that it lies over, if any.
  void created(const TextureChange& change, const void* memory) {
    Object made{change.array ? change.array : memory, !!change.array, change.site};
    std::lock_guard lock(mutex_);
    if (auto level = mipmaps_.find(change.array); level != mipmaps_.end())
      made.mipmap = level->second;
    Context& own = contexts_[current_context()];
    own.has_changed |= std::exchange(own.objects[key_of(change)], made).is_dead();
    is_in_use_ = true;
  }

  // Returns whether CUDA is not to destroy it yet. Its handle is held back from reuse, as the next
  // object would otherwise hide a use of this one, or be taken for it.
  bool destroyed(const TextureChange& change) {
    instrument::receive_messages();  // faults are explained while their object is known
    std::unique_lock lock(mutex_);
    Context& own = contexts_[current_context()];
    auto found = own.objects.find(key_of(change));
    if (found == own.objects.end()) return false;
    Object& object = found->second;
    if (object.is_destroyed) {
      instrument::report(about(object, "double-free", change.site,
                               name_of(found->first) + " was destroyed already"));
      return true;
    }
    if (!object.is_freed) own.has_changed = true, object.ended_at = change.site;
    object.is_destroyed = true;
    own.held.push_back(found->first);
    if (own.held.size() > kMostHeld) {
      uint64_t oldest = own.held.front();
      own.held.pop_front(), own.objects.erase(oldest), own.has_changed = true;
      lock.unlock();
      (oldest & kSurface ? cudaDestroySurfaceObject : cudaDestroyTextureObject)(oldest & ~kSurface);
    }
    return true;
  }

  void got_level(const TextureChange& change) {
    std::lock_guard lock(mutex_);
    mipmaps_[change.array] = change.address;
  }

  // Takes an allocation's start, or an array.
  void freed(const void* resource, unsigned site) {
    std::lock_guard lock(mutex_);
    instrument::erase_where(mipmaps_, [&](auto& each) { return each.second == resource; });
    for (auto& [number, own] : contexts_)
      for (auto& [key, each] : own.objects)
        if (!each.is_dead() && (each.resource == resource || each.mipmap == resource))
          each.is_freed = own.has_changed = true, each.ended_at = site;
  }

  bool is_in_use() const { return is_in_use_; }

  // Brings the device's table up to date. A program may destroy an object while a kernel that uses
  // it is still to run, so earlier launches are waited for. The caller must hold no lock.
  void before_launch(const Event& launch) {
    std::vector<instrument::Module*> modules = users_in(launch);
    if (modules.empty()) return;
    std::lock_guard one_at_a_time(updating_);
    std::unique_lock lock(mutex_);
    Context& own = contexts_[current_context()];
    if (std::exchange(own.has_changed, false)) {
      std::vector<uint64_t> slots = hash_dead(own);
      instrument::PendingWork readers = std::exchange(own.readers, {});
      lock.unlock();
      if (!std::move(readers).await(kLongestWait)) {
        instrument::mark_incomplete(
            "a texture or surface ended while an earlier kernel ran on, so memcheck lost track");
        slots.clear();
      }
      upload(own, slots);
    }
    DeadObjects dead{own.table, uint64_t(current_context())};
    for (instrument::Module* each : modules)
      if (std::exchange(own.shown[each], dead.table) != dead.table)
        each->set("__memcheck_dead_objects", &dead, sizeof dead);
  }

  void after_launch(const Event& launch) {
    if (users_in(launch).empty()) return;
    std::lock_guard lock(mutex_);
    contexts_[current_context()].readers.add(launch.stream);
  }

  instrument::Finding explain(const Fault& fault, unsigned site) {
    std::lock_guard lock(mutex_);
    auto& objects = contexts_[int(fault.offset)].objects;
    auto found = objects.find(fault.address);
    Object object = found == objects.end() ? Object{} : found->second;
    const char* end = !object.is_freed       ? ", which was destroyed"
                      : object.is_over_array ? ", whose array was freed"
                                             : ", whose memory was freed";
    return about(object, "use-after-free", site,
                 kind_of(fault) + by_thread(fault) + " uses " + name_of(fault.address) + end);
  }

  void unbind(instrument::Module& module) {
    std::lock_guard one_at_a_time(updating_);
    std::lock_guard lock(mutex_);
    for (auto& [number, own] : contexts_) own.shown.erase(&module);
  }

  void forget_context(int number) {
    std::lock_guard one_at_a_time(updating_);
    std::lock_guard lock(mutex_);
    contexts_.erase(number);
  }

 private:
  static constexpr size_t kMostHeld = 1024;
  static constexpr std::chrono::seconds kLongestWait{10};

  struct Object {
    const void* resource = nullptr;
    bool is_over_array = false;
    unsigned created_at = instrument::kNoSite, ended_at = instrument::kNoSite;
    const void* mipmap = nullptr;  // of which its array is a level
    bool is_freed = false, is_destroyed = false;
    bool is_dead() const { return is_freed || is_destroyed; }
  };

  struct Context {
    std::map<uint64_t, Object> objects;
    std::deque<uint64_t> held;
    bool has_changed = false;
    instrument::PendingWork readers;
    // `updating_` guards the rest.
    uint64_t* slots = nullptr;
    size_t capacity = 0;
    uint64_t table = 0;
    std::map<instrument::Module*, uint64_t> shown;
  };

  static uint64_t key_of(const TextureChange& change) {
    return object_key(change.handle, change.is_surface);
  }

  static std::string name_of(uint64_t key) {
    return key & kSurface ? "a surface object" : "a texture object";
  }

  static instrument::Finding about(const Object& object, const char* kind, unsigned site,
                                   const std::string& message) {
    instrument::Finding made = finding(kind, site, message);
    if (object.created_at != instrument::kNoSite)
      made.related.emplace_back("created", object.created_at);
    if (object.ended_at != instrument::kNoSite)
      made.related.emplace_back(object.is_freed ? "freed" : "destroyed", object.ended_at);
    return made;
  }

  // Returns the modules with textures or surfaces whose code a launch runs now.
  std::vector<instrument::Module*> users_in(const Event& launch) const {
    std::vector<instrument::Module*> modules;
    if (!is_in_use_) return modules;
    auto add = [&](const Event& each) {
      if (each.module && each.module->data("memcheck")["uses_textures"].number)
        modules.push_back(each.module);
    };
    add(launch);
    if (launch.nodes) std::for_each(launch.nodes->begin(), launch.nodes->end(), add);
    if (!modules.empty() && is_capturing(launch.stream)) modules.clear();
    return modules;
  }

  // Returns the slots of a table that is at most a quarter full, or none if no object is dead.
  static std::vector<uint64_t> hash_dead(const Context& own) {
    std::vector<uint64_t> keys;
    for (auto& [key, each] : own.objects)
      if (each.is_dead()) keys.push_back(key);
    size_t size = std::max<size_t>(own.capacity, 256);
    while (size < 4 * keys.size()) size *= 2;
    std::vector<uint64_t> slots(keys.empty() ? 0 : size);
    for (uint64_t key : keys) {
      size_t at = first_slot(key);
      while (slots[at % size]) ++at;
      slots[at % size] = key;
    }
    return slots;
  }

  static void upload(Context& own, const std::vector<uint64_t>& slots) {
    own.table = 0;
    if (slots.size() > own.capacity) {  // the old one stays, since freeing it would wait
      own.slots = instrument::allocate_state<uint64_t>(slots.size());
      own.capacity = own.slots ? slots.size() : 0;
    }
    if (slots.empty() || !own.slots) return;
    instrument::copy_state(own.slots, slots.data(), slots.size() * sizeof(uint64_t));
    own.table = uint64_t(own.slots) << kSizeBits | __builtin_ctzll(slots.size());
  }

  std::mutex updating_, mutex_;  // taken in this order
  std::atomic<bool> is_in_use_{false};
  std::map<int, Context> contexts_;
  std::map<const void*, const void*> mipmaps_;  // by level
};

}  // namespace memcheck
