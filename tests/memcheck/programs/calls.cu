// Where allocations lie, and what CUDA's calls do under memcheck. `k` is 0 in the ok_ twin of each
// case, and 1 otherwise.
#include <cuda.h>
#include <instrument/pool.h>

#include <initializer_list>

#include "require.h"

constexpr int N = 100, kBytes = N * sizeof(int);
__device__ int variable[N];

__global__ void put(int* p, long index) {
  p[index] = 7;  // BUG lands_in_small,lands_in_large,lands_in_managed,driver_launch,driver_packed,driver_configured,second_context,graph_allocation out-of-bounds
}
__global__ void use(int* p) {
  *p = 1;  // BUG large_reused,managed_reused,pinned_reused,async_reused,long_after,context_destroyed,primary_reset,graph_memory_after use-after-free
}
__global__ void put_loaded(int** p, long index) { (*p)[index] = 7; }
__global__ void with_shared(int* p) {
  extern __shared__ int room[];
  room[0] = 1;
  *p = room[0];
}
__global__ void await(volatile int* flag) {
  while (!*flag) __nanosleep(1000);
}

int read(const int* device) {
  int value = 0;
  cudaMemcpy(&value, device, sizeof value, cudaMemcpyDefault);
  return value;
}

int* allocate(size_t count, int (*how)(void**, size_t)) {
  void* memory = nullptr;
  REQUIRE(!how(&memory, count * sizeof(int)));
  return static_cast<int*>(memory);
}
int plain(void** p, size_t bytes) { return cudaMalloc(p, bytes); }
int managed(void** p, size_t bytes) { return cudaMallocManaged(p, bytes); }
int pinned(void** p, size_t bytes) { return cudaMallocHost(p, bytes); }
int ordered(void** p, size_t bytes) { return cudaMallocAsync(p, bytes, 0); }

// Each part of an array is an allocation, and is indexed as if it were in the whole.
void index_parts_globally(long size, int (*how)(void**, size_t)) {
  int* parts[6];
  for (int*& part : parts) part = allocate(size, how);
  int** holder = zeroed<int*>(1);
  for (int* part : parts) {
    for (long first : {size, 2 * size, 5 * size, 17 * size + 64, -size, -3 * size}) {
      int* shifted = part - first;
      cudaMemset(part, 0, 2 * sizeof(int));
      cudaMemcpy(holder, &shifted, sizeof shifted, cudaMemcpyDefault);
      put<<<1, 1>>>(shifted, first), put_loaded<<<1, 1>>>(holder, first + 1);
      REQUIRE(read(part) == 7 && read(part + 1) == 7);
    }
  }
}

// The host takes a size in bytes for a count, or goes the wrong way.
void offset_wrongly(long size, int (*how)(void**, size_t), int k) {
  int* parts[9];
  for (int*& part : parts) part = allocate(size, how);
  for (long times : {2, 3, 4, -1, -2, -3}) put<<<1, 1>>>(parts[4] + k * times * size, 0);
}

void addresses(int argc, char** argv, int k) {
  CASE(small_parts) index_parts_globally(256, plain);
  CASE(large_parts) index_parts_globally(1 << 19, plain);
  CASE(managed_parts) index_parts_globally(1 << 10, managed);
  CASE(pinned_parts) index_parts_globally(1 << 10, pinned);
  CASE(ordered_parts) index_parts_globally(1 << 19, ordered);
  CASE(crowded_parts) {
    for (int count = 0; count < 5000; ++count) allocate(256, plain);
    index_parts_globally(256, plain);
  }
  CASE(lands_in_small) offset_wrongly(256, plain, k);
  CASE(lands_in_large) offset_wrongly(1 << 19, plain, k);
  CASE(lands_in_managed) offset_wrongly(1 << 10, managed, k);
  auto reuse = [&](int (*how)(void**, size_t), size_t count, cudaError_t (*release)(void*)) {
    int *old = allocate(count, how), *fresh = old;
    for (int round = 0; round < 3; ++round) release(fresh), fresh = allocate(count, how);
    use<<<1, 1>>>(k ? old : fresh);
  };
  CASE(large_reused) reuse(plain, 75 << 20, cudaFree);
  CASE(managed_reused) reuse(managed, 75 << 20, cudaFree);
  CASE(pinned_reused) reuse(pinned, 1 << 20, cudaFreeHost);
  CASE(async_reused) reuse(ordered, 75 << 20, [](void* p) { return cudaFreeAsync(p, 0); });
  CASE(long_after) {
    for (int count = 0; count < 5000; ++count) allocate(N, plain);
    int* old = allocate(N, plain);
    cudaFree(old);
    for (int round = 0; round < 6000; ++round) cudaFree(allocate(N, plain));
    use<<<1, 1>>>(k ? old : allocate(N, plain));
  }
  CASE(range) {
    int* p = zeroed(N);
    CUdeviceptr start;
    size_t size;
    cudaIpcMemHandle_t handle;
    REQUIRE(!cuMemGetAddressRange(&start, &size, CUdeviceptr(p + 1)));
    REQUIRE(start == CUdeviceptr(p) && size == kBytes && !cudaIpcGetMemHandle(&handle, p));
  }
}

