// Launches through a kernel's handle: by the runtime API, or with -DDRIVER by the driver's.
#include <cuda.h>

__global__ void fill(int* values) {
  values[threadIdx.x] = threadIdx.x;  // overruns
  values[1] = threadIdx.x;            // races
}

int main() {
  int *values, status = cudaMalloc(&values, 4 * sizeof(int));
  void* arguments[] = {&values};
#ifdef DRIVER
  cudaFunction_t handle;
  void* launch;
  status |= cudaGetFuncBySymbol(&handle, (void*)fill);
  status |= cudaGetDriverEntryPointByVersion("cuLaunchKernel", &launch, 12000, cudaEnableDefault);
  status |= ((decltype(cuLaunchKernel)*)launch)(handle, 1, 1, 1, 5, 1, 1, 0, 0, arguments, 0);
#else
  cudaKernel_t handle;
  status |= cudaGetKernel(&handle, (void*)fill);
  status |= cudaLaunchKernel((void*)handle, 1, 5, arguments, 0, 0);
#endif
  return status | cudaDeviceSynchronize() | cudaFree(values);
}
