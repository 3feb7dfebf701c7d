// Kernels with each attribute that becomes a directive of PTX, and parameters of awkward layouts.
#define KERNEL extern "C" __global__ void

struct alignas(64) Wide {
  int words[32];
};
struct Odd {
  char bytes[3];
};
struct alignas(16) Padded {
  int word;
};
struct Empty {};

KERNEL __launch_bounds__(128) threads(int* p) { p[threadIdx.x] = 1; }
KERNEL __launch_bounds__(128, 2) blocks(int* p) { p[threadIdx.x] = 1; }
KERNEL __launch_bounds__(64, 0) no_blocks(int* p) { p[threadIdx.x] = 1; }
KERNEL __launch_bounds__(128, 2, 4) cluster_rank(int* p) { p[threadIdx.x] = 1; }
KERNEL __maxnreg__(40) registers(int* p) { p[threadIdx.x] = 1; }
KERNEL __cluster_dims__(2) row(int* p) { p[threadIdx.x] = 1; }
KERNEL __cluster_dims__(2, 2) square(int* p) { p[threadIdx.x] = 1; }
KERNEL __cluster_dims__(2, 1, 3) __launch_bounds__(64) box(int* p) { p[threadIdx.x] = 1; }
KERNEL __cluster_dims__() any_cluster(int* p) { p[threadIdx.x] = 1; }

KERNEL __cluster_dims__(4, 1, 1) declared_first(int* p);
KERNEL declared_first(int* p) { p[threadIdx.x] = 1; }

template <int N>
__global__ void __cluster_dims__(2 * N, 1, 1) __maxnreg__(32 * N) dependent(int* p) {
  p[threadIdx.x] = N;
}
template __global__ void dependent<1>(int*);
template __global__ void dependent<2>(int*);

KERNEL layout(char a, short b, Wide wide, Odd odd, Padded padded, Empty, bool c, __int128 d,
              double e, int* p) {
  p[threadIdx.x] = a + b + wide.words[1] + odd.bytes[1] + padded.word + c + d + e;
}

KERNEL pragmas(int* p, int n) {
  asm volatile(".pragma \"enable_smem_spilling\";");
#pragma unroll 1
  for (int i = 0; i < n; ++i) p[i] = i;
}

#ifdef BLOCK_SIZES
KERNEL __block_size__((64, 2, 1)) block(int* p) { *p = 1; }
KERNEL __block_size__((64, 2, 1), (2, 1, 1)) block_and_cluster(int* p) { *p = 1; }
KERNEL __block_size__((32, 1, 1)) __cluster_dims__(2, 1, 1) block_then_cluster(int* p) { *p = 1; }
#endif

int main() {}
