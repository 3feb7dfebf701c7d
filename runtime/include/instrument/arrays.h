// Helps a tool enter a launch's arrays in its table of allocations, when Python makes the launch.
#pragma once

#include <algorithm>

#include "host.h"

namespace instrument {

// Sorts arrays by address. Those that overlap become one, with the name of the lowest.
inline std::vector<Array> without_overlaps(std::vector<Array> arrays) {
  std::stable_sort(arrays.begin(), arrays.end(),
                   [](Array a, Array b) { return a.start < b.start; });
  std::vector<Array> merged;
  for (const Array& next : arrays) {
    Array* last = merged.empty() ? nullptr : &merged.back();
    if (last && next.start < last->start + last->size)
      last->size = std::max(last->size, next.start + next.size - last->start);
    else if (next.size)
      merged.push_back(next);
  }
  return merged;
}

// The arrays of the latest launch. Nothing says when Python frees an array, so only these are known
// to exist.
class LatestArrays {
 public:
  // Calls `remove` for those that have gone, and then `add` for the new ones.
  template <class Remove, class Add>
  void replace(const std::vector<Array>& arrays, Remove remove, Add add) {
    std::vector<Array> earlier = std::exchange(latest_, without_overlaps(arrays));
    for (const Array& each : earlier)
      if (!holds(latest_, each)) remove(each);
    for (const Array& each : latest_)
      if (!holds(earlier, each)) add(each);
  }

  bool would_change(const std::vector<Array>& arrays) const {
    std::vector<Array> next = without_overlaps(arrays);
    return !std::equal(next.begin(), next.end(), latest_.begin(), latest_.end(), is_same);
  }

  // Names go with their module, so a tool must call this when any module is unbound.
  template <class Remove>
  void clear(Remove remove) {
    replace({}, remove, [](const Array&) {});
  }

 private:
  static bool is_same(const Array& a, const Array& b) {
    return a.start == b.start && a.size == b.size && a.name == b.name;
  }
  static bool holds(const std::vector<Array>& arrays, const Array& wanted) {
    return std::any_of(arrays.begin(), arrays.end(), [&](Array a) { return is_same(a, wanted); });
  }

  std::vector<Array> latest_;
};

}  // namespace instrument
