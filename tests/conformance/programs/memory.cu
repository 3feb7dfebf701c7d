// Memory spaces, kernel arguments, calls, and the services that kernels use.
#include <cassert>
#include <cstdint>

#include "conformance.h"

__global__ void record_indices(unsigned* seen) {
  unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  seen[block * blockDim.x * blockDim.y * blockDim.z + thread] += block * 1000 + thread + 1;
}

CASE(every_thread_runs_once) {
  constexpr unsigned kBlocks = 5 * 3 * 4, kThreads = 19 * 2 * 3;
  Buffer<unsigned> seen(kBlocks * kThreads);
  record_indices<<<dim3(5, 3, 4), dim3(19, 2, 3)>>>(seen.get());
  unsigned wrong = 0, next = 0;
  for (unsigned value : seen.read()) {
    wrong += value != next / kThreads * 1000 + next % kThreads + 1;
    ++next;
  }
  EXPECT_EQ(wrong, 0);
}

struct alignas(16) Mixed {
  char tag;
  double weight;
  short counts[3];
  int* out;
};

__global__ void take_arguments(char c, Mixed mixed, bool flag, short s, float4 vector, double d) {
  EXPECT_EQ(c, -3);
  EXPECT(mixed.tag == 'x' && mixed.weight == 2.5 && flag && s == -300 && d == 0.125);
  EXPECT(vector.x == 1 && vector.w == 4);
  mixed.counts[threadIdx.x % 3] += threadIdx.x;  // each thread has a copy of its own
  mixed.out[threadIdx.x] = mixed.counts[0] + mixed.counts[1] + mixed.counts[2];
}

__global__ void change_argument(Mixed mixed) {
  mixed.counts[threadIdx.x % 3] += threadIdx.x;
  mixed.out[threadIdx.x] += mixed.counts[0] + mixed.counts[1] + mixed.counts[2];
}

CASE(arguments) {
  Buffer<int> out(40);
  Mixed mixed{'x', 2.5, {1, 2, 3}, out.get()};
  take_arguments<<<1, 40>>>(-3, mixed, true, -300, {1, 2, 3, 4}, 0.125);
  change_argument<<<1, 40>>>(mixed);
  std::vector<int> sums = out.read();
  for (int thread = 0; thread < 40; ++thread) EXPECT_EQ(sums[thread], 2 * (6 + thread));
}

__device__ __noinline__ int* common_tile() {
  __shared__ int tile[64];
  return tile;
}

template <int kOwn>
__global__ void use_shared() {
  __shared__ char own[kOwn];
  extern __shared__ double dynamic[];
  int t = threadIdx.x, mirror = 63 - t;
  own[t] = t + blockIdx.x;
  common_tile()[t] = t * 100 + blockIdx.x;
  dynamic[t] = t * 0.5 + blockIdx.x;
  __syncthreads();
  EXPECT_EQ(own[mirror], mirror + blockIdx.x);
  EXPECT_EQ(common_tile()[mirror], mirror * 100 + blockIdx.x);
  EXPECT(dynamic[mirror] == mirror * 0.5 + blockIdx.x);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(dynamic) % 16, 0);
}

CASE(static_and_dynamic_shared) {
  use_shared<67><<<20, 64, 64 * sizeof(double)>>>();
  use_shared<3001><<<20, 64, 64 * sizeof(double)>>>();
}

__global__ void fill_shared(unsigned words) {
  extern __shared__ unsigned big[];
  for (unsigned i = threadIdx.x; i < words; i += blockDim.x) big[i] = i;
  __syncthreads();
  EXPECT_EQ(big[words - 1 - threadIdx.x], words - 1 - threadIdx.x);
}

