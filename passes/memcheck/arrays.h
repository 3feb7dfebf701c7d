// The arrays that Python passes to launches, whose extents are exact even within a pool.
#pragma once

#include <instrument/arrays.h>

#include <optional>

#include "allocations.h"
#include "driver.h"

namespace memcheck {

// The arrays of recent launches: their names, and which of them are in the table of allocations.
class Arrays {
 public:
  // Finds an array by its place among the arguments, since two views of different lengths may start
  // alike.
  static const instrument::Array* passed_as(const instrument::Event& launch, const void* place) {
    for (const instrument::Array& each : *launch.arrays)
      if (each.passed_at == place) return &each;
    return nullptr;
  }

  // Keeps the names of a launch's arrays. A fault may arrive many launches later, and still needs
  // its array's name.
  void remember(const instrument::Event& launch) {
    if (names_.size() > kMostRemembered) names_.clear();
    for (const instrument::Array& each : *launch.arrays) {
      auto& [may_fault, name] = names_[{each.start, each.size, hash(launch.kernel)}];
      name = std::exchange(may_fault, !each.is_copy) && name != each.name ? "" : each.name;
    }
  }

  std::optional<Allocation> find(uint64_t start, uint64_t size, const std::string& kernel) const {
    auto found = names_.lower_bound({start, size, 0});
    if (found == names_.end() || std::get<0>(found->first) != start ||
        std::get<1>(found->first) != size)
      return {};
    found = names_.find({start, size, hash(kernel)});
    return as_allocation({start, size, found == names_.end() ? "" : found->second.second.c_str()});
  }

  bool would_change_table(const instrument::Event& launch) const {
    return in_table_.would_change(*launch.arrays);
  }

  void put_in_table(const std::vector<instrument::Array>& arrays, Allocations& allocations) {
    in_table_.replace(
        arrays,
        [&](const instrument::Array& each) {
          Allocation* known = allocations.starting_at(each.start);
          if (known && known->owner == Owner::array)
            allocations.erase_range(known->start, known->end());
        },
        [&](const instrument::Array& each) { allocations.add(as_allocation(each)); });
  }

 private:
  static constexpr size_t kMostRemembered = 1 << 12;

  static size_t hash(std::string_view text) { return std::hash<std::string_view>()(text); }

  static Allocation as_allocation(const instrument::Array& array) {
    Allocation made;
    made.start = array.start, made.size = array.size, made.name = array.name;
    made.owner = Owner::array, made.context = current_context();
    return made;
  }

  std::map<std::tuple<uint64_t, uint64_t, size_t>, std::pair<bool, std::string>> names_;
  instrument::LatestArrays in_table_;
};

}  // namespace memcheck
