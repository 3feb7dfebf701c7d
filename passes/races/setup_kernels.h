// The kernels that run before and after a checked launch, to give it a shadow and take that back.
#pragma once

#include "regions.h"

namespace races {

using instrument::nanoseconds;

// Returns the open shadow that a request was given.
INSTRUMENT_DEVICE Launch find_request(ShadowRequest request) {
  unsigned left = load_fresh(&state().open) & request.shadows;
  __threadfence();
  while (left && load_fresh(state().serials + __ffs(left) - 1) != request.serial) left &= left - 1;
  return {left ? __ffs(left) - 1 : kShadows};
}

// This and the next are called under the state's lock.
INSTRUMENT_DEVICE bool was_opened_ahead(ShadowRequest request, unsigned kernel) {
  if (request.timing != ShadowRequest::kCaptured) return false;
  unsigned found = find_claim(load_fresh(&state().open), unclaimed(kernel));
  return found != kShadows && load_fresh(state().timings + found) == ShadowRequest::kAhead;
}

INSTRUMENT_DEVICE Launch try_to_take(ShadowRequest request, const Plan& wanted) {
  State& all = state();
  unsigned open = load_fresh(&all.open);
  if (open && (find_claim(open, unclaimed(wanted.kernel)) != kShadows ||
               find_request(request).number != kShadows))
    return {kShadows};
  for (unsigned left = request.shadows & ~open; left; left &= left - 1) {
    Launch launch{unsigned(__ffs(left) - 1)};
    Shadow& shadow = launch.shadow();
    Stamp* pool = load_fresh(&shadow.next_pool);
    uint64_t size = pool ? load_fresh(pool) : 0;
    if (size < wanted.end) continue;
    if (open) __threadfence();  // its last launch may have closed just now
    unsigned generation = load_fresh(&shadow.pool.generation) % kLastGeneration + 1;
    uint64_t used = min(max(load_fresh(&shadow.pool.used), wanted.end), size);
    shadow.pool = {pool + kPoolHeaderWords, used, generation};
    all.claims[launch.number] = unclaimed(wanted.kernel);
    all.serials[launch.number] = request.serial, all.timings[launch.number] = request.timing;
    __threadfence();
    atomicOr(&all.open, 1u << launch.number);
    return launch;
  }
  return {kShadows};
}

// Takes a shadow for a request. It waits only for a launch of the same kernel to start, or in a
// graph for a shadow to be free.
INSTRUMENT_DEVICE Launch take_shadow(ShadowRequest request, const Plan& wanted) {
  State& all = state();
  uint64_t since = 0;
  for (unsigned closings = 0;; __nanosleep(1000)) {
    if (atomicCAS(&all.lock, 0, 1)) continue;
    __threadfence();
    bool is_needed = !was_opened_ahead(request, wanted.kernel);
    Launch launch = is_needed ? try_to_take(request, wanted) : Launch{kShadows};
    __threadfence();
    atomicExch(&all.lock, 0);
    if (launch.number != kShadows || !is_needed) return launch;
    if (unsigned now = load_fresh(&all.closings); !since || now != closings)
      closings = now, since = nanoseconds();
    if (nanoseconds() - since > kTimeoutSeconds * 1000000000ull) break;
  }
  send_gap(wanted.kernel, Gap::crowded);
  return {kShadows};
}

INSTRUMENT_DEVICE void enter_pages(Launch launch, Extent extent) {
  unsigned units = extent.layout.words(kPageBytes) / kUnitWords;
  for (unsigned done = threadIdx.x; done < extent.pages; done += blockDim.x) {
    unsigned page = extent.first_page + done;
    Stamp entry = page_entry(launch, page, extent.layout, extent.first_unit + done * units);
    for (unsigned probe = 0;; ++probe) {
      Stamp *place = page_probe(launch, page, probe), found = load_fresh(place);
      if (!launch.is_current(found) && atomicCAS(place, found, entry) == found) break;
    }
  }
}

// Opens a shadow before a launch. It runs as one block.
extern "C" __global__ void racecheck_open(ShadowRequest request, Plan wanted, Extents extents) {
  __shared__ unsigned taken;
  if (threadIdx.x == 0) {
    Launch launch = take_shadow(request, wanted);
    if ((taken = launch.number) != kShadows) {
      Shadow& shadow = launch.shadow();
      shadow.plan = wanted;
      shadow.generation = Stamp(shadow.pool.generation) << kGenerationShift;
      shadow.next_unit = extents.units;
      shadow.starts = shadow.closing_blocks = shadow.tickets = shadow.numbered_flags = shadow.gaps =
          0;
    }
  }
  __syncthreads();
  Launch launch{taken};
  if (launch.number == kShadows) return;
  Shadow& shadow = launch.shadow();
  unsigned flags = wanted.has_releases ? Shadow::kFlags : 0;
  for (unsigned flag = threadIdx.x; flag < flags; flag += blockDim.x)
    shadow.flags[flag] = {}, shadow.flag_numbers[flag] = 0;
  flags = wanted.has_clusters ? min(wanted.blocks, uint64_t(Shadow::kClusters)) : 0;
  for (unsigned flag = threadIdx.x; flag < flags * Shadow::kFlagsInCluster; flag += blockDim.x)
    shadow.cluster_flags[flag] = {};
  for (unsigned index = 0; index < extents.count; ++index)
    enter_pages(launch, extents.items[index]);
}

// Closes a shadow after a launch. It runs as any grid, whose last block gives the shadow up.
extern "C" __global__ void racecheck_close(ShadowRequest request) {
  __shared__ unsigned taken;
  if (threadIdx.x == 0) taken = find_request(request).number;
  __syncthreads();
  Launch launch{taken};
  if (launch.number == kShadows) return;
  Pool pool = launch.shadow().pool;
  if (pool.generation == kLastGeneration) {
    uint64_t rank = blockIdx.x * blockDim.x + threadIdx.x;
    for (uint64_t word = rank; word < pool.used; word += gridDim.x * blockDim.x)
      pool.words[word] = 0;
    __threadfence();
  }
  __syncthreads();
  if (threadIdx.x || atomicAdd(&launch.shadow().closing_blocks, 1) != gridDim.x - 1) return;
  atomicAdd(&state().closings, 1);
  atomicAnd(&state().open, ~(1u << launch.number));
}

}  // namespace races
