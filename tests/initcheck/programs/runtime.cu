// Ways to allocate, copy and launch, and programs that are large or end badly.
#include <thread>

#include "cases.h"

__global__ void read(const int* in, size_t count, int* out) {
  size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (i < count) *out = in[i];  // read
}
__global__ void fill(int* out, int value) { out[threadIdx.x] = value; }
__global__ void read_each(int* const* arrays, int* out) {
  const int* array = arrays[blockIdx.x * blockDim.x + threadIdx.x];
  *out = *array;  // read_each
}
__global__ void read_then_trap(const int* in, int* out) {
  *out = *in;  // read_then_trap
  __trap();
}
__global__ void read_anywhere(const int* in, int* out) {
  atomicAdd(const_cast<int*>(in) + 1, *in);
  reinterpret_cast<char*>(const_cast<int*>(in))[9] = 1;
  reinterpret_cast<int4*>(out)[0] = reinterpret_cast<const int4*>(in)[1];
}

int* out;
void read_all(const void* in, size_t count, cudaStream_t stream = nullptr) {
  read<<<(count + 255) / 256, 256, 0, stream>>>(static_cast<const int*>(in), count, out);
}

template <class Record>
void replay(int times, Record record) {
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  record(stream);
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(&executable, graph, 0));
  while (times--) CHECK(cudaGraphLaunch(executable, stream));
}

int* early = fresh(64);

void copy_in_graph(void* to, const void* from, size_t size) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaGraphNode_t copy;
  CHECK(cudaGraphCreate(&graph, 0));
  CHECK(cudaGraphAddMemcpyNode1D(&copy, graph, nullptr, 0, to, from, size, cudaMemcpyDefault));
  CHECK(cudaGraphInstantiate(&executable, graph, 0));
  CHECK(cudaGraphLaunch(executable, nullptr));
  CHECK(cudaDeviceSynchronize());
}

