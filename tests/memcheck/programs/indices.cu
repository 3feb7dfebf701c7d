// 32-bit indices that wrap, and ones that only seem to. `k` is 0 in the ok_ twin of each case, and
// 1 in the faulty one. Most faulty ones land inside their object.
#include <climits>
#include <cstdint>

#include "cases.h"

constexpr int N = 1000, kRoot = 1 << 16;  // its square is 2^32
struct Shape {
  unsigned rows, stride;
};
struct Arguments {
  int* data;
  union {
    int count;
    unsigned char tag;
  };
};

__global__ void product(int* a, int row, int stride) {
  int start = row * stride;  // the product
  int index = start + 3;
  a[index] = 1;  // BUG product index-overflow
}
__global__ void unsigned_product(int* a, Shape shape) {
  a[shape.rows * shape.stride + threadIdx.x] = 1;  // BUG unsigned_product index-overflow
}
__global__ void sum(int* a, int first, int second) {
  a[first + second] = 1;  // BUG sum index-overflow
}
__global__ void unsigned_sum(int* a, unsigned base) {
  a[base + 20] = 1;  // BUG unsigned_sum index-overflow
}
__global__ void loaded_sum(int* a, const unsigned* parts) {
  a[parts[0] + parts[1]] = 1;  // BUG loaded_sum index-overflow
}
__global__ void difference(int* a, unsigned back) {
  (a + 1)[threadIdx.x - back] = 1;  // BUG difference index-overflow
}
__global__ void shifted(int* a, int row) {
  a[row << 16 | threadIdx.x] = 1;  // BUG shifted index-overflow
}
__global__ void widened_late(int* a, int row, int stride, size_t column) {
  a[row * stride + column] = 1;  // BUG widened_late index-overflow
}
__global__ void narrowed(int* a, long row, int stride) {
  int index = row * stride + 1;
  a[index] = 1;  // BUG narrowed index-overflow
}
__global__ void divided(int* a, unsigned row, unsigned stride) {
  a[(row * stride + threadIdx.x) / 32] = 1;  // BUG divided index-overflow
}
__global__ void guarded_after(int* a, int row, int stride) {
  int index = row * stride + threadIdx.x;
  if (index >= 0 && index < N) a[index] = 1;  // BUG guarded_after index-overflow
}
__global__ void selected(int* a, int row, int stride) {
  int far = row * stride, near = threadIdx.x;
  a[min(threadIdx.x ? far : near, N - 1)] = 1;  // BUG selected index-overflow
}
__global__ void in_loop(int* a, unsigned step, int rounds) {
  unsigned index = 0;
  for (int round = 0; round < rounds; ++round) index += step;
  a[index] = 1;  // BUG in_loop index-overflow
}
__global__ void moved_pointer(int* a, int row, int stride, int rounds) {
  for (int round = 0; round < rounds; ++round) a += round == 1 ? row * stride : 1;
  *a = 1;  // BUG moved_pointer index-overflow
}
__global__ void via_integer(int* a, int row, int pitch) {
  *reinterpret_cast<int*>(uintptr_t(a) + row * pitch) = 1;  // BUG via_integer index-overflow
}
__global__ void in_shared(int* a, int row, int stride) {
  __shared__ int tile[32];
  tile[row * stride + threadIdx.x] = 1;  // BUG in_shared index-overflow
  __syncthreads();
  *a = tile[0];
}
__global__ void in_local(int* a, int row, int stride) {
  int digits[4] = {};
  digits[row * stride] = 1;  // BUG in_local index-overflow
  *a = digits[0];
}
__global__ void via_array(int* a, unsigned row, unsigned stride, int which) {
  unsigned starts[4] = {};
  for (int j = 1; j < 4; ++j) starts[j] = (j == 2 ? row : 0) * stride + j;
  a[starts[0]] = a[starts[which + 1]] = 1;
  a[starts[which]] = 1;  // BUG via_array index-overflow
}
__global__ void handed_on(int** rows, int* a, int row, int stride) {
  *rows = a + row * stride;  // BUG handed_on index-overflow
}
__global__ void in_assembly(int* a, int row, int stride) {
  asm volatile("st.global.u32 [%0], 1;" ::"l"(a + row * stride) : "memory");  // BUG in_assembly index-overflow
}

