// Sends the runtime's texture calls to the driver's, which mock_textures.cpp stands in for.
#pragma once
#include <cuda.h>

inline CUDA_RESOURCE_DESC for_driver(const cudaResourceDesc* given) {
  CUDA_RESOURCE_DESC made = {CUresourcetype(given->resType)};
  const auto& [address, format, width, height, pitch] = given->res.pitch2D;
  made.res.pitch2D = {CUdeviceptr(address), CU_AD_FORMAT_FLOAT, 1, width, height, pitch};
  if (given->resType == cudaResourceTypeLinear) made.res.linear.sizeInBytes = given->res.linear.sizeInBytes;
  return made;
}

#define cudaCreateTextureObject(made, resource, ...)       \
  {                                                        \
    CUDA_RESOURCE_DESC converted = for_driver(resource);   \
    cuTexObjectCreate(made, &converted, nullptr, nullptr); \
  }
#define cudaCreateSurfaceObject(made, resource)          \
  {                                                      \
    CUDA_RESOURCE_DESC converted = for_driver(resource); \
    cuSurfObjectCreate(made, &converted);                \
  }
#define cudaDestroyTextureObject cuTexObjectDestroy
#define cudaDestroySurfaceObject cuSurfObjectDestroy
#define cudaMallocArray(made, ...) *(made) = static_cast<cudaArray_t>(malloc(1))
#define cudaFreeArray(array) cuArrayDestroy(CUarray(array))
