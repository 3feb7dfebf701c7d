// One fault for each checker.
__global__ void scale(const float* in, float* out) {
  int i = threadIdx.x;
  out[i] = in[i + 1] / in[i];  // in[16] is unwritten, in[32] is past the end, and 0 / 0 is NaN
}

__global__ void swap(float* out) {
  __shared__ float last;
  last = out[2 * threadIdx.x % 32] + threadIdx.x;  // a race
  __syncthreads();
  if (threadIdx.x == 0) out[0] = last;
}

int main() {
  float *in, *out;
  cudaMalloc(&in, 32 * sizeof(float));
  cudaMalloc(&out, 32 * sizeof(float));
  cudaMemset(in, 0, 16 * sizeof(float));
  scale<<<1, 32>>>(in, out);
  swap<<<1, 64>>>(out);
  cudaFree(in);  // `out` leaks
}