__device__ int flat(int row, int stride) { return row * stride; }
__device__ __noinline__ int far_flat(int row, int stride) {
  return row * stride;  // in the callee
}
__device__ __noinline__ int* far_row(int* a, int row, int stride) { return a + row * stride; }
__device__ __noinline__ void far_store(int* a, int index) {
  a[index + 1] = 1;  // BUG index_argument,pointer_argument,recursion index-overflow
}
__device__ __noinline__ int far_sum(int step, int rounds) { return rounds ? far_sum(step, rounds - 1) + step : 0; }
__global__ void inlined(int* a, int row, int stride) {
  a[flat(row, stride)] = 1;  // BUG inlined index-overflow
}
__global__ void constants(int* a, int k) {
  if (k) a[flat(kRoot, kRoot) + threadIdx.x] = 1;  // BUG constants index-overflow
}
__global__ void index_result(int* a, int row, int stride) {
  a[far_flat(row, stride)] = 1;  // BUG index_result index-overflow
}
__global__ void pointer_result(int* a, int row, int stride) {
  *far_row(a, row, stride) = 1;  // BUG pointer_result index-overflow
}
__global__ void index_argument(int* a, int row, int stride) { far_store(a, row * stride); }
__global__ void pointer_argument(int* a, int row, int stride) { far_store(a + row * stride, 0); }
__global__ void recursion(int* a, int step) { far_store(a, far_sum(step, 4)); }

// What the optimiser would hide, were it allowed to assume that the program is correct.
__global__ void negative_hash(int* a, int k) {
  int i = threadIdx.x;
  if (k) a[(i * 1103515245 + 12345) % N] = 1;  // BUG negative_hash out-of-bounds
}
__global__ void assumed_inside(int* a, unsigned index) {
  __shared__ int tile[32];
  __builtin_assume(index < 32);
  tile[index] = 1;  // BUG assumed_inside out-of-bounds
  __syncthreads();
  *a = tile[0];
}
__global__ void assumed_aligned(int* a) {
  *static_cast<int4*>(__builtin_assume_aligned(a, 16)) = {};  // BUG assumed_aligned misaligned
}
__device__ __noinline__ void far_set(double& target) {
  target = 1;  // BUG misaligned_reference misaligned
}
__global__ void misaligned_reference(double* a) { far_set(*a); }
__global__ void two_widths(Arguments given) {
  given.data[given.tag] = 1;
  given.data[given.count] = 2;  // BUG two_widths out-of-bounds
}

// Each store is at an index that is as its author wanted.
__global__ void idioms(int* a, const int* given, int back, unsigned n, int huge, unsigned key) {
  unsigned i = threadIdx.x, hash = key * 2654435761u;
  a[(i + 1) + -1u] = 1;
  a[i - 1 + n] = 1;
  a[(i + 8) + back] = 1;
  a[(i + 8) + given[0]] = 1;
  a[(i + 8 * n) + given[0] * n] = 1;
  a[-i + n] = 1;
  a[~i + 1 + n] = 1;
  a[min(i - 1, n)] = 1;
  a[hash % N] = a[hash & 255] = a[hash >> 24] = a[(hash ^ key * 2654435761u) + i] = 1;
  a[hash / (UINT_MAX / 256)] = a[static_cast<unsigned char>(hash)] = a[__umulhi(hash, N)] = 1;
  a[uint64_t(hash) * N >> 32] = 1;
  a[unsigned(given[1]) - unsigned(given[2])] = a[unsigned(given[3]) - unsigned(given[4])] = 1;
  a[(unsigned(given[2]) - unsigned(given[4])) / (1u << 30)] = 1;
  a[unsigned((uint64_t(key) << 32) + i)] = 1;
  for (unsigned left = n; left-- > 0;) a[left] = 1;
  for (unsigned at = n; at < N; --at) a[at] = 1;
  int wrapped = huge * huge;
  int* beyond = a + wrapped;
  if (i > n) a[wrapped] = *beyond;
  a[i <= n ? i : wrapped] = wrapped;
}

