// Correct code that nvcc compiles into accesses which the source does not have. With an argument,
// each kernel has a fault instead.
#include "../../memcheck/programs/require.h"

struct Padded {
  char tag;
  double value;
  int last;
};
struct Bits {
  unsigned low : 3, high : 9;
};

__device__ int table[8];

__global__ void prepare(Padded* items, float4* points, Bits* bits, int is_faulty) {
  Padded& item = items[threadIdx.x];
  item.tag = 1, item.last = 3;
  if (!is_faulty) item.value = 2;
  points[threadIdx.x].x = points[threadIdx.x].y = 1;
  if (!is_faulty) points[threadIdx.x].w = 1;
  bits[threadIdx.x].high = threadIdx.x + table[0];
}

// It copies padding, and loads all four members of a point while another thread writes `z`.
__global__ void gather(const Padded* items, Padded* copies, float4* points, float* sums,
                       int is_faulty) {
  copies[threadIdx.x] = items[threadIdx.x];  // copies
  float4 point = points[threadIdx.x];        // loads the point
  sums[threadIdx.x] = point.x + point.y + point.w;
  (&points[31 - threadIdx.x].z)[-is_faulty] = 2 + threadIdx.x;
}

// It loads all of `row` and then selects, while the later words are unwritten, or being written.
__global__ void sum(int* result, int written, int summed) {
  __shared__ int row[4];
  if (threadIdx.x < written) row[threadIdx.x] = table[threadIdx.x];  // reads the table
  __syncthreads();
  if (threadIdx.x == 32) row[2] = 1;
  if (threadIdx.x > 1) return;
  int total = 0;
  for (int index = 0; index < 4; ++index) total += index < summed ? row[index] : 0;  // sums
  result[threadIdx.x] = total;
}

__global__ void meet(int* result, int count, int meeting) {
  if (threadIdx.x >= count) return;
  if (threadIdx.x < meeting) __syncthreads();  // meets
  result[threadIdx.x] = 1;
}

template <class T>
T* fresh() {
  T* values = nullptr;
  REQUIRE(!cudaMalloc(&values, 64 * sizeof(T)));
  return values;
}

int main(int count, char**) {
  int is_faulty = count > 1, *result = fresh<int>();
  // No kernel that uses the table has run, so it is not yet known for a variable.
  REQUIRE(!cudaMemset(result, 0, is_faulty ? 4 : 8));
  REQUIRE(!cudaMemcpyToSymbol(table, result, 8, 0, cudaMemcpyDeviceToDevice));
  Padded *items = fresh<Padded>(), on_host[32];
  float4* points = fresh<float4>();
  prepare<<<1, 32>>>(items, points, fresh<Bits>(), is_faulty);
  gather<<<1, 32>>>(items, fresh<Padded>(), points, fresh<float>(), is_faulty);
  sum<<<1, 64>>>(result, 2, is_faulty ? 4 : 2);
  meet<<<1, 64>>>(result, 48, is_faulty ? 32 : 48);
  REQUIRE(!cudaMemcpy(on_host, items, sizeof on_host, cudaMemcpyDeviceToHost));  // fetches
}
