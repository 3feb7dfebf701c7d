// Uses all that takes the CPU device many addresses: each heap, and many stacks and blocks.
#include <cooperative_groups.h>

#include <cstdio>

__global__ void sum(const int* in, int* total) {
  __shared__ int row[1024];
  row[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(total, row[1023]);
  if (threadIdx.x + blockIdx.x == 0) free(malloc(4));
}

__global__ void meet(int* total) {
  if (threadIdx.x == 0) atomicAdd(total, 1);
  cooperative_groups::this_grid().sync();
}

int main() {
  int *device, *managed, *pinned, each = 0, multiprocessors = 0;
  void* too_much;
  cudaMalloc(&device, 64 << 20), cudaMallocManaged(&managed, 8), cudaMallocHost(&pinned, 4096);
  for (int i = 0; i < 1024; ++i) pinned[i] = i;
  cudaMemcpy(device, pinned, 4096, cudaMemcpyDefault);
  managed[0] = managed[1] = 0;
  sum<<<32, 1024>>>(device, managed);

  int* met = managed + 1;
  void* arguments[] = {&met};
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, meet, 64, 0);
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0);
  cudaLaunchCooperativeKernel((void*)meet, each * multiprocessors, 64, arguments);
  printf("%s ", cudaGetErrorName(cudaDeviceSynchronize()));
  printf("%d %d %s\n", managed[0], *met, cudaGetErrorName(cudaMalloc(&too_much, 20ull << 30)));
  cudaFree(device), cudaFree(managed), cudaFreeHost(pinned);
}
