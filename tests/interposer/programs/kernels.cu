// Kernels that a program loads through the driver.
__device__ int offset;

extern "C" __global__ void fill(int* values) { values[threadIdx.x] = offset; }  // fills

#ifdef WITH_HOST_CODE
// Fills 32 values with this many threads, from a library or an object.
extern "C" void fill_by_nvcc(int* values, int threads) { fill<<<1, threads>>>(values); }
#endif
