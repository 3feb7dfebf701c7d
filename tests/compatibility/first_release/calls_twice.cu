#include <cstdio>

__device__ int twice(const int* value);
__device__ int half = 21;
__global__ void show() { printf("%d\n", twice(&half)); }

int main() {
  show<<<1, 1>>>();
  return cudaDeviceSynchronize();
}
