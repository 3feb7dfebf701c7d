// Keeps allocations far apart, and their addresses unused once they are freed.
//
// The allocations stay CUDA's own, so that IPC, peer access and unseen code work as ever. Only
// addresses are reserved, which costs no memory. The driver takes addresses from the system in
// chunks, and shares a chunk's rest with later allocations; so it is steered into a hole between
// two reservations, and that rest is then reserved from the driver. If it goes elsewhere, no harm
// is done.
#pragma once

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <deque>
#include <memory>

#include "driver.h"

// Gives the thread's next allocation on the CPU device a mapping of its own, there if it can.
extern "C" __attribute__((weak)) void __instrument_cpu_map_next_at(void* address);

namespace memcheck {

constexpr uint64_t kGranule = 1 << kGranuleBits, kChunk = 32 << 20;

// Addresses that nothing else can be given. It is empty if there were none to be had.
class Reservation {
 public:
  enum Source { system, driver };

  Reservation() = default;
  Reservation(Source source, uint64_t size, uint64_t hint = 0) : source_(source) {
    static auto* reserve = driver_function<decltype(cuMemAddressReserve)>("cuMemAddressReserve");
    if (source == system) {
      void* at = mmap(reinterpret_cast<void*>(hint), size, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (at != MAP_FAILED) start_ = uint64_t(at);
    } else if (CUdeviceptr at = 0; reserve && size && !reserve(&at, size, 0, hint, 0)) {
      start_ = at;
    }
    total += size_ = start_ ? size : 0;
  }
  Reservation(Reservation&& other) { *this = std::move(other); }
  Reservation& operator=(Reservation&& other) {
    release();
    source_ = other.source_;
    start_ = std::exchange(other.start_, 0), size_ = std::exchange(other.size_, 0);
    return *this;
  }
  ~Reservation() { release(); }

  static Reservation exactly(Source source, uint64_t start, uint64_t size) {
    std::vector<Reservation> misses;  // the driver first offers any place above the hint
    while (misses.size() < (source == driver ? 8 : 1)) {
      Reservation tried(source, size, start);
      if (tried.start_ == start || !tried.size_) return tried;
      misses.push_back(std::move(tried));
    }
    return {};
  }

  // Gives up its first bytes, if it is the system's.
  Reservation take(uint64_t size) {
    Reservation first;
    first.start_ = std::exchange(start_, start_ + size), first.size_ = size;
    size_ -= size;
    return first;
  }

  uint64_t start() const { return start_; }
  uint64_t end() const { return start_ + size_; }
  explicit operator bool() const { return size_; }

  static inline std::atomic<uint64_t> total{0};

  // Returns the most that may be reserved. Under `ulimit -v` reservations count as memory does, and
  // the program comes first.
  static uint64_t budget() {
    static const uint64_t bytes = [] {
      rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
      getrlimit(RLIMIT_AS, &limit);
      return std::min<uint64_t>(limit.rlim_cur / 8, kMostInAll);
    }();
    return bytes;
  }
  static bool is_limited() { return budget() < kMostInAll; }
  static uint64_t spare() { return budget() - std::min<uint64_t>(total, budget()); }

 private:
  static constexpr uint64_t kMostInAll = 8ull << 40;

  void release() {
    if (!size_) return;
    total -= size_;
    static auto* give_back = driver_function<decltype(cuMemAddressFree)>("cuMemAddressFree");
    source_ == system ? munmap(reinterpret_cast<void*>(start_), size_) : give_back(start_, size_);
  }

  Source source_ = system;
  uint64_t start_ = 0, size_ = 0;
};

// The reserved addresses around one allocation, and after it is freed its own too.
class GuardRegion {
 public:
  // Calls `allocate`, which gives the address of `size` bytes or 0. Null if they are not set apart.
  // One thread at a time may call it.
  template <class Allocate>
  static std::shared_ptr<GuardRegion> around(uint64_t size, bool is_managed, Allocate allocate) {
    // The driver asks for more than it needs, to align it, and so may the system.
    uint64_t asked = round_up(size, kChunk) + kChunk, hole = asked + 2 * kGranule;
    uint64_t gap = std::min(std::clamp(64 * size, kLeastGap, kMostGap), Reservation::spare() / 64);
    gap -= gap % kGranule;
    bool has_chunks = !instrument::is_cpu_device();
    if (instrument::OutsideCapture outside; has_chunks)
      cudaFree(nullptr);  // a context that is yet to be made would take the hole for itself
    if (gap && has_chunks && !is_managed) fill_open_chunks();
    auto made = std::make_shared<GuardRegion>();
    if (gap) made->above_ = Reservation(Reservation::system, gap + hole + gap);
    if (!made->above_) return allocate(), nullptr;
    made->below_ = made->above_.take(gap);
    uint64_t start = made->above_.take(hole).start();
    std::vector<Reservation> decoys;
    if (has_chunks)
      decoys = fill_other_holes(start, hole, asked, gap);
    else
      __instrument_cpu_map_next_at(reinterpret_cast<void*>(round_up(start, kGranule)));
    uint64_t address = allocate();
    if (!has_chunks) __instrument_cpu_map_next_at(nullptr);
    if (address - start >= hole) return nullptr;
    uint64_t end = round_up(address + std::max(size, driver_range(address).second), kGranule);
    if (has_chunks && end % kChunk)
      made->rest_of_chunk_ = Reservation::exactly(Reservation::driver, end, -end % kChunk);
    if (has_chunks) end = round_up(end, kChunk);
    made->before_ = Reservation::exactly(Reservation::system, start, address - start);
    made->after_ = Reservation::exactly(Reservation::system, end, start + hole - end);
    return made;
  }

