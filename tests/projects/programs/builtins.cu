// Each maths builtin that nvcc accepts in device code, against the host's C library.
#include <cmath>
#include <cstdio>

#define ONE(f) BOTH(f, x)
#define TWO(f) BOTH(f, x, y)
#define BOTH(name, ...) CHECK(name, double, __VA_ARGS__) CHECK(name##f, float, __VA_ARGS__)
#define CHECK(name, Real, ...)                                             \
  {                                                                        \
    [[maybe_unused]] Real x = given[0], y = given[1], part = 0, other = 0; \
    [[maybe_unused]] int n = given[2];                                     \
    double result = (CALL(name)(__VA_ARGS__) PLUS);                        \
    note(#name, result + n + part + 2 * other);                            \
  }
#define PLUS
#ifdef __CUDA_ARCH__
#define CALL(name) __builtin_##name
#else
#define CALL(name) ::name
#endif

template <class Note>
__host__ __device__ void compute(const double* given, Note note) {
  // clang-format off
  ONE(acos) ONE(asin) ONE(asinh) ONE(atan) ONE(atanh) ONE(cbrt) ONE(ceil) ONE(cos) ONE(cosh)
  ONE(erf) ONE(erfc) ONE(exp) ONE(exp10) ONE(exp2) ONE(expm1) ONE(fabs) ONE(floor) ONE(ilogb)
  ONE(j0) ONE(j1) ONE(lgamma) ONE(llrint) ONE(llround) ONE(log) ONE(log10) ONE(log1p) ONE(log2)
  ONE(logb) ONE(lrint) ONE(lround) ONE(nearbyint) ONE(rint) ONE(round) ONE(sin) ONE(sinh)
  ONE(sqrt) ONE(tan) ONE(tanh) ONE(tgamma) ONE(trunc) ONE(y0) ONE(y1)
  TWO(atan2) TWO(copysign) TWO(fdim) TWO(fmax) TWO(fmin) TWO(fmod) TWO(hypot) TWO(nextafter)
  TWO(pow) TWO(remainder)
  BOTH(acosh, y) BOTH(fma, x, y, x) BOTH(fmod, y * 0x1p60f, 7)
  BOTH(frexp, y, &n) BOTH(jn, n, x) BOTH(ldexp, x, n) BOTH(modf, y, &part) BOTH(remquo, y, x, &n)
  BOTH(scalbln, x, n) BOTH(scalbln, x, -(1L << 40) * n) BOTH(scalbn, x, n) BOTH(yn, n, x)
#undef PLUS
#define PLUS , 0
  BOTH(sincos, x, &part, &other)
      // clang-format on
      note("powi", __builtin_powi(given[1], int(given[2])));
  __int128 wide = __int128(given[1] * 0x1p90);
  note("__int128", double(wide / int(given[2])) + float((unsigned __int128)wide));
}

__managed__ double results[200];

__global__ void on_device(double x, double y, double n) {
  double given[] = {x, y, n}, *next = results;
  compute(given, [&](const char*, double result) { *next++ = result; });
}

int main() {
  double given[] = {0.625, 2.75, 3};
  on_device<<<1, 1>>>(given[0], given[1], given[2]);
  cudaDeviceSynchronize();
  int count = 0;
  compute(given, [&](const char* name, double wanted) {
    double got = results[count++];
    if (!(fabs(got - wanted) <= 2e-6 * fabs(wanted))) printf("%s: %g, not %g\n", name, got, wanted);
  });
  printf("%d\n", count);
}
