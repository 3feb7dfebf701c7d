// Every way to allocate, free and copy. `k` is 0 in the ok_ twin of each case, and 1 otherwise.
#include <cuda.h>
#include <instrument/pool.h>

#include <csignal>
#include <cstdio>
#include <thread>
#include <vector>

#include "cases.h"

constexpr int N = 100, kBytes = N * sizeof(int);
__device__ int variable[N];
extern "C" int* foreign_allocate(size_t bytes);
extern "C" void foreign_free(void* memory);

__global__ void overrun(int* p, long index) {
  p[index] = 1;  // BUG pinned,managed,pitched,volume,stream_ordered,driver,registered,foreign,pool,graph,node,after_reset,threads,much_shared out-of-bounds
}
__global__ void use(int* p) {
  *p = 1;  // BUG reused,huge_freed,async_freed,pool_freed,graph_freed,across_reset use-after-free
}
__global__ void use_loaded(int** p) {
  **p = 1;  // BUG async_loaded use-after-free
}
__global__ void overrun_loaded(int** rows, int count, int faulty) {
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < count) rows[row][N - 1 + (row == faulty)] = 1;  // BUG many,foreign_loaded out-of-bounds
}
__global__ void everyone(int* p, int k) {
  p[N - 1 + k] = 1;  // BUG million,crash out-of-bounds
}
__global__ void with_shared(int* p) {
  extern __shared__ int room[];
  room[20000] = 1;
  *p = room[20000];
}

template <class T>
T* holding(const T& value) {
  T* device = zeroed<T>(1);
  cudaMemcpy(device, &value, sizeof value, cudaMemcpyDefault);
  return device;
}

template <class Work>
cudaGraphExec_t capture(cudaStream_t stream, Work work) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  work();
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&executable, graph, 0);
  return executable;
}

void allocations(int argc, char** argv, int k, cudaStream_t stream) {
  int* p = nullptr;
  long last = N - 1 + k;
  CASE(pinned) cudaMallocHost(&p, kBytes), overrun<<<1, 1>>>(p, last), cudaFreeHost(p);
  CASE(managed) cudaMallocManaged(&p, kBytes), overrun<<<1, 1>>>(p, last), cudaFree(p);
  CASE(pitched) {
    size_t pitch;
    cudaMallocPitch(&p, &pitch, kBytes, 3);
    overrun<<<1, 1>>>(p, 3 * pitch / sizeof(int) - 1 + k), cudaFree(p);
  }
  CASE(volume) {
    cudaPitchedPtr volume;
    cudaMalloc3D(&volume, {kBytes, 3, 2});
    overrun<<<1, 1>>>(static_cast<int*>(volume.ptr), 6 * volume.pitch / sizeof(int) - 1 + k), cudaFree(volume.ptr);
  }
  CASE(stream_ordered) cudaMallocAsync(&p, kBytes, stream), overrun<<<1, 1, 0, stream>>>(p, last), cudaFreeAsync(p, stream);
  CASE(registered) {
    static int memory[2 * N];
    cudaHostRegister(memory, kBytes, cudaHostRegisterMapped);
    cudaHostGetDevicePointer(&p, memory, 0);
    overrun<<<1, 1>>>(p, last), cudaDeviceSynchronize(), cudaHostUnregister(memory);
  }
  CASE(driver) {
    CUdeviceptr address;
    cuMemAlloc(&address, kBytes), overrun<<<1, 1>>>(reinterpret_cast<int*>(address), last), cuMemFree(address);
  }
  CASE(foreign) p = foreign_allocate(kBytes), overrun<<<1, 1>>>(p, last), cudaFree(p);
  CASE(foreign_loaded) overrun_loaded<<<1, 1>>>(holding(foreign_allocate(kBytes)), 1, k - 1);
  CASE(foreign_frees) foreign_free(zeroed(N)), p = zeroed(2 * N), overrun<<<1, 1>>>(p, 2 * N - 1);
  CASE(pool) {
    p = zeroed(10 * N);
    instrument_pool_allocate(p, kBytes), instrument_pool_allocate(p + 2 * N, kBytes);
    cudaMemset(p, 0, 10 * kBytes);
    overrun<<<1, 1>>>(p, k ? 2 * N : N - 1), cudaFree(p);
  }
  CASE(pool_freed) {
    p = zeroed(10 * N) + N;
    instrument_pool_allocate(p, kBytes), instrument_pool_free(p);
    if (!k) instrument_pool_allocate(p, 4);
    use<<<1, 1>>>(p);
  }
}

