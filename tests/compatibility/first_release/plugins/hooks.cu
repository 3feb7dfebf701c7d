// Adds up the bytes that a program reads: instrument run --hooks examples/hooks.cu app.cu
#include <cstdio>
#include <cstdlib>

__device__ unsigned long long device_bytes;
static unsigned long long host_bytes;

extern "C" __device__ void instrument_on_read(const void* address, size_t size, unsigned site) {
  atomicAdd(&device_bytes, size);
}

extern "C" void instrument_on_host_read(const void* address, size_t size, unsigned site) {
  host_bytes += size;
}

static void print_totals() {
  unsigned long long bytes = 0;
  cudaMemcpyFromSymbol(&bytes, device_bytes, sizeof bytes);
  fprintf(stderr, "read %llu bytes on the device and %llu on the host\n", bytes, host_bytes);
}

extern "C" void instrument_on_launch(const char* kernel, dim3 grid, dim3 block) {
  // Registered after CUDA has started, so that it runs before CUDA shuts down.
  [[maybe_unused]] static int once = atexit(print_totals);
  fprintf(stderr, "launch %s with %u blocks of %u threads\n", kernel, grid.x, block.x);
}
