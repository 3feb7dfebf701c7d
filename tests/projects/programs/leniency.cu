// What C++ leaves undefined, or clang cannot express, and works with nvcc.
#include <cstdio>

#pragma clang diagnostic ignored "-Wreturn-type"
#pragma clang diagnostic ignored "-Wsometimes-uninitialized"

__managed__ int out[2], counter;

__global__ void punned(short* halves, int* words) {
  *halves = 1;
  *words = 0x00030002;
  out[0] = halves[0], out[1] = halves[1];
}

__global__ void set_in_one_lane() {
  int ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(&counter, 1) + 7;
  ticket = __shfl_sync(~0u, ticket, 0);
  if (threadIdx.x == 31) out[0] = ticket, out[1] = counter;
}

__device__ int lacks_return(int* to) {
  if (*to > 100) return 1;
  *to = 9;
}
__global__ void falls_off_the_end() { lacks_return(out), out[1] = 2; }

__global__ void filled_bools(const bool* flags) { out[0] = flags[0] ? 5 : 6, out[1] = !flags[1]; }

__global__ void dynamic_after_static(int index) {
  __shared__ volatile char odd[3];
  extern __shared__ char dynamic[];
  odd[index] = 1;
  char* volatile start = dynamic;
  out[0] = size_t(start) % 16, out[1] = odd[index];
}

__global__ void double_buffer(int turn) {
  __shared__ int one[8], other[8];
  int* rows[] = {one, other + 1};
  struct {
    char tag;
    int* row;
  } view = {4, one};
  rows[turn][0] = 3, view.row[2] = view.tag;
  out[0] = other[1], out[1] = rows[turn ^ 1][2];
}

int main() {
  int* data;
  cudaMalloc(&data, 4);
  auto print = [](const char* name) {
    cudaDeviceSynchronize();
    printf("%s %d %d\n", name, out[0], out[1]);
  };
  punned<<<1, 1>>>(reinterpret_cast<short*>(data), data), print("punned");
  set_in_one_lane<<<1, 32>>>(), print("lane");
  falls_off_the_end<<<1, 1>>>(), print("return");
  cudaMemset(data, 2, 4);
  filled_bools<<<1, 1>>>(reinterpret_cast<bool*>(data)), print("bools");
  dynamic_after_static<<<1, 1, 16>>>(1), print("dynamic");
  double_buffer<<<1, 1>>>(1), print("buffers");
  cudaFree(data);
}
