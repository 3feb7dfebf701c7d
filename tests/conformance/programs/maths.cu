// Functions whose last bits may differ between devices, against the host's long double ones.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "conformance.h"

constexpr int kPoints = 256;

// A function, its reference, the range to try, and the error allowed in units of the last place.
// clang-format off
#define FUNCTIONS(X) \
  X(float, sinf(x), sinl(x), -1e6, 1e6, 2) X(float, cosf(x), cosl(x), -9, 9, 2) \
  X(float, tanf(x), tanl(x), -9, 9, 4) X(float, expf(x), expl(x), -80, 80, 2) \
  X(float, logf(x), logl(x), 1e-3, 1e3, 1) X(float, powf(x, 2.5f), powl(x, 2.5), 0, 50, 4) \
  X(float, rsqrtf(x), 1 / sqrtl(x), 1e-3, 1e3, 2) X(float, cbrtf(x), cbrtl(x), -99, 99, 1) \
  X(float, tanhf(x), tanhl(x), -5, 5, 2) X(float, erff(x), erfl(x), -3, 3, 2) \
  X(float, atan2f(x, -2), atan2l(x, -2), -9, 9, 3) X(float, asinf(x), asinl(x), -1, 1, 2) \
  X(float, hypotf(x, 3), hypotl(x, 3), -9, 9, 3) X(float, tgammaf(x), tgammal(x), 0.1, 20, 5) \
  X(float, log1pf(x), log1pl(x), -0.9, 9, 1) X(float, __expf(x), expl(x), -2, 2, 5) \
  X(float, __log2f(x), log2l(x), 3, 99, 3) X(float, __fdividef(1, x), 1 / x, 1, 99, 2) \
  X(float, __sinf(x), sinl(x), 0.6, 2.5, 8) X(float, __frsqrt_rn(x), 1 / sqrtl(x), 1, 99, 1) \
  X(double, sin(x), sinl(x), -1e12, 1e12, 2) X(double, cos(x), cosl(x), -9, 9, 2) \
  X(double, exp(x), expl(x), -600, 600, 1) X(double, log(x), logl(x), 1e-3, 1e3, 1) \
  X(double, pow(x, -1.5), powl(x, -1.5), 0.1, 50, 2) X(double, rsqrt(x), 1 / sqrtl(x), 1, 99, 1) \
  X(double, atan(x), atanl(x), -9, 9, 2) X(double, erfc(x), erfcl(x), -3, 9, 5) \
  X(double, cbrt(x), cbrtl(x), -99, 99, 1) X(double, sinh(x), sinhl(x), -9, 9, 2) \
  X(half, hexp(x), expl(x), -5, 5, 1) X(half, hlog(x), logl(x), 2, 99, 1) \
  X(half, hsqrt(x), sqrtl(x), 0, 99, 1) X(half, hsin(x), sinl(x), 0.1, 3, 1) \
  X(half, half(3) / x, 3 / x, 1, 99, 1) X(__nv_bfloat16, hexp2(x), exp2l(x), -9, 9, 1) \
  X(__nv_bfloat16, hrsqrt(x), 1 / sqrtl(x), 1, 99, 1)
// clang-format on

template <class T>
constexpr int digits = sizeof(T) == 8 ? 53 : 24;
template <>
constexpr int digits<half> = 11;
template <>
constexpr int digits<__nv_bfloat16> = 8;

__global__ void evaluate(int function, double* values) {
  double& value = values[threadIdx.x];
#define X(type, expression, ...) \
  if (function-- == 0) {         \
    type x = value;              \
    value = double(expression);  \
  }
  FUNCTIONS(X)
#undef X
}

template <class T, class Reference>
static void check(int function, const char* name, Reference reference, double low, double high,
                  int allowed) {
  std::vector<double> points;
  for (int i = 0; i < kPoints; ++i)
    points.push_back(double(T(low + (high - low) * (i + 0.37) / kPoints)));
  Buffer<double> values(points);
  evaluate<<<1, kPoints>>>(function, values.get());
  std::vector<double> results = values.read();
  int outside = 0;
  for (int i = 0; i < kPoints; ++i) {
    long double wanted = reference(points[i]), unit = ldexpl(1, ilogbl(wanted) + 1 - digits<T>);
    // CUDA states its bounds against the correctly rounded result, which is half a unit more.
    outside += !(fabsl(results[i] - wanted) <= (allowed + 0.5) * unit);
  }
  if (outside) printf("  %s\n", name);
  EXPECT_EQ(outside, 0);
}

