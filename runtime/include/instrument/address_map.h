// A map from ranges of addresses to what is known of them, such as a tool's table of allocations.
//
// A value holds its own range, as the members `start` and `size`, which must not change while it is
// in the map. Ranges are never empty and never overlap: inserting one evicts those that it
// overlaps, since their addresses have been handed out again. A pointer to a value lasts until that
// value leaves. The map is not thread-safe, and makes no CUDA call.
//
//   struct Allocation { uint64_t start, size; unsigned site; };
//   AddressMap<Allocation> live;
//   live.insert({uint64_t(event.address), event.size, event.site});
//   if (Allocation* found = live.holding(address)) blame(found->site);
//   for (auto& [start, each] : live.overlapping(first, first + bytes)) blame(each.site);
#pragma once

#include <cstdint>
#include <map>
#include <utility>

namespace instrument {

template <class Value>
class AddressMap {
 public:
  // Iterators give a start and a value, in the order of addresses.
  using Iterator = typename std::map<uint64_t, Value>::iterator;
  struct Span {
    Iterator first, last;

    Iterator begin() const { return first; }
    Iterator end() const { return last; }
    bool empty() const { return first == last; }
  };

  Iterator begin() { return by_start_.begin(); }
  Iterator end() { return by_start_.end(); }
  bool empty() const { return by_start_.empty(); }

  Iterator first_starting_after(uint64_t address) { return by_start_.upper_bound(address); }

  Iterator first_ending_after(uint64_t address) {
    Iterator next = first_starting_after(address);
    if (next == begin()) return next;
    Iterator previous = std::prev(next);
    return address - previous->first < previous->second.size ? previous : next;
  }

  // These two return null if there is no such range.
  Value* holding(uint64_t address) {
    Iterator at = first_ending_after(address);
    return at != end() && at->first <= address ? &at->second : nullptr;
  }
  Value* starting_at(uint64_t address) {
    Iterator at = by_start_.find(address);
    return at != end() ? &at->second : nullptr;
  }

  // Returns the ranges that end after `start`, and start before `limit`.
  Span overlapping(uint64_t start, uint64_t limit) {
    Iterator first = first_ending_after(start), last = first;
    while (last != end() && last->first < limit) ++last;
    return {first, last};
  }

  // Inserts a value, and returns it. `on_evict` is given each value that has to go, just before it
  // does.
  template <class OnEvict>
  Value& insert(Value value, OnEvict on_evict) {
    uint64_t start = uint64_t(value.start);
    Span stale = overlapping(start, start + value.size);
    for (auto& entry : stale) on_evict(entry.second);
    return by_start_.emplace_hint(erase(stale), start, std::move(value))->second;
  }
  Value& insert(Value value) {
    return insert(std::move(value), [](Value&) {});
  }

  // Returns whether a range started there.
  bool erase(uint64_t start) { return by_start_.erase(start); }
  Iterator erase(Span span) { return by_start_.erase(span.first, span.last); }

  template <class Test>
  void erase_if(Test test) {
    for (Iterator at = begin(); at != end();)
      at = test(at->second) ? by_start_.erase(at) : std::next(at);
  }

 private:
  std::map<uint64_t, Value> by_start_;
};

}  // namespace instrument
