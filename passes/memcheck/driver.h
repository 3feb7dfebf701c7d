// What memcheck asks CUDA.
#pragma once

#include <cuda.h>
#include <instrument/host.h>

#include "shared.h"

namespace memcheck {

using instrument::current_device;
using instrument::is_capturing;

inline bool is_known_to_cuda(const void* pointer) {
  cudaPointerAttributes attributes{};
  cudaPointerGetAttributes(&attributes, pointer);
  return attributes.type != cudaMemoryTypeUnregistered;
}

// Through the runtime, so that programs need not link to the driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return reinterpret_cast<Function*>(function);
}

// Whether the address was mapped with cuMemMap.
inline bool is_mapping(uint64_t address) {
  if (instrument::is_cpu_device()) return false;
  static auto* retain =
      driver_function<decltype(cuMemRetainAllocationHandle)>("cuMemRetainAllocationHandle");
  static auto* release = driver_function<decltype(cuMemRelease)>("cuMemRelease");
  CUmemGenericAllocationHandle handle;
  if (!retain || retain(&handle, reinterpret_cast<void*>(address))) return false;
  release(handle);
  return true;
}

// The start and size of the allocation that holds an address; a size of 0 if none does.
inline std::pair<uint64_t, uint64_t> driver_range(uint64_t address) {
  static auto* get_range = driver_function<decltype(cuMemGetAddressRange)>("cuMemGetAddressRange");
  CUdeviceptr base = 0, other = 0;
  size_t size = 0, more = 0;
  if (address < kNullRegion || !get_range) return {0, 0};
  CUresult status = get_range(&base, &size, address);
  if (status == CUDA_ERROR_INVALID_CONTEXT && cudaSetDevice(current_device()) == cudaSuccess)
    status = get_range(&base, &size, address);  // this thread had not used CUDA yet
  if (status) return {0, 0};
  if (!is_mapping(base)) return {base, size};
  // Mappings are laid end to end to be used as one.
  while (is_mapping(base + size) && !get_range(&other, &more, base + size))
    size = other + more - base;
  while (is_mapping(base - 1) && !get_range(&other, &more, base - 1))
    size += base - other, base = other;
  return {base, size};
}

}  // namespace memcheck
