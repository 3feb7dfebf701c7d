// Kernels whose names compilers mangle in different ways.
#include <concepts>
#include <type_traits>

template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
__global__ void enabled(T* p) {
  p[9] = 1;
}
template <std::integral T>
__global__ void constrained(T* p) {
  *p = 1;
}
template <class T>
  requires(sizeof(T) == 4)
__global__ void required(T* p) {
  *p = 1;
}
template <auto N>
__global__ void deduced(int* p) {
  *p = N;
}

template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
__attribute__((noinline)) T* allocate(int levels) {
  T* volatile p;
  if (levels)
    p = allocate<T>(levels - 1);
  else
    cudaMalloc(const_cast<T**>(&p), sizeof(T));
  return p;
}

int main() {
  int* p = allocate<int>(1);
  enabled<<<1, 1>>>(p);
  constrained<<<1, 1>>>(p);
  required<<<1, 1>>>(p);
  deduced<9><<<1, 1>>>(p);
  return cudaFree(p);
}
