#include "heap.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "addresses.h"
#include "settings.h"

namespace instrument::cpu {
namespace {

constexpr size_t kPageBytes = 2 << 20;
constexpr size_t kGuardBytes = size_t{1} << 30;

}  // namespace

Heap::Heap(size_t capacity, size_t granule)
    : capacity_(capacity),
      granule_(granule),
      span_(round_up(2 * capacity, kPageBytes)),  // room for gaps
      mapping_(reserve_sparse(span_ + 2 * kGuardBytes, "device memory")),
      base_(reinterpret_cast<char*>(
          round_up(reinterpret_cast<uintptr_t>(mapping_) + kGuardBytes, kPageBytes))),
      page_users_(span_ / kPageBytes) {
  add_gap(0, span_);
}

Heap::~Heap() { munmap(mapping_, span_ + 2 * kGuardBytes); }

char* Heap::allocate(size_t bytes, size_t alignment) {
  if (bytes > free_bytes() || round_up(bytes, granule_) > free_bytes()) return nullptr;
  size_t size = round_up(bytes, granule_);
  alignment = std::max(alignment, size > kPageBytes / 2 ? kPageBytes : granule_);
  auto gap = gaps_by_size_.lower_bound({size, 0});
  if (gap != gaps_by_size_.end() && gap->second % alignment)
    gap = gaps_by_size_.lower_bound({size + alignment - granule_, 0});
  if (gap == gaps_by_size_.end()) return nullptr;

  auto [gap_size, gap_offset] = *gap;
  size_t offset = round_up(gap_offset, alignment);
  remove_gap(gap_offset, gap_size);
  add_gap(gap_offset, offset - gap_offset);
  add_gap(offset + size, gap_offset + gap_size - offset - size);
  used_ += size;
  if (count_page_users(offset, size, 1)) return base_ + offset;
  release(base_ + offset, bytes);
  return nullptr;
}

void Heap::release(char* piece, size_t bytes) {
  size_t begin = piece - base_, end = begin + round_up(bytes, granule_);
  used_ -= end - begin;
  count_page_users(begin, end - begin, -1);
  if (auto after = gaps_.find(end); after != gaps_.end()) {
    end += after->second;
    remove_gap(after->first, after->second);
  }
  if (auto before = gaps_.lower_bound(begin);
      before != gaps_.begin() && (--before, before->first + before->second == begin)) {
    begin = before->first;
    remove_gap(before->first, before->second);
  }
  add_gap(begin, end - begin);
}

int Heap::share(const char* piece, size_t bytes) {
  if (shared_file_ < 0) shared_file_ = memfd_create("CUDA device memory", MFD_CLOEXEC);
  size_t end = offset_of(piece) + bytes;
  for (size_t page = offset_of(piece) / kPageBytes; page * kPageBytes < end; ++page) {
    size_t offset = page * kPageBytes;
    if (shared_pages_.count(page)) continue;
    if (pwrite(shared_file_, base_ + offset, kPageBytes, offset) != kPageBytes ||
        mmap(base_ + offset, kPageBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
             shared_file_, offset) == MAP_FAILED)
      return -1;
    shared_pages_.insert(page);
  }
  return shared_file_;
}

void Heap::add_gap(size_t offset, size_t size) {
  if (!size) return;
  gaps_.emplace(offset, size);
  gaps_by_size_.emplace(size, offset);
}

void Heap::remove_gap(size_t offset, size_t size) {
  gaps_.erase(offset);
  gaps_by_size_.erase({size, offset});
}

bool Heap::count_page_users(size_t offset, size_t size, int change) {
  // Only the pages at its two ends can hold other pieces, so those that change form one run.
  size_t first = 0, count = 0;
  for (size_t page = offset / kPageBytes; page * kPageBytes < offset + size; ++page)
    if ((page_users_[page] += change) == (change > 0) && !count++) first = page;
  if (!count) return true;
  char* start = base_ + first * kPageBytes;
  if (change < 0) {
    if (shared_file_ >= 0)
      fallocate(shared_file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, first * kPageBytes,
                count * kPageBytes);
    shared_pages_.erase(shared_pages_.lower_bound(first), shared_pages_.lower_bound(first + count));
    decommit(start, count * kPageBytes);
    return true;
  }
  if (!commit(start, count * kPageBytes)) return false;
  if (size > kPageBytes) madvise(start, count * kPageBytes, MADV_HUGEPAGE);
  return true;
}

}  // namespace instrument::cpu
