// Run under a guard that refuses each read of -1 and each write of 13. Prints what the kernels got.
#include <cstdio>

#define SHARED(pointer) unsigned(__cvta_generic_to_shared(pointer))

struct Large {
  int words[40];
};

__device__ __noinline__ int last_plus(Large large, int more) { return large.words[39] + more; }

__global__ void reads(const int* bad, const int* good, int* out) {
  int4 vector = {7, 7, 7, 7};
  vector = *reinterpret_cast<const int4*>(bad);
  *reinterpret_cast<int4*>(out) = vector;
  *reinterpret_cast<int4*>(out + 4) = *reinterpret_cast<const int4*>(bad);
  out[8] = last_plus(*reinterpret_cast<const Large*>(bad), 3);
  asm("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(out[9]), "=r"(out[10]) : "l"(bad));
  asm("ld.global.u32 %0, [%2]; ld.global.u32 %1, [%3];"
      : "=&r"(out[11]), "=r"(out[12])
      : "l"(bad), "l"(good));
  asm("{.reg .b32 t; ld.global.u32 t, [%1]; add.u32 %0, t, 2;}" : "=r"(out[13]) : "l"(bad));
  int kept = 4;
  asm("{.reg .pred p; setp.eq.u32 p, %4, 0; @p ld.u32 %0, [%2]; @!p ld.u32 %1, [%3];}"
      : "=&r"(out[14]), "+r"(kept)
      : "l"(bad), "l"(good), "r"(threadIdx.x));
  out[15] = kept;
}

__global__ void exchange(int* bad, int* out) {
  int expected = 1;
  while (!__atomic_compare_exchange_n(bad, &expected, 2, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
    ++out[0];
}

__global__ void matrix(int* out) {
  __shared__ alignas(16) int rows[8][4];
  rows[threadIdx.x / 4][threadIdx.x % 4] = threadIdx.x == 4 ? -1 : 5;
  __syncthreads();
  int word;
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
               : "=r"(word)
               : "r"(SHARED(rows[threadIdx.x % 8])));
  if (threadIdx.x < 2) out[threadIdx.x] = word;
}

__global__ void __cluster_dims__(1, 1, 1) copies(const int* bad, const int* good, int* out) {
  __shared__ alignas(16) int tile[16];
  __shared__ unsigned long long barrier;
  for (int& each : tile) each = 7;
  asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(SHARED(&barrier)) : "memory");
  asm volatile("fence.proxy.async;" ::: "memory");
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(SHARED(tile)), "l"(bad)
               : "memory");
  asm volatile("cp.async.wait_all;" ::: "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 40;" ::"r"(SHARED(&barrier)));
  for (int i = 1; i < 3; ++i)
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];" ::
            "r"(SHARED(tile + 4 * i)),
        "l"(i == 1 ? bad : good), "r"(SHARED(&barrier))
        : "memory");
  for (int i = 12; i < 14; ++i)
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
            SHARED(tile + i)),
        "r"(i), "r"(SHARED(&barrier))
        : "memory");
  int is_complete = 0;
  for (int tries = 0; tries < 1 << 20 && !is_complete; ++tries)
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
        : "=r"(is_complete)
        : "r"(SHARED(&barrier))
        : "memory");
  for (int i = 0; i < 14; ++i) out[i] = tile[i];
  out[14] = is_complete;
}

int main() {
  int *bad, *good, *out;
  cudaMallocManaged(&bad, 256), cudaMallocManaged(&good, 256), cudaMallocManaged(&out, 256);
  for (int i = 0; i < 64; ++i) bad[i] = -1, good[i] = 5, out[i] = 9;
  auto print = [&](const char* name, int count) {
    printf("%s %s", name, cudaGetErrorName(cudaDeviceSynchronize()));
    for (int i = 0; i < count; ++i) printf(" %d", out[i]), out[i] = 9;
    puts("");
  };
  reads<<<1, 1>>>(bad, good, out), print("reads", 16);
  exchange<<<1, 1>>>(bad, out), print("exchange", 1);
  matrix<<<1, 32>>>(out), print("matrix", 2);
  copies<<<1, 1>>>(bad, good, out), print("copies", 15);
}
