#include "settings.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "addresses.h"

namespace instrument::cpu {
namespace {

std::optional<uint64_t> read_number(const char* name, uint64_t lowest, uint64_t highest) {
  const char* text = getenv(name);
  if (!text || !*text) return std::nullopt;
  char* end;
  errno = 0;
  uint64_t value = strtoull(text, &end, 10);
  if (*text >= '0' && *text <= '9' && !*end && !errno && value >= lowest && value <= highest)
    return value;
  fprintf(stderr, "instrument: %s=%s: expected a whole number from %" PRIu64 " to %" PRIu64 "\n",
          name, text, lowest, highest);
  _Exit(2);
}

uint32_t usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return 1;
  return std::min<uint32_t>(CPU_COUNT(&cores), kMaxWorkers / 2);
}

Settings read_settings() {
  Settings read;
  auto seed = read_number("INSTRUMENT_CPU_SEED", 0, UINT64_MAX);
  read.seed = seed.value_or(0);
  // Whoever gives a seed wants the same run again, which only one OS thread can promise.
  read.threads =
      read_number("INSTRUMENT_CPU_THREADS", 1, kMaxWorkers / 2).value_or(seed ? 1 : usable_cores());
  read.memory_bytes = size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  if (size_t limit = address_limit()) {
    // Half is for device memory. The rest is for the host, and for stacks: up to 0.7 GiB a block.
    constexpr size_t kBytesForEachThread = size_t{2} << 30;
    read.memory_bytes = std::min(read.memory_bytes, limit / 2);
    read.threads = std::clamp<size_t>(limit / kBytesForEachThread, 1, read.threads);
  }
  read.multiprocessors = read_number("INSTRUMENT_CPU_MULTIPROCESSORS", 1, kMaxWorkers)
                             .value_or(std::max(16u, read.threads));
  read.threads = std::min(read.threads, read.multiprocessors);
  read.deadlock_ms = read_number("INSTRUMENT_CPU_DEADLOCK_MS", 1, UINT32_MAX).value_or(2000);
  return read;
}

}  // namespace

const Settings& settings() {
  static const Settings current = read_settings();
  return current;
}

}  // namespace instrument::cpu
