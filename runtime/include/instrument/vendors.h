// Tells NVIDIA's and PyTorch's shared libraries by their names. Tools do not use it.
#pragma once

#include <fnmatch.h>

#include <cstring>

namespace instrument {

inline bool is_vendors_library(const char* path) {
  // A user's library may well begin as one of these does.
  constexpr char kLibraries[] =
      "lib@(cublas?(Lt|Mp)|cudnn?(_@(adv|cnn|engines|graph|heuristic|ops)*)|cudss|cufft?(w|Mp)|"
      "cufile|"
      "curand|cusolver?(Mg|Mp)|cusparse?(Lt)|cutensor?(Mg|net)|nccl|npp@(c|s|i?([a-z])?([a-z])?([a-"
      "z]"
      "))|"
      "nv@(blas|comp|cuvid|idia-*|infer*|jpeg*|optix|shmem*)|cuda?(debugger)|c10?(_cuda)|"
      "torch?(_@(cpu|cuda|cuda_linalg|nvshmem|python))).so*";
  return !fnmatch(kLibraries, basename(path), FNM_EXTMATCH);
}

}  // namespace instrument
