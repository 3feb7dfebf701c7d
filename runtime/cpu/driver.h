// Helpers that the driver API's calls share.
#pragma once

#include <cuda.h>

#include "errors.h"

namespace instrument::cpu {

CUcontext primary_context_handle();
CUcontext current_context_handle();

// Runs the body of a driver call. The two APIs give their errors the same numbers. The driver's
// leave the runtime's last error be.
template <class Body>
CUresult driver_call(Body body) {
  try {
    require(!sticky_error(), sticky_error());
    body();
    return CUDA_SUCCESS;
  } catch (Error error) {
    return static_cast<CUresult>(error.code);
  }
}

template <class Call>
CUresult through_runtime(Call call) {
  cudaError_t earlier = cudaGetLastError(), error = call();
  remember_error(earlier);
  return static_cast<CUresult>(error);
}

inline void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace instrument::cpu
