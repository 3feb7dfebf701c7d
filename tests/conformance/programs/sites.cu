// One of each kind of site, on a line of its own. This is only compiled, by clang and by nvcc.
#include <cuda_fp16.h>
#include <cuda_pipeline.h>

#include <cuda/atomic>

constexpr unsigned kAll = 0xffffffff;
__constant__ int table[64];

extern "C" __global__ void accesses(int* in, int* out, longlong2* wide, volatile int* flag, int n) {
  __shared__ int tile[64];
  out[0] = in[n];
  out[2] = __ldg(in + 1);
  out[4] = __ldcg(in + 2);
  out[6] = __ldcv(in + 3);
  __stcs(out + 8, n);
  __stcg(wide, __ldg(wide + 1));
  tile[n] = table[n];
  *flag = flag[1];
  __pipeline_memcpy_async(tile + 8, in + 8, 16);
  __pipeline_memcpy_async(tile + 16, in + 16, 8, 4);
  __syncthreads();
  out[10] = tile[threadIdx.x];
}

extern "C" __global__ void atomics(unsigned* out, unsigned* p, float* real, half2* pair, int n) {
  __shared__ unsigned long long wide[8];
  out[0] = atomicAdd(p, n);
  out[2] = atomicInc(p, n);
  out[4] = atomicDec_block(p, n);
  out[6] = atomicMin(p, n);
  out[8] = atomicMax_system(reinterpret_cast<int*>(p), n);
  out[10] = atomicExch(p, n);
  out[12] = atomicCAS(p, 1, n);
  out[14] = atomicCAS_block(p, 1, n);
  out[16] = atomicXor(wide + n, n);
  out[18] = atomicAdd(real, 1.0f);
  out[20] = atomicAdd_block(real, 1.0f);
  atomicAdd(pair, half2(1, 2));
  atomicOr(p, n);
}

extern "C" __global__ void orders(int* out, int* p, int n) {
  cuda::atomic_ref<int, cuda::thread_scope_device> device(*p);
  cuda::atomic_ref<int, cuda::thread_scope_block> block(p[1]);
  out[0] = device.load(cuda::memory_order_acquire);
  block.store(n, cuda::memory_order_release);
  out[2] = block.fetch_add(n, cuda::memory_order_acq_rel);
  out[4] = device.fetch_add(n, cuda::memory_order_relaxed);
  cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_block);
  __threadfence_block();
  __threadfence();
  __threadfence_system();
}

extern "C" __global__ void meetings(int* out, unsigned mask, int n) {
  __syncthreads();
  out[0] = __syncthreads_count(n);
  out[2] = __syncthreads_and(n);
  out[4] = __syncthreads_or(n);
  __barrier_sync(1);
  __barrier_sync_count(2, 64);
  __syncwarp(mask);
  out[6] = __shfl_sync(mask, n, 3);
  out[8] = __shfl_xor_sync(kAll, float(n), 1, 8);
  out[10] = __shfl_up_sync(kAll, n, 1);
  out[12] = __ballot_sync(mask, n);
  out[14] = __any_sync(mask, n);
  out[16] = __match_any_sync(mask, n);
  out[18] = __match_all_sync(mask, n, &n);
  out[20] = __reduce_max_sync(mask, n);
}
