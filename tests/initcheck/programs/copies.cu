// Copies to the host of memory that is not all written.
#include "cases.h"

struct Padded {
  int key;
  double value;
};

template <class T>
__global__ void fill(T* out, int skip) {
  if (threadIdx.x != skip) out[threadIdx.x] = T(kPoison);
}
__global__ void fill_padded(Padded* out, int skip) {
  out[threadIdx.x].key = 1;
  if (threadIdx.x != skip) out[threadIdx.x].value = 2;
}

void run_case(const char* name, bool ok) {
  constexpr cudaMemcpyKind kToHost = cudaMemcpyDeviceToHost;
  static int host[128];
  int *in = fresh(128), *pinned, skip = ok ? -1 : 5;
  cudaStream_t stream;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaMallocHost(&pinned, 256));

  CASE(last_element) {
    fill<<<1, 63 + ok>>>(in, -1);
    CHECK(cudaMemcpy(host, in, 256, kToHost));  // last_element
  }
  CASE(nothing_written) {
    if (ok) CHECK(cudaMemset(in, 0, 512));
    CHECK(cudaMemcpy(host, in, 512, kToHost));  // nothing_written
  }
  CASE(asynchronous) {
    fill<<<1, 64, 0, stream>>>(in, skip);
    CHECK(cudaMemcpyAsync(host, in, 256, kToHost, stream));  // asynchronous
  }
  CASE(pinned) {
    fill<<<1, 64>>>(in, skip);
    CHECK(cudaMemcpy(pinned, in, 256, kToHost));  // pinned
  }
  CASE(inferred) {
    fill<<<1, 64>>>(in, skip);
    CHECK(cudaMemcpy(fresh(128), in, 512, cudaMemcpyDefault));
    CHECK(cudaMemcpy(host, in, 256, cudaMemcpyDefault));  // inferred
  }
  CASE(rows) {
    fill<<<1, 8>>>(in, -1), fill<<<1, 8>>>(in + 64, skip);
    CHECK(cudaMemcpy2D(host, 32, in, 256, 32, 2, kToHost));  // rows
  }
  CASE(captured) {
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    fill<<<1, 64, 0, stream>>>(in, skip);
    CHECK(cudaMemcpyAsync(pinned, in, 256, kToHost, stream));  // captured
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&ready, graph));
    for (int round = 0; round < 3; ++round) CHECK(cudaGraphLaunch(ready, stream));
  }
  CASE(padded) {
    fill_padded<<<1, 32>>>(reinterpret_cast<Padded*>(in), skip);
    CHECK(cudaMemcpy(host, in, 32 * sizeof(Padded), kToHost));  // padded
  }
  CASE(one_padded) {
    fill_padded<<<1, 1>>>(reinterpret_cast<Padded*>(in), ok);
    if (!ok) CHECK(cudaMemcpy(in + 2, fresh(2), 8, cudaMemcpyDeviceToDevice));
    CHECK(cudaMemcpy(host, in, sizeof(Padded), kToHost));  // one_padded
  }
  CASE(byte) {
    fill<<<1, 11>>>(reinterpret_cast<char*>(in), ok ? -1 : 9);
    CHECK(cudaMemcpy(host, in, 11, kToHost));  // byte
  }
}
