// Decides how far from the others each allocation lies.
#pragma once

#include <mutex>

#include "guard_region.h"

namespace memcheck {

constexpr uint64_t kSmall = kGranule / 2;  // CUDA packs these into granules
// Objects that take less than this lie so close that a stray pointer often hits the start of one.
constexpr uint64_t kPacked = 64 << 10;

// The space that was put around one allocation. Its share of the budgets returns when the last copy
// dies.
struct Placement {
  std::shared_ptr<GuardRegion> guard_region;
  std::shared_ptr<void> share;
};

// Gives allocations guard regions or padding, within budgets for the whole process.
class Placer {
 public:
  using Allocate = instrument::Observer::Allocate;

  // Has an allocation made, as far from others as budgets allow. A large allocation has its
  // granules to itself, and so is set apart at no cost. A small one must be padded to a granule
  // first, and past the budget for that gets what padding there is.
  cudaError_t place(const instrument::Event& event, const Allocate& allocate, Placement& placed) {
    uint64_t size = event.size;
    if (!size || size >> 48) return allocate(0);
    if (event.is_asynchronous && is_capturing(event.stream)) return allocate(kMargin);
    std::lock_guard lock(mutex_);
    bool is_small = size <= kSmall, is_managed = event.memory == instrument::Memory::managed;
    // A GPU's pools choose their own addresses.
    bool may_be_apart = !event.is_asynchronous || (!is_small && instrument::is_cpu_device());
    if (is_small && may_be_apart) {
      may_be_apart = small_so_far_ < kMostSmall && Reservation::spare() >= 64 * kGranule &&
                     event.memory != instrument::Memory::pinned &&
                     (placed.share = take(granules_, kGranule, granule_budget()));
      small_so_far_ += may_be_apart;
    }
    if (!may_be_apart) {
      // Irregular, so that no whole number of sizes leads from one's start to another's.
      uint64_t wide = std::max(16 * size, kPacked) + 2 * kMargin * (1 + padded_so_far_++ % 7);
      bool is_wide = is_small && (placed.share = take(padding_, wide, kPaddingBudget));
      return allocate(is_wide ? wide : kMargin);
    }
    // Managed memory has chunks of its own, whose rest cannot be reserved; but untouched, it is
    // free.
    uint64_t whole = round_up(size, is_managed && is_paged_on_demand() ? kChunk : kGranule);
    cudaError_t status = cudaSuccess;
    placed.guard_region = GuardRegion::around(whole, is_managed, [&] {
      return (status = allocate(whole - size)) ? 0 : uint64_t(event.address);
    });
    return status;
  }

 private:
  // To allocate and free a granule takes far longer than a piece of one, so this ends.
  static constexpr unsigned kMostSmall = 1024;
  static constexpr uint64_t kPaddingBudget = 32 << 20;

  static uint64_t granule_budget() {
    static const uint64_t bytes = [] {
      size_t free = 0, total = 0;
      instrument::OutsideCapture outside;
      cudaMemGetInfo(&free, &total);
      return std::min<uint64_t>(total / 128, 256 << 20);
    }();
    return bytes;
  }

  static bool is_paged_on_demand() {
    return instrument::device_attribute(cudaDevAttrConcurrentManagedAccess) &&
           !instrument::is_cpu_device();
  }

  static std::shared_ptr<void> take(std::atomic<uint64_t>& used, uint64_t amount, uint64_t budget) {
    if (used + amount > budget) return nullptr;
    used += amount;
    return {&used, [amount](std::atomic<uint64_t>* from) { *from -= amount; }};
  }

  std::mutex mutex_;
  std::atomic<uint64_t> granules_{0}, padding_{0};
  unsigned small_so_far_ = 0, padded_so_far_ = 0;
};

}  // namespace memcheck