CASE(functions_within_their_error_bounds) {
  int function = 0;
#define X(type, expression, reference, ...) \
  check<type>(function++, #expression, [](long double x) { return reference; }, __VA_ARGS__);
  FUNCTIONS(X)
#undef X
}

struct NarrowSums {
  half2 halves;
  __nv_bfloat162 bfloats;
  half one_half;
  __nv_bfloat16 one_bfloat;
};

__global__ void add_narrow(NarrowSums* sums) {
  atomicAdd(&sums->halves, __floats2half2_rn(1, -0.5f));
  atomicAdd(&sums->bfloats, __floats2bfloat162_rn(2, -1));
  atomicAdd(&sums->one_half, half(0.25f));
  atomicAdd(&sums->one_bfloat, __nv_bfloat16(4.0f));
  EXPECT(float(__shfl_xor_sync(0xffffffff, half(threadIdx.x), 1)) == (threadIdx.x ^ 1));
}

CASE(half_and_bfloat16_atomics) {
  Buffer<NarrowSums> buffer;
  add_narrow<<<4, 32>>>(buffer.get());
  NarrowSums sums = buffer.first();
  EXPECT(float(sums.halves.x) == 128 && float(sums.halves.y) == -64);
  EXPECT(float(sums.bfloats.x) == 256 && float(sums.bfloats.y) == -128);
  EXPECT(float(sums.one_half) == 32 && float(sums.one_bfloat) == 512);
}

// CUDA's headers make these conversions in registers of 8 bits.
__global__ void convert_to_bytes(float small, float large) {
  EXPECT_EQ(__half2char_rz(small), -5);
  EXPECT_EQ(__half2char_rz(large), 127);
  EXPECT_EQ(__bfloat162uchar_rz(small), 0);
  EXPECT_EQ(__bfloat162uchar_rz(large), 200);
}

CASE(conversions_to_bytes) { convert_to_bytes<<<1, 1>>>(-5.75f, 200); }

using Wide = __int128;

__host__ __device__ __noinline__ Wide mix_wide(Wide a, Wide b) {
  return a / b + a % b * 3 + Wide((unsigned __int128)a / (unsigned __int128)b >> 8);
}

__global__ void divide_wide(Wide* values) {
  values[2 * threadIdx.x] = mix_wide(values[2 * threadIdx.x], values[2 * threadIdx.x + 1]);
}

// nvcc writes these out as chains of carries, which mix additions and subtractions.
CASE(division_of_128_bits) {
  std::vector<Wide> given;
  unsigned __int128 state = 1;
  for (int i = 0; i < 256; ++i) {
    state = state * 0xda942042e4dd58b5 * 0x9e3779b97f4a7c15 + 1;
    given.push_back(Wide(state) >> (i % 2 ? i / 2 % 110 + 8 : 8) | 1);
  }
  Buffer<Wide> values(given);
  divide_wide<<<1, 128>>>(values.get());
  std::vector<Wide> results = values.read();
  for (int i = 0; i < 256; i += 2) EXPECT(results[i] == mix_wide(given[i], given[i + 1]));
}

// C++ leaves these undefined, and on x86 they would trap or wrap. Programs count on the GPU's way.
__global__ void go_out_of_range(int zero, int thirty_two, float huge, int* results) {
  results[0] = 1u << thirty_two;
  results[1] = (zero - 8) >> (thirty_two + 1);
  results[2] = int(huge);
  results[3] = unsigned(-huge);
  results[4] = thirty_two / zero;
  results[5] = thirty_two % zero;
  results[6] = (thirty_two << 26) / (zero - 1);
}

CASE(out_of_range_operands) {
  Buffer<int> buffer(7);
  go_out_of_range<<<1, 1>>>(0, 32, 1e20f, buffer.get());
  std::vector<int> results = buffer.read();
  EXPECT_EQ(results[0], 0);
  EXPECT_EQ(results[1], -1);
  EXPECT_EQ(results[2], 0x7fffffff);
  EXPECT_EQ(results[3], 0);
}