CASE(shared_beyond_48k_is_opt_in) {
  constexpr int kBytes = 64 << 10;
  fill_shared<<<1, 64, kBytes>>>(kBytes / 4);
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidValue);
  EXPECT_OK(cudaFuncSetAttribute(fill_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  fill_shared<<<2, 64, kBytes>>>(kBytes / 4);
}

__constant__ int coefficients[4] = {2, 3, 5, 7};
__device__ int totals[4] = {10, 20, 30, 40};
__device__ int* pointer_to_total = &totals[2];
static __device__ long long file_local;

__global__ void use_variables() {
  totals[threadIdx.x] += coefficients[threadIdx.x];
  __syncthreads();
  if (threadIdx.x == 0) file_local += *pointer_to_total;
}

CASE(constant_and_device_variables) {
  use_variables<<<1, 4>>>();
  int replacement[2] = {100, 200}, seen[4];
  EXPECT_OK(cudaMemcpyToSymbol(coefficients, replacement, sizeof replacement, sizeof(int)));
  use_variables<<<1, 4>>>();
  EXPECT_OK(cudaMemcpyFromSymbol(seen, totals, sizeof seen));
  EXPECT(seen[0] == 14 && seen[1] == 123 && seen[2] == 235 && seen[3] == 54);
  long long sum;
  EXPECT_OK(cudaMemcpyFromSymbol(&sum, file_local, sizeof sum));
  EXPECT_EQ(sum, 35 + 235);
}

__global__ void use_local(int stride) {
  int digits[3000];
  for (int i = 0; i < 3000; ++i) digits[i * stride % 3000] = threadIdx.x + i;
  __syncthreads();
  EXPECT_EQ(digits[5 * stride], threadIdx.x + 5);
}

CASE(local_arrays_outlive_barriers) { use_local<<<2, 96>>>(7); }

__device__ __noinline__ int classify(const void* p) {
  return !!__isGlobal(p) + 2 * !!__isShared(p) + 4 * !!__isLocal(p);
}

__device__ __noinline__ bool is_constant(const void* p) { return __isConstant(p); }

__global__ void ask_spaces(int* allocated) {
  __shared__ int fixed[4];
  extern __shared__ int extra[];
  int local[2] = {};
  EXPECT_EQ(classify(allocated), 1);
  EXPECT_EQ(classify(totals), 1);
  EXPECT_EQ(classify(fixed + threadIdx.x), 2);
  EXPECT_EQ(classify(extra), 2);
  EXPECT_EQ(classify(local + threadIdx.x), 4);
  EXPECT_EQ(classify(coefficients) & 6, 0);
  EXPECT(is_constant(coefficients + threadIdx.x));
  EXPECT(!is_constant(fixed) && !is_constant(local) && !is_constant(allocated));
}

CASE(address_space_predicates) { ask_spaces<<<1, 2, 16>>>(Buffer<int>().get()); }

__global__ void use_shared_offsets() {
  __shared__ int cells[32];
  unsigned offset = __cvta_generic_to_shared(&cells[threadIdx.x]), dynamic_bytes, total_bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(dynamic_bytes));
  asm("mov.u32 %0, %%total_smem_size;" : "=r"(total_bytes));
  EXPECT_EQ(dynamic_bytes, 200);
  EXPECT(total_bytes >= sizeof cells + 200 && total_bytes < 2048);
  EXPECT(offset < 1024 + total_bytes);
  EXPECT(__cvta_shared_to_generic(offset) == &cells[threadIdx.x]);
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(offset), "r"(threadIdx.x * 3) : "memory");
  __syncthreads();
  int next = 93;
  if (threadIdx.x < 31) asm volatile("ld.shared.u32 %0, [%1+4];" : "=r"(next) : "r"(offset));
  EXPECT_EQ(next, min(threadIdx.x + 1, 31u) * 3);
  EXPECT_EQ(cells[31 - threadIdx.x], (31 - threadIdx.x) * 3);
}

CASE(shared_addresses_fit_32_bits) { use_shared_offsets<<<3, 32, 200>>>(); }

__global__ void use_predicates(int* words) {
  __shared__ int cells[32];
  int t = threadIdx.x, old = -1;
  cells[t] = -1;
  asm volatile(
      "{ .reg .pred odd; setp.ne.s32 odd, %3, 0;"
      "  cp.async.ca.shared.global [%1], [%2], 4, odd; cp.async.wait_all;"
      "  @odd atom.global.add.u32 %0, [%2], 1; @!odd st.global.u32 [%2], 5; }"
      : "+r"(old)
      : "r"(unsigned(__cvta_generic_to_shared(cells + t))), "l"(words + t), "r"(t % 2)
      : "memory");
  EXPECT_EQ(cells[t], t % 2 ? 0 : 1000);
  EXPECT_EQ(old, t % 2 ? 1000 : -1);
  EXPECT_EQ(words[t], t % 2 ? 1001 : 5);
}

