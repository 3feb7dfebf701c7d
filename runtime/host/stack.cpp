// Keeps the stack that a recursive kernel would have had without tools.
//
// CUDA sizes the stack of any other kernel itself. A recursive one has only the device's limit,
// and hooks take from that: they enlarge the kernel's own frame, and each level's.
#include <algorithm>

#include "runtime.h"

namespace instrument::runtime {
namespace {

constexpr size_t kMostForLevels = 4096;  // each of a GPU's threads is given the whole limit

struct Room {
  size_t frame = 0;  // the largest of a recursive kernel
  size_t programs_limit = 0, our_limit = 0;
  bool is_due = false;
};

void raise_limit(Room& room) {
  size_t limit = 0;
  if (cudaDeviceGetLimit(&limit, cudaLimitStackSize)) return;
  if (limit != room.our_limit) room.programs_limit = limit;
  size_t needed = room.frame + room.programs_limit + std::min(room.programs_limit, kMostForLevels);
  if (needed > limit && cudaDeviceSetLimit(cudaLimitStackSize, needed)) cudaGetLastError();
  cudaDeviceGetLimit(&room.our_limit, cudaLimitStackSize);  // it may have been rounded
  room.is_due = false;
}

}  // namespace

void make_stack_room(const Kernel* kernel, const Event& launch) {
  static std::atomic<bool> has_recursion{false};
  bool is_recursive = kernel && kernel->is_recursive;
  if (!is_recursive && !has_recursion) return;
  has_recursion = true;
  static auto* mutex = new std::mutex;
  static auto* rooms = new std::map<int, Room>;
  OutsideCapture outside;
  std::lock_guard lock(*mutex);
  Room& room = (*rooms)[current_device()];
  if (cudaFuncAttributes found; is_recursive && !cudaFuncGetAttributes(&found, launch.function)) {
    room.frame = std::max(room.frame, found.localSizeBytes);
    room.is_due = true;
  }
  // Setting the limit waits for the device, so a captured launch leaves it to the graph's.
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  if (room.is_due && !cudaStreamIsCapturing(launch.stream, &capture) && !capture) raise_limit(room);
}

}  // namespace instrument::runtime
