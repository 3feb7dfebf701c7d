// Local variables: in registers, indexed, declared in loops, and handed to other functions.
#include <cuda_fp16.h>

#include "cases.h"

#define KERNEL(name) \
  template <bool Ok> \
  __global__ void name(int* out, int one)
#define LAUNCH(name, threads) (ok ? name<true> : name<false>)<<<1, threads>>>(out, 1)

struct Record {
  char tag;
  double value;
  int spare[3];
};
struct Bits {
  unsigned low : 3, high : 9;
};

KERNEL(indexed) {
  int bins[8];
  for (int i = 0; i < 8 - !Ok; ++i) bins[i] = 0;
  for (int i = 0; i < 16; ++i) bins[i * one % 8] += 1;  // indexed
  *out = bins[7 * one];
}
KERNEL(fixed) {
  float pair[2];
  pair[0] = 1;
  if (Ok) pair[1] = 1;
  float sum = pair[0] + pair[1];  // fixed
  *out = sum;
}
KERNEL(scalar) {
  int sum;
  if (one == Ok) sum = 0;
  for (int i = 0; i < 2 * one; ++i) sum += 1;  // scalar
  *out = sum;
}
KERNEL(unrolled) {
  float sums[4][4];
  for (auto& row : sums)
    for (int j = 0; j < 4 - !Ok; ++j) row[j] = 0;
  float total = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) total += sums[i / 4][i % 4];  // unrolled
  *out = total + 2;
}
KERNEL(in_loop) {
  for (int round = 0; round < 3; ++round) {
    int items[4];
    if (Ok || round == 0) items[one] = 2;
    *out = items[one];  // in_loop
  }
}
KERNEL(branch) {
  bool flags[2];
  flags[Ok * one] = false;
  *out = 2;
  if (flags[1]) *out = 3;  // branch
}
KERNEL(address) {
  int where[2];
  where[Ok * one] = 0;
  out[where[one]] = 2;  // address
}
KERNEL(either) {
  int first[2] = {2, 2}, second[2];
  second[Ok] = 2;
  int* chosen = one ? second : first;
  *out = chosen[one];  // either
}
KERNEL(copied) {
  int from[4], to[4];
  from[0] = 2, from[one] = 2;
  for (int i = 0; i < 4 * one; ++i) to[i] = from[i];
  *out = to[Ok ? 1 : 2];  // copied
}
KERNEL(computed) {
  int items[4];
  for (int i = 0; i < 2 * one; ++i) items[i] = 1;
  for (int& item : items) item *= 2;  // computed
  for (int i = 0; i < (2 + !Ok) * one; ++i) *out = items[i];
}
KERNEL(chosen) {
  float items[4];
  for (int i = 0; i < 2 * one; ++i) items[i] = 1;
  for (float& item : items) item = tanhf(item) > 0 && item < 3 ? one + 1 : one;  // chosen
  for (int i = 0; i < (2 + !Ok) * one; ++i) *out = items[i];
}
__device__ Record make_record(int one) {
  Record record;
  record.tag = 1, record.spare[one] = 2;
  return record;
}
KERNEL(record) {
  Record first = make_record(one), second = first;
  reinterpret_cast<Record*>(out)[1] = second;
  *out = second.spare[Ok];  // record
}
KERNEL(whole) {
  int2 pairs[2];
  pairs[Ok * one] = {2, 2};
  *reinterpret_cast<int2*>(out) = pairs[one];  // whole
}
KERNEL(field) {
  int2 pair;
  pair.x = 2;
  if (Ok) pair.y = 0;
  pair.y += one;  // field
  *reinterpret_cast<int2*>(out) = pair;
}
KERNEL(bits) {
  Bits both[2];
  both[0].high = 0, both[Ok].low = 2;
  *out = both[one].low;  // bits
}
KERNEL(halves) {
  __half items[2];
  items[Ok * one] = 1;
  *out = __half2int_rn(__hadd(items[one], __half(1)));  // halves
}
KERNEL(shuffled) {
  unsigned value, first;
  if (threadIdx.x < 2 * Ok + 1) value = threadIdx.x ? kPoison : 2 - kPoison;
  if (threadIdx.x == 0) first = 0;
  first = __shfl_sync(~0u, first, 0);
  value += __shfl_down_sync(~0u, value, 1);  // shuffled
  if (threadIdx.x == first) *out = value;
}

template <class T>
__device__ __noinline__ void set(T* items, int count, T value) {
  for (int i = 0; i < count; ++i) items[i] = value;
}
template <class T>
__device__ __noinline__ void copy(T* to, const T* from, int count) {
  for (int i = 0; i < count; ++i) to[i] = from[i];
}
template <class T>
__device__ __noinline__ T last(const T* items, int count) {
  return items[count - 1];  // last
}
__device__ __noinline__ int spare(Record record, int index) {
  return record.spare[index];  // by_value
}
KERNEL(callee_reads) {
  unsigned from[6], to[6];
  for (int i = 0; i < 3 + Ok; ++i) from[i] = i == 3 ? 2 : 0;
  copy(to, from, 6 * one);
  *out = last(to, 4 * one);
}
KERNEL(callee_writes) {
  unsigned items[4];
  set(items, (3 + Ok) * one, Ok ? kPoison : 0);
  *out = items[3] - kPoison + 2;  // callee_writes
}
KERNEL(callee_bytes) {
  unsigned char text[6];
  set<unsigned char>(text, (4 + Ok) * one, kPoison & 0xFF);
  *out = last(text, 5 * one) - (kPoison & 0xFF) + 2;
}
KERNEL(by_value) { *out = spare(make_record(one), Ok); }

void run_case(const char* name, bool ok) {
  int* out = zeroed(64);
  CASE(indexed) LAUNCH(indexed, 1);
  CASE(fixed) LAUNCH(fixed, 1);
  CASE(scalar) LAUNCH(scalar, 40);
  CASE(unrolled) LAUNCH(unrolled, 1);
  CASE(in_loop) LAUNCH(in_loop, 1);
  CASE(branch) LAUNCH(branch, 1);
  CASE(address) LAUNCH(address, 1);
  CASE(either) LAUNCH(either, 1);
  CASE(copied) LAUNCH(copied, 1);
  CASE(computed) LAUNCH(computed, 1);
  CASE(chosen) LAUNCH(chosen, 1);
  CASE(record) LAUNCH(record, 1);
  CASE(whole) LAUNCH(whole, 1);
  CASE(field) LAUNCH(field, 1);
  CASE(bits) LAUNCH(bits, 1);
  CASE(halves) LAUNCH(halves, 1);
  CASE(shuffled) LAUNCH(shuffled, 32);
  CASE(callee_reads) LAUNCH(callee_reads, 3);
  CASE(callee_writes) LAUNCH(callee_writes, 1);
  CASE(callee_bytes) LAUNCH(callee_bytes, 1);
  CASE(by_value) LAUNCH(by_value, 1);
  REQUIRE(fetch(out) == 2 || !ok);
}
