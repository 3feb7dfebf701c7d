// Puts a race into words.
#pragma once

#include <sstream>

#include "allocations.h"

namespace races {

using instrument::coordinates;

// The sites that the pass recorded for one kernel.
struct KernelSites {
  const instrument::Json* common;  // of functions that are not inlined; they are numbered first
  const instrument::Json* own;
  unsigned first_site;

  size_t size() const { return common->items.size() + own->items.size(); }
  const instrument::Json& at(size_t number) const {
    size_t count = common->items.size();
    return number < count ? common->at(number) : own->at(number - count);
  }
};

// Writes a block, as a stamp numbers it, in the form "(3,1,0)".
inline std::string block_coordinates(const Race& race, uint64_t block) {
  if (!race.cluster_extent[0]) return coordinates(block, race.grid_extent);
  uint64_t cluster = block >> kRankBits, rank = block % (1 << kRankBits), position = 0, stride = 1;
  for (int axis = 0; axis < 2; ++axis) {
    unsigned size = race.cluster_extent[axis], across = race.grid_extent[axis] / size;
    position += (cluster % across * size + rank % size) * stride;
    cluster /= across, rank /= size, stride *= race.grid_extent[axis];
  }
  return coordinates(position + (cluster * race.cluster_extent[2] + rank) * stride,
                     race.grid_extent);
}

inline const char* what_is_missing(const Race& race) {
  constexpr unsigned kWarp = 32;
  switch (race.cause) {
    case Cause::same_value:
      return "both write the same value, which is harmless on today's GPUs";
    case Cause::mixed_sizes:
      return "atomics of different sizes are not atomic to each other where they overlap";
    case Cause::read_only:
      return "__ldg and ld.global.nc may miss what their own launch writes, whatever lies between; "
             "use a plain load";
    case Cause::narrow_atomic:
      if (race.cluster_extent[0])
        return "an atomic of block or cluster scope does not cover the other thread; widen it";
      return "an atomic of block scope does not cover other blocks; use device scope";
    case Cause::narrow_release:
      if (race.cluster_extent[0])
        return "the fence, flag or barrier after the earlier one has block or cluster scope, which "
               "does not cover the other thread; widen it";
      return "the fence or flag after the earlier one has block scope; use __threadfence() and a "
             "flag of device scope";
    case Cause::no_acquire:
      return "the flag or lock between them was read, but no fence of wide enough scope follows "
             "that read; add __threadfence() or read it with acquire order";
    case Cause::unfenced_lock:
      return "one holder of their lock has no fence of wide enough scope after taking it; add "
             "__threadfence()";
    default:
      if (race.blocks[0] != race.blocks[1])
        return "nothing orders the two blocks; use atomics, a fence with a flag, a grid sync or "
               "a second launch";
      if (race.threads[0] / kWarp != race.threads[1] / kWarp)
        return "no __syncthreads() lies between them";
      return "lanes of a warp need not run in lockstep, and no __syncwarp() with both in its mask "
             "lies between them";
  }
}

// Triton's code has several threads put the same value into its scratch memory, by design.
inline bool is_intended(const Race& race, const KernelSites& sites) {
  return race.cause == Cause::same_value &&
         sites.at(race.sites[1]).at(2).text == "shared variable 'global_smem'";
}

inline instrument::Finding describe(const Race& race, const KernelSites& sites,
                                    const Allocations& allocations) {
  const instrument::Json &first = sites.at(race.sites[0]), &second = sites.at(race.sites[1]);
  instrument::Finding finding;
  finding.tool = "racecheck", finding.kind = "data-race";
  if (race.cause == Cause::same_value) finding.severity = instrument::Severity::warning;
  finding.site = sites.first_site + second.at(0).number;
  finding.related.emplace_back("other access", sites.first_site + first.at(0).number);

  std::ostringstream text;
  auto thread = [&](int which) {
    return " by thread " + coordinates(race.threads[which], race.block_extent) + " of block " +
           block_coordinates(race, race.blocks[which]);
  };
  text << second.at(1).text << thread(1) << " races with " << first.at(1).text << thread(0);
  const std::string& variable = (second.at(2).text.empty() ? first : second).at(2).text;
  auto allocation = race.is_shared ? std::nullopt : allocations.holding(race.address);
  auto tensor = race.is_shared ? nullptr : instrument::storage_at(race.address);
  if (tensor) allocation = {tensor->start, tensor->size, tensor->allocated_at, 0};
  if (allocation) {
    text << " at offset " << race.address - allocation->start << " of a " << allocation->size
         << (tensor ? "-byte tensor" : "-byte allocation");
    if (allocation->site != instrument::kNoSite)
      finding.related.emplace_back("allocated", allocation->site);
  } else if (!variable.empty()) {
    text << " in the " << variable;
  } else if (race.is_shared) {
    text << " at offset " << race.address << " of the block's shared window";
  } else {
    text << " at address 0x" << std::hex << race.address;
  }
  finding.message = text.str() + ": " + what_is_missing(race);
  return finding;
}

inline std::string describe(Gap gap, const std::string& kernel) {
  switch (gap) {
    case Gap::time:
      return "racecheck stopped checking " + kernel +
             ", whose threads synchronised too often to count";
    case Gap::tickets:
      return "racecheck stopped checking " + kernel + ", which made too many releases to count";
    case Gap::overlap:
      return "racecheck could not tell apart two launches of " + kernel + " that ran side by side";
    case Gap::unseen_launch:
      return "racecheck did not check a launch of " + kernel +
             " that it could not prepare, such as one from the device";
    case Gap::crowded:
      return "racecheck did not check a launch of " + kernel + ", for which no shadow came free";
    case Gap::shadow:
      return "racecheck had no room for the shadow of all that " + kernel +
             " wrote; see its options shadow_mb and spare_mb";
    case Gap::barriers:
      return "threads of a block of " + kernel +
             " met at different barriers, so racecheck may have missed races in shared memory; run "
             "synccheck";
    case Gap::ended_block:
      return kernel +
             " used the shared memory of a block that had ended, which racecheck cannot "
             "check; synchronise the cluster before its blocks end";
    default:
      return "racecheck did not check an access by " + kernel +
             " outside the block's shared memory; run memcheck";
  }
}

}  // namespace races
