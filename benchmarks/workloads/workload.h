// Shared by the workloads: sizes from the command line, seeded inputs, timing and the verdict.
#pragma once
#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#define CHECK(call)                                                                   \
  do {                                                                                \
    cudaError_t status = (call);                                                      \
    if (status != cudaSuccess) {                                                      \
      fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, cudaGetErrorString(status)); \
      exit(3);                                                                        \
    }                                                                                 \
  } while (0)

// No argument gives a size that suits a CPU; "large" gives one that fills an H100.
inline int pick_size(int argc, char** argv, int small, int large) {
  return argc > 1 && !strcmp(argv[1], "large") ? large : small;
}

inline unsigned next_random(unsigned& state) {
  return (state = state * 1664525u + 1013904223u) >> 8;
}

inline std::vector<float> random_floats(size_t count, unsigned seed) {
  std::vector<float> values(count);
  for (float& value : values) value = next_random(seed) / 16777216.0f;
  return values;
}

template <class T>
T* allocate(size_t count) {
  T* device;
  CHECK(cudaMalloc(&device, count * sizeof(T)));
  return device;
}

template <class T>
T* upload(const std::vector<T>& host) {
  T* device = allocate<T>(host.size());
  CHECK(cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice));
  return device;
}

template <class T>
std::vector<T> download_and_free(T* device, size_t count) {
  std::vector<T> host(count);
  CHECK(cudaMemcpy(host.data(), device, count * sizeof(T), cudaMemcpyDeviceToHost));
  CHECK(cudaFree(device));
  return host;
}

// Median of three runs after one warm-up, by the host's clock from launch to the end of the
// synchronisation, so that whatever a tool does around a launch is counted too.
template <class Launch>
double median_ms(Launch launch) {
  std::vector<double> times;
  for (int run = 0; run < 4; ++run) {
    auto start = std::chrono::steady_clock::now();
    launch();
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
    std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
    if (run) times.push_back(took.count());
#ifdef PRINT_FIRST_LAUNCH
    if (!run) printf("first launch %.3f ms\n", took.count());
#endif
  }
  std::sort(times.begin(), times.end());
  return times[1];
}

inline bool close_to(double got, double want) {
  return std::fabs(got - want) <= 1e-3 * (1 + std::fabs(want));
}

inline int verdict(const char* name, bool correct, double ms) {
  printf("%s %s %.4f ms\n", name, correct ? "PASS" : "FAIL", ms);
  return !correct;
}
