// Kernels that wait for each other, or for the host. Each case is right when `bug` is 0.

#include "../../memcheck/programs/cases.h"

// Each gives its own flag, and then waits for another's.
__global__ void meet(int bug, int* own, int* other, int* data) {
  __shared__ int row[64];
  row[threadIdx.x] = threadIdx.x;
  if (threadIdx.x == 0) {
    atomicExch(own, 1);
    while (!*static_cast<volatile int*>(other)) {
    }
  }
  if (!bug) __syncthreads();
  data[blockIdx.x * 64 + threadIdx.x] = row[63 - threadIdx.x];  // BUG first,second,behind,ring,host,graphs,graph_and_stream data-race
}
__global__ void fill(int* data) { data[blockIdx.x * blockDim.x + threadIdx.x] = 1; }
__global__ void give(int* flag) { atomicExch(flag, 1); }

cudaStream_t new_stream() {
  cudaStream_t stream;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  return stream;
}

template <class Work>
cudaGraphExec_t capture(cudaStream_t stream, Work work) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  work();
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&executable, graph);
  return executable;
}

int main(int argc, char** argv) {
  int bug = choose_twin(argc, argv);
  constexpr int kLarge = 4 << 20;
  int *flags = zeroed(64), *data = zeroed(64 * 128), *large = zeroed(kLarge), *from_host;
  cudaMallocHost(&from_host, sizeof(int));
  *from_host = 0;
  // Or CUDA would load each at its first launch, which may wait for the device.
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, meet);
  cudaFuncGetAttributes(&attributes, fill);
  cudaFuncGetAttributes(&attributes, give);
  cudaStream_t one = new_stream(), two = new_stream();
  cudaDeviceSynchronize();
  auto launch = [&](cudaStream_t stream, int is_faulty, int own, int other) { meet<<<2, 64, 0, stream>>>(is_faulty, flags + own, flags + other, data + 128 * own); };
  CASE(first) launch(one, bug, 0, 1), launch(two, 0, 1, 0);
  CASE(second) launch(one, 0, 0, 1), launch(two, bug, 1, 0);
  CASE(behind) {
    launch(one, bug, 0, 1);
    fill<<<1, 64, 0, one>>>(large);
    fill<<<1, 64, 0, two>>>(data + 128);
    give<<<1, 1, 0, two>>>(flags + 1);
  }
  CASE(ring) for (int index = 0; index < 4; ++index) launch(new_stream(), bug && index == 2, index, (index + 1) % 4);
  CASE(host) {  // the second launch needs a larger shadow than the first has
    meet<<<2, 64, 0, one>>>(bug, flags, from_host, data);
    fill<<<1, 64, 0, one>>>(large);
    *static_cast<volatile int*>(from_host) = 1;
  }
  CASE(graphs) {
    cudaGraphExec_t first = capture(one, [&] { launch(one, 0, 0, 1); });
    cudaGraphExec_t second = capture(two, [&] { launch(two, bug, 1, 0); });
    cudaGraphLaunch(first, one), cudaGraphLaunch(second, two);
  }
  CASE(graph_and_stream) {
    cudaGraphLaunch(capture(one, [&] { launch(one, bug, 0, 1); }), one);
    launch(two, 0, 1, 0);
  }
  return cudaDeviceSynchronize();
}
