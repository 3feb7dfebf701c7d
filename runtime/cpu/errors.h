// CUDA's error codes: the last one of each host thread, and the sticky one after a kernel fails.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

// Reports a finding. The host runtime defines it; without that, it is printed here.
extern "C" void __instrument_device_failure(const char* kind, const char* message,
                                            const char* kernel, const char* file, int line);

namespace instrument::cpu {

// An error that is thrown inside the runtime and caught where a CUDA call returns.
struct Error {
  cudaError_t code;
};

inline void require(bool condition, cudaError_t otherwise = cudaErrorInvalidValue) {
  if (!condition) throw Error{otherwise};
}

// Returns the place for a result, which the program may have left null.
template <class T>
T& out(T* pointer) {
  require(pointer);
  return *pointer;
}

[[noreturn]] void unsupported(const std::string& what);

// Notes that a kernel has failed. As on a GPU, a failed kernel's error appears at the next call
// that waits, and then stays.
void note_kernel_error(cudaError_t error);
bool kernel_has_failed();
void reveal_kernel_error();
void clear_kernel_error();
cudaError_t sticky_error();

cudaError_t remember_error(cudaError_t error);

// Runs the body of a call that works even after a kernel has failed.
template <class Body>
cudaError_t query_call(Body body) {
  try {
    body();
    return cudaSuccess;
  } catch (Error error) {
    return remember_error(error.code);
  }
}

template <class Body>
cudaError_t runtime_call(Body body) {
  if (cudaError_t error = sticky_error()) return remember_error(error);
  return query_call(body);
}

std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));

}  // namespace instrument::cpu
