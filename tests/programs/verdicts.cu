// Runs that must not pass as clean, and others like them that must. The argument picks one.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define CASE(name) if (!strcmp(argv[1], #name))

extern "C" int cublasSscal_v2(float* x), cublasCreate_v2();

__global__ void fill(int* a) { a[threadIdx.x] = 1; }
__global__ void increment(int* a) { a[threadIdx.x] += 1; }  // a read and a write
__global__ void positive(const int* a) {
  assert(a[threadIdx.x] > 0);  // the assertion
}
extern "C" __global__ void trapping(int* a) {
  a[threadIdx.x] = 1;
  __trap();
}
__device__ __noinline__ void opaque(int* a) {
  asm volatile("{.reg .u64 p; ld.u64 p, [%0]; st.u32 [p], 0;}" ::"l"(a) : "memory");
}
__global__ void undecodable(int* a) { opaque(a); }

int* allocate(int count) {
  int* a;
  cudaMalloc(&a, count * sizeof(int));  // the helper
  cudaMemset(a, 0, count * sizeof(int));
  return a;
}

int main(int, char** argv) {
  CASE(idle) return 0;
  CASE(orphan) {
    if (fork()) return 0;
    setsid();
    sleep(1);
    fill<<<1, 33>>>(allocate(32));
    cudaDeviceSynchronize();
    return 0;
  }
  CASE(child) {
    int status;
    if (fork()) return wait(&status), WEXITSTATUS(status);
    fill<<<1, atoi(argv[2])>>>(allocate(32));
    _exit(0);
  }
  int* a = allocate(32);  // the first caller
  int* b = allocate(64);  // the second caller
  CASE(clean) {
    for (int round = 0; round < 3; ++round) fill<<<1, 32>>>(a);
    increment<<<1, 32>>>(a);
  }
  CASE(graph) {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    cudaStreamCreate(&stream);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    fill<<<1, 32, 0, stream>>>(a);
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&ready, graph, 0);
    for (int round = 0; round < 3; ++round) cudaGraphLaunch(ready, stream);
  }
  CASE(refused) fill<<<1, 32>>>(a), fill<<<1, 2048>>>(a);
  CASE(undecodable) {
    cudaMemcpy(a, &b, sizeof b, cudaMemcpyDefault);
    undecodable<<<1, 1>>>(a);
  }
  CASE(only_library) cublasCreate_v2(), cublasSscal_v2(nullptr), cublasSscal_v2(nullptr);
  CASE(also_library) cublasSscal_v2(nullptr), fill<<<1, 32>>>(a);
  CASE(overrun) increment<<<1, 33>>>(a);
  CASE(longer_overrun) fill<<<1, 65>>>(b);
  CASE(assertion) positive<<<2, 32>>>(a);
  CASE(trap) trapping<<<1, 32>>>(a);
  CASE(descriptors) {
    for (int number = 3; number < 1024; ++number) {
      char link[64], path[4096] = {};
      snprintf(link, sizeof link, "/proc/self/fd/%d", number);
      if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".instrument."))
        dup2(open(argv[2], O_WRONLY | O_CREAT, 0644), number);
    }
    fill<<<1, 33>>>(a);
  }
  cudaDeviceSynchronize();
  cudaFree(a), cudaFree(b);
}
