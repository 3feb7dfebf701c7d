// The host's side of the page table that leads from an address to its shadow.
#pragma once

#include <instrument/device_state.h>

#include <algorithm>
#include <map>
#include <set>

#include "protocol.h"

namespace initcheck {

using instrument::allocate_zeroed;

// A two-level table on the device, whose pages are counted by the objects that lie in them.
class PageTable {
 public:
  explicit PageTable(Page*** root) : root_(root) {}

  // Gives some bytes a shadow. Returns false if there is no memory for the shadow.
  bool retain(uint64_t address, uint64_t size) {
    uint64_t first = address >> kPageBits, last = (address + size - 1) >> kPageBits;
    if (last >> 2 * kLevelBits) return false;
    size_t missing = 0;
    for (uint64_t number = first; number <= last; ++number) {
      Entry& entry = entries_[number];
      ++entry.users, idle_.erase(number);
      missing += !entry.page;
    }
    if (!missing || (find_spare_pages(missing) && map(first, last))) return true;
    release(address, size);
    return false;
  }

  // Undoes a `retain`. The pages stay in the table until they are needed elsewhere, since addresses
  // are soon reused.
  void release(uint64_t address, uint64_t size) {
    for (uint64_t number = address >> kPageBits; number << kPageBits < address + size; ++number) {
      Entry& entry = entries_[number];
      if (--entry.users || entry.is_permanent) continue;
      if (entry.page)
        idle_.insert(number);
      else
        entries_.erase(number);
    }
  }

  // Keeps the shadow for good, for memory that work in a stream or a graph may use after the host
  // has freed it.
  void make_permanent(uint64_t address, uint64_t size) {
    for (uint64_t number = address >> kPageBits; number << kPageBits < address + size; ++number)
      entries_[number].is_permanent = true;
  }

 private:
  struct Entry {
    Page* page = nullptr;
    size_t users = 0;
    bool is_permanent = false;
  };

  bool find_spare_pages(size_t count) {
    while (spare_.size() < count && !idle_.empty()) {
      uint64_t number = idle_.extract(idle_.begin()).value();
      spare_.push_back(entries_.extract(number).mapped().page);
      if (!store(number, {nullptr})) return false;
    }
    if (spare_.size() >= count) return true;
    constexpr size_t kFewest = 7;  // these fill the 2 MB that a GPU maps at a time
    size_t fresh = std::max(count - spare_.size(), kFewest);
    Page* pages = allocate_zeroed<Page>(fresh);
    while (pages && fresh) spare_.push_back(pages + --fresh);
    return pages;
  }

  bool map(uint64_t first, uint64_t last) {
    for (uint64_t start = first; start <= last;) {
      std::vector<Page*> run;
      do {
        Page*& page = entries_[start + run.size()].page;
        if (!page) page = spare_.back(), spare_.pop_back();
        run.push_back(page);
      } while (start + run.size() <= last && (start + run.size()) % kLevelEntries);
      if (!store(start, run)) return false;
      start += run.size();
    }
    return true;
  }

  // Writes a run of entries to the device. It must lie within one level.
  bool store(uint64_t first, const std::vector<Page*>& run) {
    Page**& level = levels_[first >> kLevelBits];
    if (!level) {
      level = allocate_zeroed<Page*>(kLevelEntries);
      if (!level || !instrument::copy_now(root_ + (first >> kLevelBits), &level, sizeof level))
        return false;
    }
    return instrument::copy_now(level + first % kLevelEntries, run.data(),
                                run.size() * sizeof(Page*));
  }

  Page*** root_;
  std::map<uint64_t, Page**> levels_;
  std::map<uint64_t, Entry> entries_;
  std::set<uint64_t> idle_;
  std::vector<Page*> spare_;
};

}  // namespace initcheck
