// The calls that only a GPU has. `k` is 0 in the ok_ twin of each case, and 1 otherwise.
#include <cuda.h>

#include "require.h"

constexpr int N = 100;

__global__ void put(int* p, long index) { p[index] = 7; }
__global__ void cluster_size(int* p) {
#if __CUDA_ARCH__ >= 900
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(*p));
#endif
}

int main(int argc, char** argv) {
  int k = choose_twin(argc, argv), *p = zeroed(N), *kept = zeroed(N), *used = k ? p : kept;
  size_t rows = 10 + k;
  cudaChannelFormatDesc format = cudaCreateChannelDesc<int>();
  cudaArray_t array;
  cudaGraph_t graph;
  cudaGraphNode_t node;
  cudaGraphExec_t executable;
  CUcontext context;
  cudaMallocArray(&array, &format, 16, 16), cudaGraphCreate(&graph, 0), cuCtxGetCurrent(&context);
  CASE(to_array) REQUIRE(cudaMemcpy2DToArray(array, 0, 0, p, 40, 40, rows, cudaMemcpyDeviceToDevice) == k);  // BUG to_array out-of-bounds
  CASE(from_array) {
    cudaMemcpy3DParms copy{};
    copy.srcArray = array, copy.dstPtr = {p, 40, 40, 10}, copy.dstPos.x = 4 * k;
    copy.extent = {10, 10, 1}, copy.kind = cudaMemcpyDeviceToDevice;
    REQUIRE(cudaMemcpy3D(&copy) == k);  // BUG from_array out-of-bounds
  }
  CASE(write_value) REQUIRE(cuStreamWriteValue32(nullptr, CUdeviceptr(p + N - 1 + k), 1, 0) == k);  // BUG write_value out-of-bounds
  CASE(driver_graph) {
    long index = 0;
    void* arguments[] = {&kept, &index};
    CUDA_KERNEL_NODE_PARAMS kernel{nullptr, 1, 1, 1, 1, 1, 1, 0, arguments};
    cudaGetFuncBySymbol(&kernel.func, reinterpret_cast<void*>(put));
    REQUIRE(!cuGraphAddKernelNode(&node, graph, nullptr, 0, &kernel));
    CUDA_MEMSET_NODE_PARAMS fill{CUdeviceptr(k ? kept : p), 0, 0, 4, N, 1};
    REQUIRE(!cuGraphAddMemsetNode(&node, graph, nullptr, 0, &fill, context));
    REQUIRE(!cuGraphInstantiate(&executable, graph, 0));
    fill.dst = CUdeviceptr(used);
    REQUIRE(!cuGraphExecMemsetNodeSetParams(executable, node, &fill, context));  // BUG driver_graph use-after-free
    cudaFree(p);
    REQUIRE(cuGraphLaunch(executable, nullptr) == k);
  }
  CASE(conditional) {
    cudaGraphNodeParams branch{};
    branch.type = cudaGraphNodeTypeConditional, branch.conditional.size = 1;
    cudaGraphConditionalHandleCreate(&branch.conditional.handle, graph, 1, cudaGraphCondAssignDefault);
    REQUIRE(!cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &branch));
    cudaMemsetParams fill{used, 0, 0, 4, N, 1};
    REQUIRE(!cudaGraphAddMemsetNode(&node, branch.conditional.phGraph_out[0], nullptr, 0, &fill));  // BUG conditional use-after-free
    REQUIRE(!cudaGraphInstantiate(&executable, graph, 0));
    cudaFree(p);
    REQUIRE(cudaGraphLaunch(executable, nullptr) == k);
  }
  CASE(required_cluster) {
    int major = 0, size = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
    if (major < 9) return 0;
    cudaFuncSetAttribute(cluster_size, cudaFuncAttributeRequiredClusterWidth, 2);
    cudaFuncSetAttribute(cluster_size, cudaFuncAttributeRequiredClusterHeight, 1);
    cudaFuncSetAttribute(cluster_size, cudaFuncAttributeRequiredClusterDepth, 1);
    cluster_size<<<2, 1>>>(p);
    cudaMemcpy(&size, p, sizeof size, cudaMemcpyDefault);
    REQUIRE(!cudaGetLastError() && size == 2);
  }
  return cudaDeviceSynchronize();
}
