// Index patterns that a launch can prove. Each is run, for many sizes, on the smallest buffer that
// holds its accesses and on one that is an element short. The host runs the same loops to find that
// size, and prints how many accesses must be reported.
#include <cstdio>
#include <vector>

#include "cases.h"

struct Place {
  int thread, threads, block, blocks;
};

#define SHAPE(name)                                                 \
  struct name {                                                     \
    template <class Pointer>                                        \
    __host__ __device__ static void run(Pointer p, int n, Place t); \
  };                                                                \
  template <class Pointer>                                          \
  __host__ __device__ void name::run(Pointer p, int n, [[maybe_unused]] Place t)

SHAPE(Guarded) {
  int i = t.block * t.threads + t.thread;
  if (i < n) p[i] = 1;
}
SHAPE(GridStride) {
  for (size_t i = t.block * t.threads + t.thread; i < size_t(n); i += t.threads * t.blocks) p[i] = 1;
}
SHAPE(Tiled) {
  for (int start = 0; start < n; start += t.threads) p[start + t.thread] = 1;
}
SHAPE(Downwards) {
  for (int i = n - 1; i >= 0; --i) p[i] = 1;
}
SHAPE(Halving) {
  for (unsigned half = t.threads / 2; half > 0; half >>= 1)
    if (unsigned(t.thread) < half) p[t.thread + half] = 1;
}
SHAPE(Doubling) {
  for (int step = 1; step < n; step *= 2) p[step] = 1;
}
SHAPE(Bumped) {
  for (int row = 0; row < n; ++row, p = p + 3) p[t.thread] = 1;
}
SHAPE(Paired) {
  int first = n * t.block;
  for (int a = first, b = t.block; a <= first + n - 1; a += 4, b += 5) p[b] = 1;
}
SHAPE(Interior) {
  int i = t.thread;
  if (!(i == 0 || i == t.threads - 1)) p[i - 1] = 1, p[i + 1] = 1;
}
SHAPE(Clamped) { p[t.thread + 5 < n ? t.thread + 5 : n - 1] = 1; }
SHAPE(Wrapped) { p[(t.thread * 7 + t.block) % n] = 1; }
SHAPE(Masked) { p[((t.thread + n) & 12) ^ (t.block | 1)] = 1; }
SHAPE(MaskedByArgument) { p[(p[0] / 2 - 1 - t.thread) & ((1 << (n & 7)) - 1)] = 0; }
SHAPE(MaskOfHighBits) { p[(p[0] / 2 + 70 - t.thread) & ~(n - 1)] = 0; }
SHAPE(MaskOfEitherSign) { p[(p[0] / 2 + 70 - t.thread) & (n - 8)] = 0; }
SHAPE(Divided) { p[t.thread / 3 * n + t.thread % 3] = 1; }
SHAPE(Negative) { p[t.thread - n / 8 + 2] = 1; }
SHAPE(Narrowed) { p[static_cast<signed char>(t.thread * n) + 100] = 1; }
SHAPE(UnsignedWrap) {
  if (unsigned(t.thread - n) < 5u) p[t.thread] = 1;
}
SHAPE(UntilEqual) {
  for (int i = 0; i != n; ++i) p[2 * i] = 1;
}
SHAPE(AtLeastOnce) {
  int i = t.thread;
  do p[i] = 1;
  while ((i += 4) < n);
}
SHAPE(AtLeastOnceDownwards) {
  int i = n;
  do p[i] = 1;
  while ((i += -3) >= t.thread);
}
SHAPE(AtLeastOnceUntilEqual) {
  int i = 0;
  do p[i] = 1;
  while (++i != n);
}
SHAPE(PastItsLimit) {
  int i = 0;
  do p[i] = 1;
  while ((i += 2) != n && i < 90);
}
SHAPE(BumpedAtLeastOnce) {
  int row = 0;
  do p[t.thread] = 1, p = p + 3;
  while (++row < n);
}
SHAPE(RestByHand) {
  int i = t.block * t.threads + t.thread;
  p[i - i / n * n] = 1;
}
SHAPE(WrappedInSteps) { p[(4 * t.thread + 1) % (2 * n)] = 1; }
SHAPE(Triangle) {
  for (int i = 0; i < n; ++i)
    for (int j = 0; j <= i; ++j) p[i - j] = 1;
}
SHAPE(BackAndForth) {
  for (int i = t.thread, round = 0; round < n % 7; ++round) p[i] = 1, i += round % 2 ? -5 : 3;
}
SHAPE(IntGridStride) {
  for (int i = t.block * t.threads + t.thread; i < 9 * n; i += t.threads * t.blocks) p[i] = 1;
}
SHAPE(Chunked) {
  int first = t.block * 11, last = first + 11 < n ? first + 11 : n;
  for (int i = first; i < last; ++i) p[i] = 1;
}
SHAPE(LastTileIsShort) {
  for (int start = 0; start < n; start += 10)
    for (int i = 0; i < (n - start < 10 ? n - start : 10); ++i) p[start + i] = 1;
}
SHAPE(CountFromMemory) {
  int count = (p[0] / 2 + 13) & 15;
  for (int i = 0; i < count; ++i) p[i + n] = 0;
}
SHAPE(GuardedWindow) {
  for (int tap = 0; tap < n; ++tap)
    if (int i = t.thread + 3 * tap - 5; i >= 0 && i < n) p[i] = 1;
}
SHAPE(GuardedTiles) {
  for (int start = 0; start < n; start += t.threads)
    if (start + t.thread < n && t.block < 2) p[t.block * n + start + t.thread] = 1;
}
SHAPE(Scan) {
  for (int back = 1; back < n + 1; back *= 2)
    if (t.thread + 2 >= back) p[t.thread + 2 - back] = 1;
}
SHAPE(RestsOfConstants) {
  int i = t.block * t.threads + t.thread + n;
  p[i % 7 + 7 * (unsigned(i) % 10u) + (i - 20) % 4 + 3] = 1;
}

