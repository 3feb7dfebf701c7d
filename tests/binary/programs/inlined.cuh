__device__ __forceinline__ float inner(const float* p, int i) { return p[i]; }

__device__ __forceinline__ float outer(const float* p, int i) {
  float first = inner(p, i);
  return first + p[i + 7];
}
