// The CUDA calls of pool.py. cases.py explains the marks.
__global__ void shift(int* target, const int* source, int n, int by) {
  int i = threadIdx.x;
  if (i >= n) return;
  // clang-format off
  int value = source[i];  // => after_free use-after-free => replayed_after_reuse use-after-free => overrun_in_a_replay out-of-bounds => reused_and_unwritten uninitialized-read
  target[i + by] = value + 1;  // => overrun out-of-bounds => overrun_in_a_replay out-of-bounds
  // clang-format on
}

__global__ void fetch(int* target, int* const* table, int at) {
  // clang-format off
  *target = table[0][at];  // => through_a_table use-after-free => reused_many_times use-after-free
  // clang-format on
}

static cudaStream_t stream;
static cudaGraphExec_t executable;

extern "C" {

void start(void** segment, size_t size, cudaStream_t* made) {
  cudaMalloc(segment, size), cudaStreamCreate(&stream), *made = stream;
}

void stop(void* segment) { cudaFree(segment); }

void put(void* target, const void* source, int size) {
  cudaMemcpyAsync(target, source, size, cudaMemcpyHostToDevice, stream);
}

void copy(int* target, const int* source, int n, int by) {
  shift<<<1, 128, 0, stream>>>(target, source, n, by);
}

void gather(int* target, int* const* table, int at) {
  fetch<<<1, 1, 0, stream>>>(target, table, at);
}

void capture(int* target, const int* source, int n) {
  cudaGraph_t graph;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  copy(target, source, n, 0);
  cudaStreamEndCapture(stream, &graph), cudaGraphInstantiate(&executable, graph);
}

void replay() { cudaGraphLaunch(executable, stream); }
}
