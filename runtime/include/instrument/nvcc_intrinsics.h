// Device functions that clang's headers lack, or get wrong.
#pragma once
#pragma clang system_header

template <class T>
struct __instrument_exactly {
  typedef T type;
};

// clang's own are not volatile, so the optimiser would take them for constants.
#define __ldcg __instrument_ldcg
#define __ldcs __instrument_ldcs
#define __ldcv __instrument_ldcv

// Loads and stores with cache hints, for every size of scalar and vector.
#define __INSTRUMENT_LOAD(name, op)                                                               \
  template <class T>                                                                              \
  __device__ __forceinline__ T name(const T* address) {                                           \
    static_assert(16 % sizeof(T) == 0, "there is no such load");                                  \
    unsigned long long bits[2];                                                                   \
    unsigned word;                                                                                \
    if (sizeof(T) == 1) asm volatile(op ".u8 %0, [%1];" : "=r"(word) : "l"(address) : "memory");  \
    if (sizeof(T) == 2) asm volatile(op ".u16 %0, [%1];" : "=r"(word) : "l"(address) : "memory"); \
    if (sizeof(T) == 4) asm volatile(op ".u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory"); \
    if (sizeof(T) == 8)                                                                           \
      asm volatile(op ".u64 %0, [%1];" : "=l"(bits[0]) : "l"(address) : "memory");                \
    if (sizeof(T) == 16)                                                                          \
      asm volatile(op ".v2.u64 {%0, %1}, [%2];"                                                   \
                   : "=l"(bits[0]), "=l"(bits[1])                                                 \
                   : "l"(address)                                                                 \
                   : "memory");                                                                   \
    T value;                                                                                      \
    __builtin_memcpy(&value, sizeof(T) < 8 ? (void*)&word : (void*)bits, sizeof(T));              \
    return value;                                                                                 \
  }