void copies(int argc, char** argv, int k, cudaStream_t stream) {
  int *p = zeroed(N), *roomy = zeroed(2 * N), *locked = allocate(N, pinned), host[2 * N] = {};
  CUdeviceptr to = CUdeviceptr(p), from = CUdeviceptr(roomy);
  size_t rows = 10 + k, size = kBytes + k, first = 0;
  CASE(far_past) cudaMemcpy(p + k * 20000, host, 4, cudaMemcpyDefault);               // BUG far_past out-of-bounds
  CASE(far_ahead) cudaMemcpy(host, p - k * 20000, 4, cudaMemcpyDefault);              // BUG far_ahead out-of-bounds
  CASE(null_host) cudaMemcpy(k ? nullptr : host, p, 4, cudaMemcpyDeviceToHost);       // BUG null_host null-pointer
  CASE(pinned_side) cudaMemcpy(locked, roomy, size, cudaMemcpyDeviceToHost);          // BUG pinned_side out-of-bounds
  CASE(pinned_end) cudaMemcpy(roomy, locked + N - 1 + k, 4, cudaMemcpyHostToDevice);  // BUG pinned_end out-of-bounds
  CASE(pinned_freed) {
    if (k) cudaFreeHost(locked);
    cudaMemcpyAsync(p, locked, 4, cudaMemcpyHostToDevice, stream);  // BUG pinned_freed use-after-free
  }
  CASE(peer) cudaMemcpyPeerAsync(p, 0, roomy, 0, size, stream);  // BUG peer out-of-bounds
  CASE(peer_volume) {
    cudaMemcpy3DPeerParms copy{};
    copy.dstPtr = {p, 40, 40, 5}, copy.srcPtr = {roomy, 40, 40, 5}, copy.extent = {40, 5, 2ul + k};
    REQUIRE(cudaMemcpy3DPeer(&copy) == k);  // BUG peer_volume out-of-bounds
  }
  CASE(batch) {
    void* targets[] = {locked, p};
    const void* sources[] = {roomy, roomy};
    size_t sizes[] = {4, size};
    cudaMemcpyAttributes how{cudaMemcpySrcAccessOrderStream};
    REQUIRE(cudaMemcpyBatchAsync(targets, sources, sizes, 2, &how, &first, 1, stream) == k);  // BUG batch out-of-bounds
  }
  CASE(batch_volume) {
    cudaMemcpy3DBatchOp copy{};
    copy.src.type = copy.dst.type = cudaMemcpyOperandTypePointer;
    copy.src.op.ptr = {roomy}, copy.dst.op.ptr = {p, 40, 0};
    copy.extent = {8, rows, 1}, copy.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    REQUIRE(cudaMemcpy3DBatchAsync(1, &copy, 0, stream) == k);  // BUG batch_volume out-of-bounds
  }
  CASE(driver_copy) cuMemcpyDtoDAsync(to, from, size, stream);          // BUG driver_copy out-of-bounds
  CASE(driver_host) cuMemcpyHtoD(k ? CUdeviceptr(host) : to, host, 4);  // BUG driver_host host-pointer
  CASE(driver_fill) cuMemsetD2D16Async(to, 40, 1, 20, rows, stream);    // BUG driver_fill out-of-bounds
  CASE(driver_rows) {
    CUDA_MEMCPY2D copy{};
    copy.srcMemoryType = CU_MEMORYTYPE_DEVICE, copy.srcDevice = to, copy.srcY = k;
    copy.dstMemoryType = CU_MEMORYTYPE_HOST, copy.dstHost = host;
    copy.srcPitch = copy.dstPitch = copy.WidthInBytes = 40, copy.Height = 10;
    REQUIRE(cuMemcpy2D(&copy) == k);  // BUG driver_rows out-of-bounds
  }
  CASE(driver_volume) {
    CUDA_MEMCPY3D copy{};
    copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    copy.srcDevice = from, copy.dstDevice = to, copy.dstZ = k, copy.Depth = 2;
    copy.srcPitch = copy.dstPitch = copy.WidthInBytes = 40;
    copy.srcHeight = copy.dstHeight = copy.Height = 5;
    REQUIRE(cuMemcpy3DAsync(&copy, stream) == k);  // BUG driver_volume out-of-bounds
  }
  cudaStreamSynchronize(stream);
}