void run_case(const char* name, bool ok) {
  int *a = fresh(64), *b = fresh(64), written = ok ? 64 : 63;
  std::vector<int> host(4096, kPoison);
  out = fresh(4);

  CASE(before_main) fill<<<1, written>>>(early, 1), read_all(early, 64);
  CASE(device_copy) {
    fill<<<1, written>>>(a, kPoison), fill<<<1, 64>>>(b, kPoison);
    CHECK(cudaMemcpy(b, a, 256, cudaMemcpyDeviceToDevice));
    read_all(b, 64);
  }
  CASE(pitched) {
    char* rows;
    size_t pitch;
    CHECK(cudaMallocPitch(&rows, &pitch, 40, 3));
    CHECK(cudaMemcpy2D(rows, pitch, host.data(), 40, 40, 2, cudaMemcpyHostToDevice));
    CHECK(cudaMemset2D(rows + 2 * pitch, pitch, 0, ok ? 40 : 39, 1));
    CHECK(cudaMemcpy2D(a, 40, rows, pitch, 40, 3, cudaMemcpyDeviceToDevice));
    read_all(a, 30);
  }
  CASE(volume) {
    cudaMemcpy3DParms copy{};
    CHECK(cudaMalloc3D(&copy.srcPtr, {16, 4, 4}));
    CHECK(cudaMemset3D(copy.srcPtr, 0xA9, {16, 4, ok ? 4u : 3u}));
    copy.dstPtr = {a, 16, 16, 4}, copy.extent = {16, 4, 4}, copy.kind = cudaMemcpyDeviceToDevice;
    CHECK(cudaMemcpy3D(&copy));
    read_all(a, 64);
  }
  CASE(managed) {
    CHECK(cudaMallocManaged(&a, 256));
    memset(a, 0xA9, 4 * written), read_all(a, 64);
  }
  CASE(pinned) {
    CHECK(cudaMallocHost(&a, 256));
    for (int i = 0; i < written; ++i) a[i] = kPoison ^ 1 << i % 32;
    read_all(a, 64);
  }
  CASE(staged) {
    CHECK(cudaMallocHost(&a, 256));
    memset(a, 0, 4 * written);
    CHECK(cudaMemcpy(b, a, 256, cudaMemcpyHostToDevice));
    memset(a, 0, 256), read_all(b, 64);
  }
  CASE(registered) {
    CHECK(cudaHostRegister(host.data(), 256, cudaHostRegisterMapped));
    CHECK(cudaHostGetDevicePointer(&b, host.data(), 0));
    read_all(b, 64), fill<<<1, written>>>(a, 1), read_all(a, 64);
  }
  CASE(stream_ordered) {
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    for (int round = 0; round < 3; ++round) {
      CHECK(cudaMallocAsync(&a, 256, stream));
      CHECK(cudaMemcpyAsync(a, host.data(), round ? 4 * written : 256, cudaMemcpyDefault, stream));
      read_all(a, 64, stream);
      CHECK(cudaFreeAsync(a, stream));
    }
  }
  CASE(captured)
  replay(3, [&](cudaStream_t stream) {
    CHECK(cudaMemsetAsync(a, 0, 4 * written, stream));
    CHECK(cudaMemcpyAsync(b, a, 256, cudaMemcpyDeviceToDevice, stream));
    read_all(b, 64, stream);
  });
  CASE(graph_allocation)
  replay(3, [&](cudaStream_t stream) {
    CHECK(cudaMallocAsync(&a, 256, stream));
    fill<<<1, written, 0, stream>>>(a, kPoison), read_all(a, 64, stream);
    CHECK(cudaFreeAsync(a, stream));
  });
  CASE(graph_nodes) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaGraphNode_t set, copy, kernel;
    size_t count = 64;
    void* arguments[] = {&b, &count, &out};
    cudaMemsetParams clear{a, 0, 0, 4, size_t(written), 1};
    cudaKernelNodeParams launch{(void*)read, 1, 64, 0, arguments, nullptr};
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGraphAddMemsetNode(&set, graph, nullptr, 0, &clear));
    CHECK(cudaGraphAddMemcpyNode1D(&copy, graph, &set, 1, b, a, 256, cudaMemcpyDeviceToDevice));
    CHECK(cudaGraphAddKernelNode(&kernel, graph, &copy, 1, &launch));
    CHECK(cudaGraphInstantiate(&executable, graph, 0));
    CHECK(cudaGraphLaunch(executable, nullptr));
  }
  CASE(node_over_written) {
    CHECK(cudaMemset(a, 0, 4 * written));
    CHECK(cudaMemset(b, 0, 256));
    copy_in_graph(b, a, 256), read_all(b, 64);
  }
  CASE(odd_node) {
    std::vector<unsigned> host(64, 1);
    host[63] = kPoison & 0xFF;
    copy_in_graph(a, host.data(), 253);
    if (ok) CHECK(cudaMemset(reinterpret_cast<char*>(a) + 253, 0, 3));
    read_all(a, 64);
  }
  CASE(batch) {
    CHECK(cudaMemset(a, 0, 4 * written));
    CHECK(cudaMemset(b, 0, 256));
    void* to[] = {b, b + 32};
    const void* from[] = {a, a + 32};
    size_t sizes[] = {128, 128}, first = 0;
    cudaMemcpyAttributes how{cudaMemcpySrcAccessOrderStream};
    CHECK(cudaMemcpyBatchAsync(to, from, sizes, 2, &how, &first, 1, cudaStreamPerThread));
    CHECK(cudaDeviceSynchronize());
    read_all(b, 64);
  }
  CASE(threads) {
    std::vector<std::thread> threads;
    for (int thread = 0; thread < 4; ++thread)
      threads.emplace_back([&] {
        cudaStream_t stream;
        CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        for (int round = 0; round < 50; ++round) {
          int* own = fresh(64);
          fill<<<1, written, 0, stream>>>(own, kPoison), read_all(own, 64, stream);
          CHECK(cudaStreamSynchronize(stream));
          CHECK(cudaFree(own));
        }
      });
    for (std::thread& thread : threads) thread.join();
  }
  CASE(many_allocations) {
    std::vector<int*> arrays(100000);
    for (size_t i = 0; i < arrays.size(); ++i) arrays[i] = ok || i % 1000 ? zeroed(1) : fresh(1);
    int** table = fresh<int*>(arrays.size());
    CHECK(cudaMemcpy(table, arrays.data(), 8 * arrays.size(), cudaMemcpyHostToDevice));
    read_each<<<1000, 100>>>(table, out);
  }
  CASE(million) read_all(ok ? zeroed(1000003) : fresh(1000003), 1000003);
  CASE(recycled_shadow) for (size_t megabytes : {9, 3, 20, 5}) {
    size_t count = megabytes << 18;
    a = fresh(count);
    CHECK(cudaMemset(a, 0, 4 * (count - !ok)));
    read_all(a + count - 64, 64);
    CHECK(cudaFree(a));
    fresh(1 << 18);
  }
  CASE(reset) for (int round = 0; round < 2; ++round) {
    a = fresh(64), out = fresh(1);
    fill<<<1, ok ? 64 : 61>>>(a, 1), read_all(a, 64);
    CHECK(cudaDeviceReset());
  }
  CASE(two_lines) {
    CHECK(cudaMalloc(&b, 256));  // second allocation
    read_all(a, 3), read_all(b, 5);
  }
  CASE(host_crash) read_all(a, 1), cudaDeviceSynchronize(), abort();
  CASE(kernel_crash) {
    read_then_trap<<<1, 1>>>(a, out);
    exit(cudaDeviceSynchronize() != cudaSuccess);
  }
  CASE(bad_copies) {
    REQUIRE(cudaMemcpy(a, b, size_t(1) << 40, cudaMemcpyDeviceToDevice) != cudaSuccess);
    REQUIRE(cudaMemset(a, 0, size_t(1) << 40) != cudaSuccess);
    REQUIRE(cudaFree(a + 1) != cudaSuccess);
    cudaGetLastError(), fill<<<1, written>>>(a, 1), read_all(a, 64);
  }
  CASE(wild) {
    CHECK(cudaFree(b));
    read_anywhere<<<1, 1>>>(b, out), read_anywhere<<<1, 1>>>((int*)0x7F0000001000, out);
    read_anywhere<<<1, 1>>>(a + (1 << 28), out), read_all(a, 1);
  }
}
