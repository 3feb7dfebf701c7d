// Hands out pieces of one reserved range of addresses, packed as the GPU packs its allocations.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <vector>

namespace instrument::cpu {

// An allocator of device memory, which is not thread-safe. A 2 MiB page is accessible only while a
// piece lies in it, so a wild access faults about where it would on a GPU.
class Heap {
 public:
  Heap(size_t capacity, size_t granule);
  Heap(const Heap&) = delete;
  ~Heap();

  char* allocate(size_t bytes, size_t alignment = 1);  // null when full
  void release(char* piece, size_t bytes);
  // Moves a piece's pages, at their addresses, into a file that other processes can map. Returns
  // the file's descriptor, or -1. Nothing may write to the heap meanwhile.
  int share(const char* piece, size_t bytes);
  size_t offset_of(const char* piece) const { return piece - base_; }
  size_t free_bytes() const { return capacity_ - used_; }

 private:
  void add_gap(size_t offset, size_t size);
  void remove_gap(size_t offset, size_t size);
  bool count_page_users(size_t offset, size_t size, int change);

  size_t capacity_, granule_, span_, used_ = 0;
  char *mapping_, *base_;
  std::map<size_t, size_t> gaps_;                     // size by offset
  std::set<std::pair<size_t, size_t>> gaps_by_size_;  // size and offset
  std::vector<uint32_t> page_users_;
  std::set<size_t> shared_pages_;
  int shared_file_ = -1;
};

}  // namespace instrument::cpu