template <class Work>
cudaGraph_t capture(cudaStream_t stream, Work work) {
  cudaGraph_t graph;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  work();
  REQUIRE(!cudaStreamEndCapture(stream, &graph));
  return graph;
}

cudaGraphExec_t ready(cudaGraph_t graph) {
  cudaGraphExec_t executable;
  REQUIRE(!cudaGraphInstantiate(&executable, graph, 0));
  return executable;
}

cudaGraphNode_t first_node(cudaGraph_t graph) {
  cudaGraphNode_t node;
  size_t count = 1;
  cudaGraphGetNodes(graph, &node, &count);
  return node;
}

// In each, `gone` is freed before the last launch, and the twin's graph no longer uses it by then.
void graphs(int argc, char** argv, int k, cudaStream_t stream) {
  int *gone = zeroed(N), *kept = zeroed(N), *source = zeroed(N), *used = k ? gone : kept;
  auto copying = [&](int* to) {
    return capture(stream, [&] {
      cudaMemcpyAsync(to, source, kBytes, cudaMemcpyDeviceToDevice, stream);  // BUG captured,cloned,child,updated,child_updated,enabled use-after-free
    });
  };
  auto launch = [&](cudaGraphExec_t executable) {
    REQUIRE(!cudaGraphLaunch(executable, stream));
    cudaFree(gone);
    REQUIRE(cudaGraphLaunch(executable, stream) == k && cudaGetLastError() == k);
  };
  cudaGraph_t graph;
  cudaGraphNode_t node;
  cudaGraphExecUpdateResultInfo result;
  cudaGraphCreate(&graph, 0);
  CASE(captured) launch(ready(copying(used)));
  CASE(cloned) cudaGraphClone(&graph, copying(used)), launch(ready(graph));
  CASE(child) cudaGraphAddChildGraphNode(&node, graph, nullptr, 0, copying(used)), launch(ready(graph));
  CASE(updated) {
    cudaGraphExec_t executable = ready(copying(k ? kept : gone));
    REQUIRE(!cudaGraphExecUpdate(executable, copying(used), &result));
    launch(executable);
  }
  CASE(child_updated) {
    cudaGraphAddChildGraphNode(&node, graph, nullptr, 0, copying(k ? kept : gone));
    cudaGraphExec_t executable = ready(graph);
    REQUIRE(!cudaGraphExecChildGraphNodeSetParams(executable, node, copying(used)));
    launch(executable);
  }
  CASE(enabled) {
    cudaGraphExec_t executable = ready(graph = copying(kept));
    REQUIRE(!cudaGraphNodeSetEnabled(executable, first_node(graph), 0));
    REQUIRE(!cudaGraphExecUpdate(executable, copying(gone), &result));
    if (k) cudaGraphNodeSetEnabled(executable, first_node(graph), 1);
    launch(executable);
  }
  cudaMemsetParams fill{k ? kept : gone, 0, 0, 4, N, 1};
  CASE(node_set) {
    cudaGraphAddMemsetNode(&node, graph, nullptr, 0, &fill);
    fill.dst = used, cudaGraphMemsetNodeSetParams(node, &fill);  // BUG node_set use-after-free
    launch(ready(graph));
  }
  CASE(node_updated) {
    cudaGraphExec_t executable = ready(graph = copying(k ? kept : gone));
    node = first_node(graph);
    cudaGraphExecMemcpyNodeSetParams1D(executable, node, used, source, 4, cudaMemcpyDeviceToDevice);  // BUG node_updated use-after-free
    launch(executable);
  }
  CASE(node_too_long) {
    cudaGraphAddMemsetNode(&node, graph, nullptr, 0, &fill);
    fill.width += k;
    REQUIRE(cudaGraphExecMemsetNodeSetParams(ready(graph), node, &fill) == k);  // BUG node_too_long out-of-bounds
  }
  CASE(any_node) {
    cudaGraphNodeParams any{};
    any.type = cudaGraphNodeTypeMemset, any.memset.dst = used;
    any.memset.elementSize = any.memset.width = any.memset.height = 1;
    cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &any);  // BUG any_node use-after-free
    launch(ready(graph));
  }
  CASE(symbol_node) {
    cudaGraphAddMemcpyNodeToSymbol(&node, graph, nullptr, 0, variable, used, 4, 8, cudaMemcpyDefault);  // BUG symbol_node use-after-free
    launch(ready(graph));
  }
  CASE(replays) {
    cudaGraphExec_t executable = ready(graph = capture(stream, [&] {
                                         use<<<1, 1, 0, stream>>>(kept);
                                         put<<<1, 1, 0, stream>>>(kept, 0), put<<<1, 1, 0, stream>>>(kept, 1);
                                       }));
    for (int round = 0; round < 3; ++round) cudaGraphLaunch(executable, stream);
    cudaGraphNodeSetEnabled(executable, first_node(graph), 0), cudaGraphLaunch(executable, stream);
  }
  cudaStreamSynchronize(stream);
}