#define __INSTRUMENT_STORE(name, op)                                                               \
  template <class T>                                                                               \
  __device__ __forceinline__ void name(T* address, typename __instrument_exactly<T>::type value) { \
    static_assert(16 % sizeof(T) == 0, "there is no such store");                                  \
    unsigned long long bits[2] = {};                                                               \
    __builtin_memcpy(bits, &value, sizeof(T));                                                     \
    unsigned word = bits[0];                                                                       \
    if (sizeof(T) == 1) asm volatile(op ".u8 [%0], %1;" ::"l"(address), "r"(word) : "memory");     \
    if (sizeof(T) == 2) asm volatile(op ".u16 [%0], %1;" ::"l"(address), "r"(word) : "memory");    \
    if (sizeof(T) == 4) asm volatile(op ".u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");    \
    if (sizeof(T) == 8) asm volatile(op ".u64 [%0], %1;" ::"l"(address), "l"(bits[0]) : "memory"); \
    if (sizeof(T) == 16)                                                                           \
      asm volatile(op ".v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(bits[0]), "l"(bits[1])         \
                   : "memory");                                                                    \
  }
__INSTRUMENT_LOAD(__ldca, "ld.global.ca")
__INSTRUMENT_LOAD(__ldcg, "ld.global.cg")
__INSTRUMENT_LOAD(__ldcs, "ld.global.cs")
__INSTRUMENT_LOAD(__ldcv, "ld.global.cv")
__INSTRUMENT_LOAD(__ldlu, "ld.global.lu")
__INSTRUMENT_STORE(__stcg, "st.global.cg")
__INSTRUMENT_STORE(__stcs, "st.global.cs")
__INSTRUMENT_STORE(__stwb, "st.global.wb")
__INSTRUMENT_STORE(__stwt, "st.global.wt")
#undef __INSTRUMENT_LOAD
#undef __INSTRUMENT_STORE

// clang declares these for the device, and never defines them.
static inline __device__ double nan(const char* tag) { return __nv_nan((const signed char*)tag); }
static inline __device__ float nanf(const char* tag) { return __nv_nanf((const signed char*)tag); }

// g++ has these builtins, and clang does not.
#define __builtin_j0(...) ::j0(__VA_ARGS__)
#define __builtin_j0f(...) ::j0f(__VA_ARGS__)
#define __builtin_j1(...) ::j1(__VA_ARGS__)
#define __builtin_j1f(...) ::j1f(__VA_ARGS__)
#define __builtin_jn(...) ::jn(__VA_ARGS__)
#define __builtin_jnf(...) ::jnf(__VA_ARGS__)
#define __builtin_y0(...) ::y0(__VA_ARGS__)
#define __builtin_y0f(...) ::y0f(__VA_ARGS__)
#define __builtin_y1(...) ::y1(__VA_ARGS__)
#define __builtin_y1f(...) ::y1f(__VA_ARGS__)
#define __builtin_yn(...) ::yn(__VA_ARGS__)
#define __builtin_ynf(...) ::ynf(__VA_ARGS__)

// libdevice takes only an int, and clang's own get a larger exponent wrong.
#define __INSTRUMENT_SCALBLN(name, Real)                                                      \
  __device__ __forceinline__ Real name(Real x, long n) __attribute__((enable_if(true, ""))) { \
    return scalbn(x, int(n < INT_MIN ? INT_MIN : n > INT_MAX ? INT_MAX : n));                 \
  }
__INSTRUMENT_SCALBLN(scalbln, double)
__INSTRUMENT_SCALBLN(scalbln, float)
__INSTRUMENT_SCALBLN(scalblnf, float)
#undef __INSTRUMENT_SCALBLN
#ifdef __CUDA_ARCH__
#define __builtin_scalbln(...) ::scalbln(__VA_ARGS__)
#define __builtin_scalblnf(...) ::scalblnf(__VA_ARGS__)
#endif

template <int = 0>
__device__ __forceinline__ float __tanhf(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// clang's own are deleted when their result is unused; `enable_if` makes these the better match.
// CUDA promises atomicity only for each element.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define __INSTRUMENT_VECTOR_ADD(name)                                            \
  __device__ __forceinline__ float2 name(float2* to, float2 value)               \
      __attribute__((enable_if(true, ""))) {                                     \
    return {name(&to->x, value.x), name(&to->y, value.y)};                       \
  }                                                                              \
  __device__ __forceinline__ float4 name(float4* to, float4 value)               \
      __attribute__((enable_if(true, ""))) {                                     \
    return {name(&to->x, value.x), name(&to->y, value.y), name(&to->z, value.z), \
            name(&to->w, value.w)};                                              \
  }
__INSTRUMENT_VECTOR_ADD(atomicAdd)
__INSTRUMENT_VECTOR_ADD(atomicAdd_block)
__INSTRUMENT_VECTOR_ADD(atomicAdd_system)
#undef __INSTRUMENT_VECTOR_ADD
#endif

// LLVM takes every scoped minimum and maximum as signed.
#define __INSTRUMENT_UNSIGNED_ATOMIC(name, op)                                                 \
  __device__ __forceinline__ unsigned name(unsigned* to, unsigned value)                       \
      __attribute__((enable_if(true, ""))) {                                                   \
    asm volatile(op ".u32 %0, [%1], %2;" : "=r"(value) : "l"(to), "r"(value) : "memory");      \
    return value;                                                                              \
  }                                                                                            \
  __device__ __forceinline__ unsigned long long name(                                          \
      unsigned long long* to, unsigned long long value) __attribute__((enable_if(true, ""))) { \
    asm volatile(op ".u64 %0, [%1], %2;" : "=l"(value) : "l"(to), "l"(value) : "memory");      \
    return value;                                                                              \
  }
__INSTRUMENT_UNSIGNED_ATOMIC(atomicMin_block, "atom.cta.min")
__INSTRUMENT_UNSIGNED_ATOMIC(atomicMax_block, "atom.cta.max")
__INSTRUMENT_UNSIGNED_ATOMIC(atomicMin_system, "atom.sys.min")
__INSTRUMENT_UNSIGNED_ATOMIC(atomicMax_system, "atom.sys.max")
#undef __INSTRUMENT_UNSIGNED_ATOMIC

// From 13.4 on, CUDA's headers leave these to nvcc.
#define __INSTRUMENT_DOT_PRODUCT(name, T, op)                                    \
  extern "C" __device__ __forceinline__ T __nv_i##name##_impl(T a, T b, T sum) { \
    asm(op " %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));           \
    return sum;                                                                  \
  }
__INSTRUMENT_DOT_PRODUCT(dp4a_s_s, int, "dp4a.s32.s32")
__INSTRUMENT_DOT_PRODUCT(dp4a_u_u, unsigned, "dp4a.u32.u32")
__INSTRUMENT_DOT_PRODUCT(dp2a_lo_s_s, int, "dp2a.lo.s32.s32")
__INSTRUMENT_DOT_PRODUCT(dp2a_lo_u_u, unsigned, "dp2a.lo.u32.u32")
__INSTRUMENT_DOT_PRODUCT(dp2a_hi_s_s, int, "dp2a.hi.s32.s32")
__INSTRUMENT_DOT_PRODUCT(dp2a_hi_u_u, unsigned, "dp2a.hi.u32.u32")
#undef __INSTRUMENT_DOT_PRODUCT
extern "C" __device__ __forceinline__ size_t __nv_cvta_generic_to_param_impl(const void* address) {
  size_t offset;
  asm("cvta.to.param.u64 %0, %1;" : "=l"(offset) : "l"(address));
  return offset;
}
extern "C" __device__ __forceinline__ void* __nv_cvta_param_to_generic_impl(size_t offset) {
  void* address;
  asm("cvta.param.u64 %0, %1;" : "=l"(address) : "l"(offset));
  return address;
}
