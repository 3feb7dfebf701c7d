#include "addresses.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "settings.h"

namespace instrument::cpu {
namespace {

constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
// Linux puts programs and mappings elsewhere, even with an unlimited stack, which has it map
// downwards from 0x15 << 40, or upwards from 0x2a << 40.
constexpr uintptr_t kQuietStart = uintptr_t{0x17} << 40, kQuietEnd = uintptr_t{0x29} << 40;
constexpr size_t kRegionBytes = size_t{1} << 40, kSpacingBytes = 2 << 20;

bool map_at(char* start, size_t bytes, int protection) {
  void* mapping = mmap(start, bytes, protection, kAnonymous, -1, 0);
  if (mapping != start && mapping != MAP_FAILED) munmap(mapping, bytes);
  return mapping == start;
}

// Takes addresses where the system puts nothing, or returns null if none are left. A mapped first
// page keeps other copies of this runtime out of a region.
char* take_quiet_addresses(size_t bytes) {
  static std::mutex mutex;
  static uintptr_t next = kQuietStart, end = kQuietStart;
  std::lock_guard lock(mutex);
  bytes = round_up(bytes, kSpacingBytes);
  while (bytes > end - next) {
    if (end == kQuietEnd) return nullptr;
    bool is_ours = map_at(reinterpret_cast<char*>(end), 1, PROT_NONE);
    next = end + (is_ours ? kSpacingBytes : kRegionBytes);
    end += kRegionBytes;
  }
  next += bytes;
  return reinterpret_cast<char*>(next - bytes);
}

bool is_quiet(const char* address) {
  auto number = reinterpret_cast<uintptr_t>(address);
  return address_limit() && number >= kQuietStart && number < kQuietEnd;
}

}  // namespace

size_t address_limit() {
  static const size_t bytes = [] {
    rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur == RLIM_INFINITY ? 0 : limit.rlim_cur;
  }();
  return bytes;
}

void out_of_addresses(size_t bytes, const char* purpose) {
  fprintf(stderr, "instrument: the CPU device cannot map %zu MiB for %s: %m\n",
          round_up(bytes, 1 << 20) >> 20, purpose);
  if (address_limit())
    fprintf(stderr, "  to mend it: raise `ulimit -v`, which allows %zu MiB\n",
            address_limit() >> 20);
  abort();
}

char* reserve_addresses(size_t bytes, const char* purpose) {
  void* start = mmap(nullptr, bytes, PROT_NONE, kAnonymous, -1, 0);
  if (start == MAP_FAILED) out_of_addresses(bytes, purpose);
  return static_cast<char*>(start);
}

char* reserve_sparse(size_t bytes, const char* purpose) {
  char* start = address_limit() && bytes < kRegionBytes / 2 ? take_quiet_addresses(bytes) : nullptr;
  return start ? start : reserve_addresses(bytes, purpose);
}

bool commit(char* start, size_t bytes) {
  constexpr int kOpen = PROT_READ | PROT_WRITE;
  return is_quiet(start) ? map_at(start, bytes, kOpen) : mprotect(start, bytes, kOpen) == 0;
}

void decommit(char* start, size_t bytes) {
  if (is_quiet(start))
    munmap(start, bytes);
  else
    mmap(start, bytes, PROT_NONE, kAnonymous | MAP_FIXED, -1, 0);
}

}  // namespace instrument::cpu