void graph_memory(int argc, char** argv, int k, cudaStream_t stream) {
  int *p = nullptr, *q = nullptr;
  auto twice = [&](auto work) {
    cudaGraphExec_t executable = ready(capture(stream, work));
    cudaGraphLaunch(executable, stream), cudaGraphLaunch(executable, stream);
  };
  CASE(graph_allocation)
  twice([&] {
    cudaMallocAsync(&p, 10 * kBytes, stream), put<<<1, 1, 0, stream>>>(p, 10 * N - 1 + k), cudaFreeAsync(p, stream);
    cudaMallocAsync(&q, kBytes, stream), put<<<1, 1, 0, stream>>>(q, N - 1), cudaFreeAsync(q, stream);
  });
  CASE(graph_fill_freed)
  twice([&] {
    cudaMallocAsync(&p, kBytes, stream);
    if (k) cudaFreeAsync(p, stream);
    cudaMemsetAsync(p, 0, kBytes, stream);  // BUG graph_fill_freed use-after-free
    if (!k) cudaFreeAsync(p, stream);
  });
  CASE(graph_kernel_freed)
  twice([&] {
    cudaMallocAsync(&p, kBytes, stream), put<<<1, 1, 0, stream>>>(p, 0);
    if (k) cudaFreeAsync(p, stream);
    put<<<1, 1, 0, stream>>>(p, 1);  // BUG graph_kernel_freed use-after-free
    if (!k) cudaFreeAsync(p, stream);
  });
  CASE(graph_memory_after) {
    cudaGraphExec_t executable = ready(capture(stream, [&] { cudaMallocAsync(&p, kBytes, stream); }));
    for (int round = 0; round < 2; ++round) {
      cudaGraphLaunch(executable, stream), use<<<1, 1, 0, stream>>>(p);
      cudaStreamSynchronize(stream);
      REQUIRE(!(round ? cudaFreeAsync(p, stream) : cudaFree(p)));
    }
    if (k) use<<<1, 1, 0, stream>>>(p);
  }
  cudaStreamSynchronize(stream);
}

