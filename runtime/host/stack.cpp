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

struct Room {
  size_t modules_seen = 0, largest_frame = 0;
  size_t programs_limit = 0, our_limit = 0;
};

}  // namespace

void make_stack_room() {
  std::vector<const void*> kernels = recursive_kernels();
  if (kernels.empty()) return;
  static auto* mutex = new std::mutex;
  static auto* rooms = new std::map<int, Room>;
  KeepLastError kept;
  OutsideCapture outside;
  std::lock_guard lock(*mutex);
  size_t limit = 0;
  if (cudaDeviceGetLimit(&limit, cudaLimitStackSize)) return;
  Room& room = (*rooms)[current_context()];
  bool has_new_kernels = std::exchange(room.modules_seen, modules_loaded()) != modules_loaded();
  if (!has_new_kernels && limit == room.our_limit) return;
  if (limit != room.our_limit) room.programs_limit = limit;
  for (const void* kernel : kernels) {
    cudaFuncAttributes found{};
    cudaFuncGetAttributes(&found, kernel);
    room.largest_frame = std::max(room.largest_frame, found.localSizeBytes);
  }
  size_t for_levels = room.programs_limit + std::min(room.programs_limit, kMostForLevels);
  size_t needed = room.largest_frame + for_levels + kForHooks;
  if (needed > limit) cudaDeviceSetLimit(cudaLimitStackSize, needed);
  cudaDeviceGetLimit(&room.our_limit, cudaLimitStackSize);  // it may have been rounded
}

}  // namespace instrument::runtime