void lifetimes(int argc, char** argv, int k, cudaStream_t stream) {
  int *p = zeroed(N), on_host[2 * N];
  CASE(reused) {
    cudaFree(p);
    int* fresh = zeroed(N);
    use<<<1, 1>>>(k ? p : fresh);
  }
  CASE(huge_freed) {
    cudaMalloc(&p, 300 << 20);
    if (k) cudaFree(p);
    use<<<1, 1>>>(p);
  }
  CASE(churn) {
    for (int round = 0; round < 5000; ++round) {
      if (cudaMallocAsync(&p, 1 << 20, stream)) exit(3);
      use<<<1, 1, 0, stream>>>(p), cudaFreeAsync(p, stream);
    }
  }
  CASE(async_freed) {
    cudaMallocAsync(&p, kBytes, stream), use<<<1, 1, 0, stream>>>(p), cudaFreeAsync(p, stream);
    if (k) use<<<1, 1, 0, stream>>>(p);
  }
  CASE(async_loaded) {
    cudaMallocAsync(&p, kBytes, stream);
    int** holder = holding(p);
    use_loaded<<<1, 1, 0, stream>>>(holder), cudaFreeAsync(p, stream);
    if (k) use_loaded<<<1, 1, 0, stream>>>(holder);
  }
  CASE(twice) {
    cudaFree(p);
    if (k) cudaFree(p);  // BUG twice double-free
  }
  CASE(interior) cudaFree(p + k);                                                        // BUG interior invalid-free
  CASE(not_allocated) cudaFree(k ? on_host : p);                                         // BUG not_allocated invalid-free
  CASE(wrong_free) k ? cudaFreeHost(p) : cudaFree(p);                                    // BUG wrong_free invalid-free
  CASE(copy_to) cudaMemcpy(p, on_host, kBytes + k, cudaMemcpyHostToDevice);              // BUG copy_to out-of-bounds
  CASE(copy_from) cudaMemcpyAsync(on_host, p + k, kBytes, cudaMemcpyDefault, stream);    // BUG copy_from out-of-bounds
  CASE(copy_rows) cudaMemcpy2D(p, 40, on_host, 40, 40, 10 + k, cudaMemcpyHostToDevice);  // BUG copy_rows out-of-bounds
  CASE(copy_symbol) cudaMemcpyToSymbol(variable, on_host, kBytes + k);                   // BUG copy_symbol out-of-bounds
  CASE(copy_host) cudaMemcpy(k ? on_host : p, on_host + N, 4, cudaMemcpyHostToDevice);   // BUG copy_host host-pointer
  CASE(fill) cudaMemset(p, 0, kBytes + k);                                               // BUG fill out-of-bounds
  CASE(fill_freed) {
    if (k) cudaFree(p);
    cudaMemset(p, 0, 4);  // BUG fill_freed use-after-free
  }
  cudaStreamSynchronize(stream);
}

void under_strain(int argc, char** argv, int k, cudaStream_t stream) {
  int* p = zeroed(N);
  long last = N - 1 + k;
  CASE(graph) cudaGraphLaunch(capture(stream, [&] { overrun<<<1, 1, 0, stream>>>(p, last); }), stream);
  CASE(graph_freed) {
    cudaGraphExec_t graph = capture(stream, [&] { use<<<1, 1, 0, stream>>>(p); });
    cudaGraphLaunch(graph, stream);
    if (k) cudaFree(p);
    cudaGraphLaunch(graph, stream);
  }
  CASE(node) {
    cudaGraph_t graph;
    cudaGraphNode_t node;
    cudaGraphExec_t executable;
    void* arguments[] = {&p, &last};
    cudaKernelNodeParams launch{reinterpret_cast<void*>(overrun), 1, 1, 0, arguments, nullptr};
    cudaGraphCreate(&graph, 0), cudaGraphAddKernelNode(&node, graph, nullptr, 0, &launch);
    cudaGraphInstantiate(&executable, graph, 0), cudaGraphLaunch(executable, stream);
  }
  CASE(much_shared) {
    cudaFuncSetAttribute(with_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, 90000);
    with_shared<<<1, 1, 90000>>>(p), overrun<<<1, 1>>>(p, last);
    if (cudaGetLastError()) exit(3);
  }
  CASE(many) {
    std::vector<int*> rows(100000);
    for (int*& row : rows) cudaMalloc(&row, kBytes);
    int** on_device = zeroed<int*>(rows.size());
    cudaMemcpy(on_device, rows.data(), rows.size() * sizeof(int*), cudaMemcpyDefault);
    overrun_loaded<<<400, 256>>>(on_device, rows.size(), k ? 77777 : -1);
  }
  CASE(million) everyone<<<1000, 1000>>>(p, k);
  CASE(threads) {
    std::vector<std::thread> threads;
    for (int thread = 0; thread < 8; ++thread) {
      threads.emplace_back([=] {
        cudaStream_t own;
        cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking);
        for (int round = 0; round < 25; ++round) {
          int *mine, **holder;
          cudaMalloc(&mine, kBytes), cudaMalloc(&holder, sizeof mine);
          cudaMemcpyAsync(holder, &mine, sizeof mine, cudaMemcpyDefault, own);
          overrun<<<1, 1, 0, own>>>(mine, last), use_loaded<<<1, 1, 0, own>>>(holder);
          cudaFree(mine), cudaFree(holder);
        }
      });
    }
    for (std::thread& each : threads) each.join();
  }
  CASE(after_reset) {
    for (volatile int round = 0; round < 2; round = round + 1) overrun<<<1, 1>>>(zeroed(N), last), cudaDeviceReset();
  }
  CASE(across_reset) {
    cudaMalloc(&p, 64 << 20), use<<<1, 1>>>(p + (15 << 20)), cudaDeviceReset();
    if (k) use<<<1, 1>>>(p + (15 << 20));
  }
  CASE(crash) {
    everyone<<<1, 1>>>(p, k), cudaDeviceSynchronize();
    if (k) raise(SIGSEGV);
  }
}

int main(int argc, char** argv) {
  int k = choose_twin(argc, argv);
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  allocations(argc, argv, k, stream);
  lifetimes(argc, argv, k, stream);
  under_strain(argc, argv, k, stream);
  return cudaDeviceSynchronize();
}