void launches(int argc, char** argv, int k, cudaStream_t stream) {
  struct {
    int* p;
    long index;
  } packed{zeroed(N), N - 1 + k};
  size_t size = sizeof packed;
  void* arguments[] = {&packed.p, &packed.index};
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_BUFFER_POINTER, &packed, CU_LAUNCH_PARAM_END};
  CUlaunchConfig one{1, 1, 1, 1, 1, 1, 0, stream};
  auto handle = [](auto* kernel) {
    CUfunction function;
    REQUIRE(!cudaGetFuncBySymbol(&function, reinterpret_cast<void*>(kernel)));
    return function;
  };
  CASE(driver_launch) {
    REQUIRE(!cuLaunchKernel(handle(put), 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
    REQUIRE(!cuLaunchCooperativeKernel(handle(put), 1, 1, 1, 1, 1, 1, 0, stream, arguments));
  }
  CASE(driver_packed) REQUIRE(!cuLaunchKernel(handle(put), 1, 1, 1, 1, 1, 1, 0, stream, nullptr, extra));
  CASE(driver_configured) REQUIRE(!cuLaunchKernelEx(&one, handle(put), arguments, nullptr));
  CASE(driver_attribute) {
    cuFuncSetAttribute(handle(with_shared), CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 90000);
    REQUIRE(!cuLaunchKernel(handle(with_shared), 1, 1, 1, 1, 1, 1, 90000, stream, arguments, nullptr));
  }
  if (argc > 1 && !strcmp(argv[1], "limit_lowered")) {  // it is incomplete, so it is no CASE
    for (int limit : {90000, 1000}) {
      cudaFuncSetAttribute(with_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, limit);
      with_shared<<<1, 1, 60000>>>(packed.p);
      puts(cudaGetErrorName(cudaGetLastError()));
    }
  }
  cudaStreamSynchronize(stream);
}

void manners(int argc, char** argv, int k, cudaStream_t stream) {
  int *p = zeroed(N), host[2 * N] = {};
  CASE(refusal_is_last_error) {
    cudaMemset(p, 0, kBytes + k);  // BUG refusal_is_last_error out-of-bounds
    put<<<1, 1>>>(p, 0);
    REQUIRE(cudaPeekAtLastError() == k && cudaGetLastError() == k && !cudaGetLastError());
  }
  CASE(driver_has_no_last_error) {
    REQUIRE(cuMemsetD8(CUdeviceptr(p), 0, kBytes + k) == k && !cudaGetLastError());  // BUG driver_has_no_last_error out-of-bounds
  }
  CASE(last_error_stays) {
    REQUIRE(cudaSetDevice(1000) == cudaErrorInvalidDevice);
    cudaGraphLaunch(ready(capture(stream, [&] { put<<<1, 1, 0, stream>>>(p, 0); })), stream);
    cudaMemcpy(host, p, 4, cudaMemcpyDefault), cudaFree(p);
    REQUIRE(cudaGetLastError() == cudaErrorInvalidDevice && !cudaGetLastError());
    ready(capture(stream, [&] { put<<<1, 1, 0, stream>>>(nullptr, 0); }));
    REQUIRE(!cudaGetLastError());
  }
  CASE(out_of_memory) {
    REQUIRE(cudaMalloc(&p, 1ul << 44) == cudaErrorMemoryAllocation);
    REQUIRE(cudaGetLastError() == cudaErrorMemoryAllocation);
  }
  CASE(frees_do_not_wait) {
    cudaStream_t other;
    cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
    int *flag = allocate(1, pinned), *early = allocate(N, ordered);
    instrument_pool_allocate(p, 4);
    cudaStreamSynchronize(0), *flag = 0;
    await<<<1, 1, 0, other>>>(flag);
    cudaFree(early), instrument_pool_free(p);
    for (int round = 0; round < 6; ++round) cudaMallocAsync(&p, 64 << 20, other), cudaFreeAsync(p, other);
    *static_cast<volatile int*>(flag) = 1;
  }
  CASE(free_in_capture) {
    for (int count = 0; count < 200; ++count) allocate(N, plain);
    for (int* each : {p, zeroed(N)}) {
      cudaGraph_t graph;
      cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
      REQUIRE(cudaFree(each) == cudaErrorStreamCaptureUnsupported);
      REQUIRE(cudaStreamEndCapture(stream, &graph) == cudaErrorStreamCaptureInvalidated);
      cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
      REQUIRE(!cudaFree(each) && !cudaStreamEndCapture(stream, &graph));
    }
  }
  CUcontext second;
  CASE(second_context) {
    int** holder = zeroed<int*>(1);
    cudaMemcpy(holder, &p, sizeof p, cudaMemcpyDefault), put_loaded<<<1, 1>>>(holder, 0);
    REQUIRE(!cuCtxCreate(&second, nullptr, 0, 0));
    int *own = zeroed(N), **own_holder = zeroed<int*>(1);
    cudaMemcpy(own_holder, &own, sizeof own, cudaMemcpyDefault);
    put_loaded<<<1, 1>>>(own_holder, 1), put<<<1, 1>>>(own, N - 1 + k);
    REQUIRE(read(own + 1) == 7 && !cuCtxDestroy(second));
    put_loaded<<<1, 1>>>(holder, 1);
    REQUIRE(read(p + 1) == 7);
  }
  CASE(context_destroyed) {
    REQUIRE(!cuCtxCreate(&second, nullptr, 0, 0));
    int* own = zeroed(N);
    use<<<1, 1>>>(own), cuCtxDestroy(second);
    use<<<1, 1>>>(k ? own : p);
  }
  CASE(primary_reset) {
    use<<<1, 1>>>(p), cuDevicePrimaryCtxReset(0), cudaSetDevice(0);
    int* fresh = zeroed(N);
    use<<<1, 1>>>(k ? p : fresh);
  }
}

int main(int argc, char** argv) {
  int k = choose_twin(argc, argv);
  addresses(argc, argv, k);  // before there is a context
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  copies(argc, argv, k, stream);
  graphs(argc, argv, k, stream);
  graph_memory(argc, argv, k, stream);
  launches(argc, argv, k, stream);
  manners(argc, argv, k, stream);
  return cudaDeviceSynchronize();
}
