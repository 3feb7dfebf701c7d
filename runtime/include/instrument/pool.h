// Lets a pool allocator tell memcheck about the pieces that it hands out. Without memcheck, these
// calls do nothing.
#pragma once

#include <stddef.h>

extern "C" __attribute__((weak)) void instrument_memcheck_pool_allocate(const void*, size_t);
extern "C" __attribute__((weak)) void instrument_memcheck_pool_free(const void*);

// Declares a piece that the pool hands out. `piece` lies within one CUDA allocation, of which only
// declared pieces may be used from now on.
inline void instrument_pool_allocate(const void* piece, size_t size) {
  if (instrument_memcheck_pool_allocate) instrument_memcheck_pool_allocate(piece, size);
}

inline void instrument_pool_free(const void* piece) {
  if (instrument_memcheck_pool_free) instrument_memcheck_pool_free(piece);
}