CASE(predicated_accesses) {
  use_predicates<<<1, 32>>>(Buffer<int>(std::vector<int>(32, 1000)).get());
}

struct Shape {
  __device__ virtual int corners() const = 0;
};
struct Triangle : Shape {
  __device__ int corners() const override { return 3; }
};
struct Neighbour : Shape {
  __device__ int corners() const override { return __shfl_xor_sync(0xaaaaaaaa, threadIdx.x, 2); }
};

__device__ __noinline__ int fibonacci(int n) {
  return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}
__device__ __noinline__ int corners_of(const Shape& shape) { return shape.corners(); }
__device__ int add_thread(int x) { return x + threadIdx.x; }
__device__ int (*chosen_function)(int) = add_thread;

__global__ void make_calls(int n) {
  EXPECT_EQ(fibonacci(n), 21);
  EXPECT_EQ(chosen_function(5), 5 + threadIdx.x);
  Triangle triangle;
  Neighbour neighbour;
  const Shape* shape = &triangle;
  if (threadIdx.x % 2) shape = &neighbour;
  EXPECT_EQ(corners_of(*shape), threadIdx.x % 2 ? threadIdx.x ^ 2 : 3);
}

CASE(recursion_and_indirect_calls) {
  EXPECT_OK(cudaDeviceSetLimit(cudaLimitStackSize, 8192));
  make_calls<<<1, 32>>>(8);
}

__global__ void allocate_pieces(int** pieces) {
  int* piece = static_cast<int*>(malloc(40));
  EXPECT(piece && reinterpret_cast<uintptr_t>(piece) % 16 == 0);
  for (int i = 0; i < 10; ++i) piece[i] = threadIdx.x + i;
  pieces[threadIdx.x] = piece;
  if (threadIdx.x == 0) pieces[blockDim.x] = static_cast<int*>(malloc(1 << 30));
}

__global__ void free_pieces(int** pieces) {
  EXPECT_EQ(pieces[threadIdx.x][9], threadIdx.x + 9);
  free(pieces[threadIdx.x]);
  // More than the heap holds, unless freed memory is used again.
  for (int round = 0; round < 40; ++round) {
    volatile char* piece = new char[4096];
    piece[4095] = round;
    EXPECT_EQ(piece[4095], round);
    delete[] piece;
  }
}

CASE(device_heap) {
  Buffer<int*> pieces(101);
  allocate_pieces<<<1, 100>>>(pieces.get());
  free_pieces<<<1, 100>>>(pieces.get());
  EXPECT(pieces.read()[100] == nullptr);
  EXPECT_ERROR(cudaErrorInvalidValue, cudaDeviceSetLimit(cudaLimitMallocHeapSize, 32 << 20));
}

__global__ void print() {
  int count = printf("print: %d %5.2f %s %c %lld %#x %-4u| %e %%\n", -int(threadIdx.x), 1.5f,
                     "text", 'c', 1ll << 40, 255, 7u, 1e10);
  EXPECT_EQ(count, 8);
  printf("print: again %u\n", threadIdx.x);
}

CASE(printf_appears_at_the_next_wait) {
  print<<<1, 2>>>();
  printf("print: host\n");
  EXPECT_OK(cudaDeviceSynchronize());
}

static void expect_sticky(cudaError_t error) {
  EXPECT_EQ(cudaDeviceSynchronize(), error);
  EXPECT_EQ(cudaGetLastError(), error);
  void* more;
  EXPECT_EQ(cudaMalloc(&more, 16), error);
  EXPECT_EQ(cudaDeviceSynchronize(), error);
}

__global__ void insist(unsigned limit) { assert(threadIdx.x < limit); }

FATAL_CASE(failed_assert) {
  insist<<<1, 6>>>(4);
  expect_sticky(cudaErrorAssert);
}

__global__ void give_up() { __trap(); }

FATAL_CASE(trap) {
  give_up<<<1, 1>>>();
  expect_sticky(cudaErrorLaunchFailure);
}

__global__ void write_through(int* pointer) { *pointer = 1; }

FATAL_CASE(illegal_address) {
  write_through<<<1, 1>>>(nullptr);
  expect_sticky(cudaErrorIllegalAddress);
}
