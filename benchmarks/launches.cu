// Prints what the host pays for a launch, in microseconds, for launch_cost.py.
#include "workloads/workload.h"

__global__ void empty() {}
__global__ void scale(int n, const float* x, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = 2 * x[i];
}

// The batches are short, so that no launch waits for room in the queue.
template <class Launch>
void time_launches(const char* name, Launch launch) {
  constexpr int kBatches = 101, kLaunches = 200;
  std::vector<double> queued, finished;
  for (int batch = 0; batch < kBatches; ++batch) {
    auto each = [start = std::chrono::steady_clock::now()] {
      std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
      return took.count() / kLaunches;
    };
    for (int i = 0; i < kLaunches; ++i) launch();
    queued.push_back(each());
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
    finished.push_back(each());
  }
  std::sort(queued.begin(), queued.end());
  std::sort(finished.begin(), finished.end());
  printf("%s, queued %.3f us\n", name, queued[kBatches / 2]);
  printf("%s, finished %.3f us\n", name, finished[kBatches / 2]);
}

int main() {
  int n = 32;
  float *x = upload(random_floats(n, 1)), *y = allocate<float>(n);
  time_launches("an empty kernel", [] { empty<<<1, 32>>>(); });
  time_launches("a kernel with two pointers", [&] { scale<<<1, 32>>>(n, x, y); });
  CHECK(cudaFree(x));
  CHECK(cudaFree(y));
}
