// The arithmetic that LLVM has no instruction for: directed rounding and narrow number formats.
#include <xmmintrin.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "abi.h"

namespace instrument::cpu {
namespace {

// The operations, in the order of instrument/platforms/cpu/abi.py.
enum class Arithmetic : uint32_t { kAdd, kMultiply, kDivide, kSquareRoot, kMultiplyAdd };
enum class Format : uint32_t { kDouble, kFloat, kHalf, kBfloat, kTf32, kE4m3, kE5m2 };

struct Layout {
  int exponent_bits, fraction_bits;
  bool has_infinity;
};

constexpr Layout kLayouts[] = {{11, 52, true}, {8, 23, true}, {5, 10, true}, {8, 7, true},
                               {8, 10, true},  {4, 3, false}, {5, 2, true}};

template <class T>
T compute_rounded(Arithmetic operation, Rounding rounding, T a, T b, T c) {
  // Volatile keeps the arithmetic between the two changes of mode.
  volatile T x = a, y = b, z = c, result = 0;
  unsigned mode = _mm_getcsr();
  _mm_setcsr((mode & ~_MM_ROUND_MASK) | static_cast<unsigned>(rounding) * _MM_ROUND_DOWN);
  switch (operation) {
    case Arithmetic::kAdd:
      result = x + y;
      break;
    case Arithmetic::kMultiply:
      result = x * y;
      break;
    case Arithmetic::kDivide:
      result = x / y;
      break;
    case Arithmetic::kSquareRoot:
      result = std::sqrt(T{x});
      break;
    case Arithmetic::kMultiplyAdd:
      result = std::fma(T{x}, T{y}, T{z});
      break;
  }
  _mm_setcsr(mode);
  return result;
}

// Rounds a value to a format. A long double holds any double or 64-bit integer exactly, so this
// rounds only once.
uint64_t encode(long double value, Format format, Rounding rounding, bool saturates) {
  auto [exponent_bits, fraction_bits, has_infinity] = kLayouts[static_cast<int>(format)];
  uint64_t sign_bit = uint64_t{1} << (exponent_bits + fraction_bits), nan = sign_bit - 1;
  uint64_t overflow = has_infinity ? sign_bit - (uint64_t{1} << fraction_bits) : nan;
  if (std::isnan(value)) return nan;
  bool negative = std::signbit(value);
  uint64_t sign = negative ? sign_bit : 0;
  if (std::isinf(value)) return sign | (overflow - saturates);
  if (value == 0) return sign;

  int bias = (1 << (exponent_bits - 1)) - 1;
  int exponent = std::clamp(std::ilogb(value), 1 - bias, bias + 2);
  long double units = std::scalbn(std::fabs(value), fraction_bits - exponent);
  units = std::min(units, std::scalbn(1.0L, fraction_bits + 1));
  auto whole = static_cast<uint64_t>(units);
  long double rest = units - whole;
  bool truncates =
      rounding == Rounding::kZero || rounding == (negative ? Rounding::kUp : Rounding::kDown);
  if (rounding == Rounding::kNearest)
    whole += rest > 0.5L || (rest == 0.5L && whole % 2);
  else if (rounding == Rounding::kNearestAway)
    whole += rest >= 0.5L;
  else
    whole += !truncates && rest > 0;
  uint64_t magnitude = (uint64_t(exponent + bias - 1) << fraction_bits) + whole;
  return sign | std::min(magnitude, overflow - (saturates || truncates));
}

float in_low_half(uint32_t bits) {
  float carrier;
  memcpy(&carrier, &bits, sizeof carrier);
  return carrier;
}

float narrow(double value, Format format) {
  return in_low_half(encode(value, format, Rounding::kNearest, false));
}

}  // namespace
}  // namespace instrument::cpu

using namespace instrument::cpu;

extern "C" {

float __instrument_cpu_rounded_f32(uint32_t operation, Rounding rounding, float a, float b,
                                   float c) {
  return compute_rounded(Arithmetic{operation}, rounding, a, b, c);
}

double __instrument_cpu_rounded_f64(uint32_t operation, Rounding rounding, double a, double b,
                                    double c) {
  return compute_rounded(Arithmetic{operation}, rounding, a, b, c);
}

uint64_t __instrument_cpu_encode_real(double value, uint32_t format, Rounding rounding,
                                      uint32_t saturates) {
  return encode(value, Format{format}, rounding, saturates);
}

uint64_t __instrument_cpu_encode_integer(uint64_t value, uint32_t is_signed, uint32_t format,
                                         Rounding rounding) {
  long double exact = value;
  if (is_signed) exact = static_cast<int64_t>(value);
  return encode(exact, Format{format}, rounding, false);
}

double __instrument_cpu_decode(uint32_t bits, uint32_t format) {
  auto [exponent_bits, fraction_bits, has_infinity] = kLayouts[format];
  uint32_t sign_bit = 1u << (exponent_bits + fraction_bits), one = 1u << fraction_bits;
  uint32_t magnitude = bits & (sign_bit - 1), infinity = sign_bit - one;
  int exponent = magnitude >> fraction_bits, bias = (1 << (exponent_bits - 1)) - 1;
  if (has_infinity ? magnitude > infinity : magnitude == sign_bit - 1) return NAN;
  double value = has_infinity && magnitude == infinity
                     ? INFINITY
                     : std::scalbn(double(magnitude % one + (exponent ? one : 0)),
                                   std::max(exponent, 1) - bias - fraction_bits);
  return bits & sign_bit ? -value : value;
}

// Returns the position of the `offset`th set bit from `base`, as PTX's fns defines it.
uint32_t __instrument_cpu_find_nth_set(uint32_t mask, uint32_t base, int32_t offset) {
  if (offset == 0) return base < 32 && mask >> base & 1 ? base : ~0u;
  int step = offset > 0 ? 1 : -1;
  for (uint32_t position = base; position < 32; position += step)
    if (mask >> position & 1 && (offset -= step) == 0) return position;
  return ~0u;
}

// LLVM calls these for half and bfloat, and older versions of libgcc lack them. Such values travel
// in the low half of a float's register.
float __truncsfbf2(float value) { return narrow(value, Format::kBfloat); }
float __truncdfbf2(double value) { return narrow(value, Format::kBfloat); }
#if __GNUC__ < 12
float __truncsfhf2(float value) { return narrow(value, Format::kHalf); }
float __truncdfhf2(double value) { return narrow(value, Format::kHalf); }
float __extendhfsf2(float carrier) {
  uint32_t bits;
  memcpy(&bits, &carrier, sizeof bits);
  return __instrument_cpu_decode(bits, static_cast<uint32_t>(Format::kHalf));
}
#endif

}  // extern "C"