  // Returns whether a pointer that is many times an allocation's size away from it is still in no
  // other.
  bool is_wide(uint64_t size) const { return below_.end() - below_.start() >= 8 * size; }
  bool holds(uint64_t address) const {
    for (const Reservation* each : {&below_, &before_, &rest_of_chunk_, &after_, &above_})
      if (each->start() <= address && address < each->end()) return true;
    return false;
  }

  // Reserves the allocation's own addresses, straight after it is freed.
  void retire(uint64_t start, uint64_t size) {
    rest_of_chunk_ = {};  // so the driver gives the whole chunk back
    if (Reservation::is_limited()) give_up();
    size = round_up(size, kGranule);
    if (start % kGranule || size > Reservation::budget() / 2) return;
    own_ = Reservation::exactly(Reservation::system, start, size);
    if (!own_) own_ = Reservation::exactly(Reservation::driver, start, size);
  }

  // Releases all the addresses, when the program needs them more than memcheck needs the gaps.
  void give_up() { *this = {}; }

 private:
  static constexpr uint64_t kLeastGap = 1ull << 30, kMostGap = 64ull << 30;

  // Fills the chunks that the driver opened for small allocations, or for other code.
  static void fill_open_chunks() {
    constexpr size_t kMostPlugs = 4096;
    static auto* plugs = new std::deque<Reservation>;
    for (size_t round = 0; round < kMostPlugs / 16; ++round) {
      Reservation next(Reservation::driver, kGranule);
      bool is_first = next.start() % kChunk == 0;
      if (!next || (is_first && Reservation(Reservation::driver, kGranule).start() == next.end()))
        return;  // it opened a new chunk
      plugs->push_back(std::move(next));
      if (plugs->size() > kMostPlugs) plugs->pop_front();
    }
  }

  // Steers the next mapping into our hole. The system gives the first hole that fits, so those that
  // come before ours are filled a while.
  static std::vector<Reservation> fill_other_holes(uint64_t start, uint64_t hole, uint64_t asked,
                                                   uint64_t gap) {
    std::vector<Reservation> decoys;
    for (int round = 0; round < 16; ++round) {
      Reservation probe(Reservation::system, asked);
      if (!probe || probe.start() - start < hole) break;
      decoys.push_back(std::move(probe));
      for (uint64_t size = gap; size > hole && size < Reservation::spare(); size /= 2)
        decoys.emplace_back(Reservation::system, round_up(size, kGranule));
    }
    return decoys;
  }

  Reservation below_, before_, own_, rest_of_chunk_, after_, above_;  // in order
};

}  // namespace memcheck
