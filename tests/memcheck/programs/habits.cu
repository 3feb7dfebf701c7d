// Correct code that optimisers rewrite into what looks like a fault: a remainder into a product
// that wraps, a difference into a sum, a pointer into one outside its object. `k` is 0 in the ok_
// twin of each case, and 1 in the faulty one.
#include <instrument/pool.h>

#include <cstdint>
#include <initializer_list>

#include "cases.h"

constexpr int N = 1000;

__global__ void rests(int* a, unsigned key, unsigned n, int k) {
  __shared__ int tile[N];
  unsigned i = threadIdx.x, hash = (key + i) * 2654435761u + 12345;
  uint64_t wide = (key + uint64_t(i)) * 0x9e3779b97f4a7c15;
  a[hash % N] = a[hash % 7] = a[hash % 997 + 3] = a[hash % 10 * 100 + i] = 1;
  a[int(hash) % 32 + 32] = a[int(hash) % 7 + 7] = a[int(hash) % 100 + i + 100] = 2;
  a[hash % n] = hash / n;
  a[int(wide % 500) + i] = a[unsigned(wide % n) + i] = wide / n;
  tile[hash % 900 + i] = 3;
  a[hash % 3 + k * N] = tile[i];  // BUG rests out-of-bounds
}

__global__ void keys(int* a, const int* given, unsigned high, float real, int k) {
  __shared__ int tile[64];
  int own[8] = {}, i = threadIdx.x;
  a[given[0] - 2000000000 + i] = a[given[0] + given[1] + i] = a[high - 3000000000u] = 1;
  a[unsigned(given[2]) - 3000000000u + i] = 2;
  tile[given[0] - 2000000000 + i] = tile[__float_as_int(real + 8388608.0f) - 0x4b000000] = 3;
  tile[given[3] - (1 << 29)] = 4;
  own[given[0] - 2000000000] = 5;
  __syncthreads();
  *a = own[given[4]] + tile[given[0] - 1999999942 + k];  // BUG keys out-of-bounds
}

__global__ void biased(int* a, int* b, long far, int n, int k) {
  int *one_based = a - 1, *away = b + far;
  for (int i = n; i >= 1; --i) one_based[i] += away[i - far - 1];
  for (int *from = a, *to = b; from != a + n; ++from, ++to) *to += *from;
  for (long i = far; i < far + n; ++i) (a - far)[i] += (b - far)[i + k];  // BUG biased out-of-bounds
}

__global__ void ping_pong(int* a, int* b, int** table, int n, int k) {
  __shared__ int first[40], second[40];
  int *from = first, *to = second, *loaded = *table;
  for (int round = 0; round < n; ++round) {
    for (int i = 0; i < 4 * n; ++i) to[i] = from[i] + a[i] + loaded[N - 1 - i];
    int *shared = from, *global = a;
    from = to, to = shared, a = b, b = global;
  }
  *a = from[39 + k];  // BUG ping_pong out-of-bounds
}

struct Record {
  char tag[3];
  int values[6], last;
};
__device__ __noinline__ int sum_back(const int* end, int count) {
  int sum = 0;
  while (count--) sum += *--end;  // BUG frames out-of-bounds
  return sum;
}
__global__ void frames(int* a, int n, int k) {
  int low[8], high[8];
  Record record{};
  for (int i = 0; i < n; ++i) low[i] = a[i], high[i] = a[i + 8], record.values[i % 6] = i;
  *a = sum_back(low + 8, n) + sum_back(&low[3], 3) + sum_back(&record.last, 6) + sum_back(high + 8, n + k);
}

// The last of these ends with its allocation, so a wider load would leave it.
struct Pixel {
  unsigned char red, green, blue;
};
__global__ void narrow(int* a, const Pixel* pixels, const float3* points, int n, int k) {
  int i = threadIdx.x;
  float3 point = i < n ? points[i] : float3{};
  Pixel pixel = i < n + k ? pixels[i] : Pixel{};  // BUG narrow out-of-bounds
  a[i] = pixel.red + pixel.green + pixel.blue + point.x + point.y + point.z;
}

// Indices from memory keep their checks, but a launch can still show that they are aligned.
__global__ void gathered(int* a, const int* given, const int* optional) {
  if (optional) a[0] = optional[threadIdx.x];                 // BUG optional out-of-bounds
  for (int* at = a + given[4]; at < a + 9; at += 2) *at = 1;  // BUG gathered misaligned
}

__device__ const char* kNames[] = {"one", "three"};
__global__ void named(int* a, int which) { *a = kNames[which][4]; }

// No kernel names the second of these.
__device__ int first_four[4], second_four[4];
__global__ void by_address(int* four) { four[3] = first_four[threadIdx.x]; }

__global__ void pooled(int* piece) {
  piece[threadIdx.x] = 1;  // BUG pooled out-of-bounds
}

int run_case(int argc, char** argv) {
  int k = choose_twin(argc, argv);
  int *a = zeroed(N), *b = zeroed(N), *given = zeroed(5), **table = zeroed<int*>(1);
  Pixel* pixels = zeroed<Pixel>(5);
  float3* points = zeroed<float3>(5);
  const int numbers[] = {2000000005, -2000000000, int(3000000007u), (1 << 29) + 1, 2};
  cudaMemcpy(given, numbers, sizeof numbers, cudaMemcpyDefault);
  cudaMemcpy(table, &b, sizeof b, cudaMemcpyDefault);
  CASE(rests) rests<<<1, 32>>>(a, 0xdeadbeef, 37, k);
  CASE(keys) keys<<<1, 32>>>(a, given, 3000000009u, 7, k);
  CASE(biased) biased<<<1, 1>>>(a, b, 1L << 33, N, k);
  CASE(ping_pong) ping_pong<<<1, 1>>>(a, b, table, 10, k);
  CASE(frames) frames<<<1, 1>>>(a, 8, k);
  CASE(narrow) narrow<<<1, 32>>>(a, pixels, points, 5, k);
  CASE(gathered) gathered<<<1, 1>>>(reinterpret_cast<int*>(uintptr_t(a) + 2 * k), given, nullptr);
  CASE(optional) gathered<<<1, 6>>>(a, given, k ? given : nullptr);
  CASE(named) named<<<1, 1>>>(a, 1);
  CASE(by_address) {
    void* four;
    cudaGetSymbolAddress(&four, second_four);
    by_address<<<1, 1>>>(static_cast<int*>(four));
  }
  CASE(pooled) {
    instrument_pool_allocate(b, 8 * sizeof(int));
    pooled<<<1, 8 + k>>>(b);
    cudaDeviceSynchronize();
    instrument_pool_free(b);
  }
  int status = cudaDeviceSynchronize() + cudaGetLastError();
  for (void* each : {(void*)a, (void*)b, (void*)given, (void*)table, (void*)pixels, (void*)points}) cudaFree(each);
  return status;
}

int main(int argc, char** argv) { return run_each(run_case, argc, argv); }
