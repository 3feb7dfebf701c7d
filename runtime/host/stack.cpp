// Keeps the stack that a recursive kernel would have had without tools.
//
// CUDA sizes the stack of any other kernel itself. A recursive one has only the device's limit,
// and hooks take from that: in the kernel's own frame, in each level's, and below the last.
#include <algorithm>

#include "runtime.h"

namespace instrument::runtime {
namespace {

constexpr size_t kForHooks = 1024;
constexpr size_t kMostForLevels = 4096;  // each of a GPU's threads is given the whole limit

struct StackLimits {
  size_t modules_seen = 0, largest_frame = 0;
  size_t programs_limit = 0, our_limit = 0;
};

}  // namespace

void make_stack_room() {
  std::vector<const void*> kernels = recursive_kernels();
  if (kernels.empty()) return;
  static auto* mutex = new std::mutex;
  static auto* by_context = new std::map<int, StackLimits>;
  KeepLastError kept;
  OutsideCapture outside;
  std::lock_guard lock(*mutex);
  size_t limit = 0;
  if (cudaDeviceGetLimit(&limit, cudaLimitStackSize)) return;
  StackLimits& limits = (*by_context)[current_context()];
  bool has_new_kernels = std::exchange(limits.modules_seen, modules_loaded()) != modules_loaded();
  if (!has_new_kernels && limit == limits.our_limit) return;
  if (limit != limits.our_limit) limits.programs_limit = limit;
  for (const void* kernel : kernels) {
    cudaFuncAttributes found{};
    cudaFuncGetAttributes(&found, kernel);
    limits.largest_frame = std::max(limits.largest_frame, found.localSizeBytes);
  }
  size_t for_levels = limits.programs_limit + std::min(limits.programs_limit, kMostForLevels);
  size_t needed = limits.largest_frame + for_levels + kForHooks;
  if (needed > limit) cudaDeviceSetLimit(cudaLimitStackSize, needed);
  cudaDeviceGetLimit(&limits.our_limit, cudaLimitStackSize);  // it may have been rounded
}

}  // namespace instrument::runtime