// A predicated store, as Triton makes them.
template <class Pointer>
__host__ __device__ void store_if(bool mask, Pointer p) {
  if (mask) p[0] = 1;
}
#ifdef __CUDA_ARCH__
__device__ void store_if(bool mask, int* p) { asm volatile("{ .reg .pred p; setp.ne.s32 p, %1, 0; @p st.s32 [%0], 1; }" ::"l"(p), "r"(int(mask))); }
#endif

SHAPE(SharedMask) {
  int top = t.block << 4;
  store_if(top + 3 < n, p + (top + t.thread));
}
SHAPE(MaskOfWhatRemains) {
  p = p + t.thread;
  for (int round = 0; round < 9; ++round, p = p + 8) store_if(t.thread < n - (round << 3), p);
}
SHAPE(MaskOfTooLittle) {
  for (int round = 0; round < 9; ++round) store_if(n - round > t.thread - 2, p + 2 * round);
}
SHAPE(MaskThatWraps) {
  unsigned i = t.thread;
  store_if(int(i << 29) < n, p + i), store_if(int(i + 0x7ffffffb) < n, p + 2 * i);
}

template <class Shape>
__global__ void kernel(int* p, int n) {
  Shape::run(p, n, Place{int(threadIdx.x), int(blockDim.x), int(blockIdx.x), int(gridDim.x)});
}

// Stands in for the pointer on the host, and notes each index.
struct Recorder {
  std::vector<long>* indices;
  long offset = 0;
  int ignored = 0;
  __host__ __device__ Recorder operator+(long step) const { return {indices, offset + step}; }
  __host__ __device__ int& operator[]([[maybe_unused]] long index) {
#ifndef __CUDA_ARCH__
    indices->push_back(offset + index);
#endif
    return ignored;
  }
};

template <class Shape>
void sweep(const char* name) {
  long outside = 0;
  for (int n : {1, 2, 7, 16, 33, 64}) {
    for (int threads : {1, 8, 24}) {
      std::vector<long> indices;
      for (int id = 0; id < 3 * threads; ++id) Shape::run(Recorder{&indices}, n, Place{id % threads, threads, id / threads, 3});
      long needed = 2;
      for (long index : indices) needed = index >= needed ? index + 1 : needed;
      for (long size : {needed, needed - 1}) {
        for (long index : indices) outside += index < 0 || index >= size;
        int* p = zeroed(size);
        kernel<Shape><<<3, threads>>>(p, n);
        cudaFree(p);
      }
    }
  }
  printf("%s %ld\n", name, outside);
}

int main() {
#define SWEEP(name) sweep<name>(#name)
  SWEEP(Guarded);
  SWEEP(GridStride);
  SWEEP(Tiled);
  SWEEP(Downwards);
  SWEEP(Halving);
  SWEEP(Doubling);
  SWEEP(Bumped);
  SWEEP(Paired);
  SWEEP(Interior);
  SWEEP(Clamped);
  SWEEP(Wrapped);
  SWEEP(Masked);
  SWEEP(MaskedByArgument);
  SWEEP(MaskOfHighBits);
  SWEEP(MaskOfEitherSign);
  SWEEP(Divided);
  SWEEP(Negative);
  SWEEP(Narrowed);
  SWEEP(UnsignedWrap);
  SWEEP(UntilEqual);
  SWEEP(AtLeastOnce);
  SWEEP(AtLeastOnceDownwards);
  SWEEP(AtLeastOnceUntilEqual);
  SWEEP(PastItsLimit);
  SWEEP(BumpedAtLeastOnce);
  SWEEP(RestByHand);
  SWEEP(WrappedInSteps);
  SWEEP(Triangle);
  SWEEP(BackAndForth);
  SWEEP(IntGridStride);
  SWEEP(Chunked);
  SWEEP(LastTileIsShort);
  SWEEP(CountFromMemory);
  SWEEP(GuardedWindow);
  SWEEP(GuardedTiles);
  SWEEP(Scan);
  SWEEP(RestsOfConstants);
  SWEEP(SharedMask);
  SWEEP(MaskOfWhatRemains);
  SWEEP(MaskOfTooLittle);
  SWEEP(MaskThatWraps);
}
