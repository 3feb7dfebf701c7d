// The program's allocations, each with a row of traffic counters.
#pragma once

#include <instrument/address_map.h>
#include <instrument/device_state.h>

#include <map>

#include "protocol.h"

namespace profile {

// The kind of memory that a row counts. report.py names these in the same order.
enum class Origin : unsigned { device, managed, pinned, registered, variable, unknown };

// The live allocations, and the rows in which their traffic is counted.
class Allocations {
 public:
  struct Row {
    Origin origin;
    unsigned site;
    uint64_t number, pieces, size;  // the number of its first piece
    std::string name;
  };
  static constexpr size_t kMostLive = 1 << 16;

  void add(const void* address, size_t size, Origin origin, unsigned site, std::string name = "") {
    unsigned row = size ? choose_row(origin, site, std::move(name)) : 0;
    count_ += origin != Origin::variable;
    if (!size) return;
    if (row) ++rows_[row].pieces, rows_[row].size += size;
    live_.insert({reinterpret_cast<uint64_t>(address), size, row});
    ++version_;
  }

  // Adds a variable, which any number of modules may list.
  void add_variable(const void* address, const instrument::Module::Variable& variable,
                    unsigned site) {
    const Live* known = live_.starting_at(reinterpret_cast<uint64_t>(address));
    if (!known || known->size != variable.size ||
        (known->row && rows_[known->row].name != variable.name))
      add(address, variable.size, Origin::variable, site, variable.name);
  }

  // Counts an array under its parameter's name, for all the launches of a module.
  void add_array(const instrument::Array& array, const instrument::Module& module) {
    auto [entry, is_new] = by_name_.try_emplace({&module, array.name});
    if (is_new)
      entry->second = choose_row(Origin::variable, module.first_device_site(), array.name);
    if (unsigned row = entry->second) rows_[row].size = std::max(rows_[row].size, array.size);
    live_.insert({array.start, array.size, entry->second});
    ++version_;
  }

  void forget(const instrument::Module& module) {
    auto is_own = [&](unsigned row) { return module.has_site(rows_[row].site); };
    live_.erase_if([&](const Live& each) { return is_own(each.row); });
    instrument::erase_where(by_name_, [&](auto& each) { return each.first.first == &module; });
    for (unsigned row = 1; row < rows_.size(); ++row)
      if (is_own(row)) rows_[row] = rows_[0], vacant_.push_back(row);
    ++version_;
  }

  // Forgets an allocation. The device's copy may stay as it is until the addresses are used again.
  void remove(const void* address) { live_.erase(reinterpret_cast<uint64_t>(address)); }

  std::vector<Range> ranges() {
    std::vector<Range> all = {{0, 0}};
    for (auto [start, each] : live_)
      if (all.size() < kMostLive) all.push_back({start, each.size << Range::kRowBits | each.row});
    return all;
  }

  const std::vector<Row>& rows() const { return rows_; }
  uint64_t version() const { return version_; }

 private:
  struct Live {
    uint64_t start, size;
    unsigned row;
  };

  // Gives a new allocation its row. Once half the rows are taken, all the later allocations of a
  // line share one.
  unsigned choose_row(Origin origin, unsigned site, std::string name) {
    bool is_shared = rows_.size() >= kTrafficRows / 2 && origin != Origin::variable;
    if (is_shared && by_site_.count(site)) return by_site_[site];
    if (!vacant_.empty()) {
      unsigned row = vacant_.back();
      vacant_.pop_back();
      rows_[row] = {origin, site, count_, 0, 0, std::move(name)};
      return row;
    }
    if (rows_.size() == kTrafficRows) return 0;
    if (is_shared) by_site_[site] = rows_.size();
    rows_.push_back({origin, site, count_, 0, 0, std::move(name)});
    return rows_.size() - 1;
  }

  std::vector<Row> rows_ = {{Origin::unknown, instrument::kNoSite, 0, 0, 0, ""}};
  std::map<unsigned, unsigned> by_site_;
  std::map<std::pair<const instrument::Module*, std::string>, unsigned> by_name_;
  std::vector<unsigned> vacant_;
  instrument::AddressMap<Live> live_;
  uint64_t version_ = 1, count_ = 0;
};

}  // namespace profile