int run_case(int argc, char** argv) {
  int k = choose_twin(argc, argv), row = k * kRoot;
  int *a = zeroed(N), *given = zeroed(8);
  // A step back; pairs of keys on either side of 2^31 and of -2^30; and two halves of 2^32.
  const int numbers[] = {-8, INT_MIN + 2, INT_MAX - 2, -(1 << 30) + 2, -(1 << 30) - 2, k * INT_MIN, k * INT_MIN};
  cudaMemcpy(given, numbers, sizeof numbers, cudaMemcpyDefault);
  CASE(product) product<<<1, 1>>>(a, row, kRoot);
  CASE(unsigned_product) unsigned_product<<<1, 32>>>(a, {unsigned(row), kRoot});
  CASE(sum) sum<<<1, 1>>>(a, k * INT_MIN, k * INT_MIN);
  CASE(unsigned_sum) unsigned_sum<<<1, 1>>>(a, k * 0xfffffff0);
  CASE(loaded_sum) loaded_sum<<<1, 1>>>(a, reinterpret_cast<unsigned*>(given + 5));
  CASE(difference) difference<<<1, 1>>>(a, k);
  CASE(shifted) shifted<<<1, 2>>>(a, row);
  CASE(widened_late) widened_late<<<1, 1>>>(a, row, kRoot, 5);
  CASE(narrowed) narrowed<<<1, 1>>>(a, row, kRoot);
  CASE(divided) divided<<<1, 64>>>(a, row, kRoot);
  CASE(guarded_after) guarded_after<<<1, 2>>>(a, row, kRoot);
  CASE(selected) selected<<<1, 2>>>(a, row, kRoot);
  CASE(in_loop) in_loop<<<1, 1>>>(a, k ? 1 << 30 : 2, 4);
  CASE(moved_pointer) moved_pointer<<<1, 1>>>(a, row, kRoot, 3);
  CASE(via_integer) via_integer<<<1, 1>>>(a, row, kRoot);
  CASE(in_shared) in_shared<<<1, 32>>>(a, row, kRoot);
  CASE(in_local) in_local<<<1, 1>>>(a, row, kRoot);
  CASE(via_array) via_array<<<1, 1>>>(a, row, kRoot, 2);
  CASE(handed_on) handed_on<<<1, 1>>>(reinterpret_cast<int**>(a), a, row, kRoot);
  CASE(in_assembly) in_assembly<<<1, 1>>>(a, row, kRoot);
  CASE(inlined) inlined<<<1, 1>>>(a, row, kRoot);
  CASE(constants) constants<<<1, 1>>>(a, k);
  CASE(index_result) index_result<<<1, 1>>>(a, row, kRoot);
  CASE(pointer_result) pointer_result<<<1, 1>>>(a, row, kRoot);
  CASE(index_argument) index_argument<<<1, 1>>>(a, row, kRoot);
  CASE(pointer_argument) pointer_argument<<<1, 1>>>(a, row, kRoot);
  CASE(recursion) recursion<<<1, 1>>>(a, k ? 1 << 30 : 2);
  CASE(negative_hash) negative_hash<<<1, 32>>>(a, k);
  CASE(assumed_inside) assumed_inside<<<1, 1>>>(a, 31 + k);
  CASE(assumed_aligned) assumed_aligned<<<1, 1>>>(a + 4 + k);
  CASE(misaligned_reference) misaligned_reference<<<1, 1>>>(reinterpret_cast<double*>(a + 2 + k));
  CASE(two_widths) {
    Arguments arguments{a, {k * 1024}};
    two_widths<<<1, 1>>>(arguments);
  }
  CASE(idioms) idioms<<<1, 32>>>(a, given, -8, 40, kRoot + 1, 0xdeadbeef);
  int status = cudaDeviceSynchronize() + cudaGetLastError();
  cudaFree(a), cudaFree(given);
  return status;
}

int main(int argc, char** argv) { return run_each(run_case, argc, argv); }
