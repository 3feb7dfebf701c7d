// Keeps the program's last error apart from the errors of our own calls. CUDA can clear its last
// error but not set it, so one that CUDA no longer holds is held here.
#include "calls.h"

namespace instrument {
namespace {

thread_local cudaError_t held_error = cudaSuccess;

}  // namespace

KeepLastError::KeepLastError() : wanted_(cudaPeekAtLastError()) {}

KeepLastError::~KeepLastError() {
  if (cudaPeekAtLastError() == wanted_) return;
  cudaGetLastError();
  if (wanted_) held_error = wanted_;
}

extern "C" cudaError_t __instrument_get_last_error() {
  cudaError_t newer = cudaGetLastError(), older = std::exchange(held_error, cudaSuccess);
  return newer ? newer : older;
}

extern "C" cudaError_t __instrument_peek_at_last_error() {
  cudaError_t newer = cudaPeekAtLastError();
  return newer ? newer : held_error;
}

}  // namespace instrument
