// Accesses, fences and barriers that are weaker than they look. Each kernel is right when `bug` is 0.
#include <cooperative_groups.h>
#include <cuda_fp16.h>

#include <cuda/atomic>

#include "../../memcheck/programs/cases.h"

// A volatile read that is no flag

__global__ void tested(int bug, int* out) {
  __shared__ volatile int row[64];
  row[threadIdx.x] = threadIdx.x;
  if (!bug) __syncthreads();
  if (row[threadIdx.x ^ 32] > 3) out[threadIdx.x] = 1;  // BUG tested data-race
}
__global__ void fenced_only(int bug, volatile int* row, int* out) {
  row[threadIdx.x] = threadIdx.x;
  __threadfence();
  if (!bug) __syncthreads();
  if (row[threadIdx.x ^ 32] > 3) out[threadIdx.x] = 1;  // BUG fenced_only data-race
  __threadfence();
}
__global__ void searched(int bug, int* out) {
  __shared__ volatile int row[64];
  row[threadIdx.x] = threadIdx.x;
  if (!bug) __syncthreads();
  int index = 0;
  while (index < 64 && row[index] != 40) ++index;  // BUG searched data-race
  out[threadIdx.x] = index;
}
__global__ void loop_bound(int bug, int* out) {
  __shared__ volatile int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  if (threadIdx.x == 0) count = 3;
  if (!bug) __syncthreads();
  for (int index = 0; index < count; ++index) out[threadIdx.x] += index;  // BUG loop_bound data-race
}
__global__ void counted(int bug, int* out) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  atomicAdd(&count, 1);
  if (!bug) __syncthreads();
  if (*static_cast<volatile int*>(&count) == 64) out[threadIdx.x] = 1;  // BUG counted data-race
}
__global__ void converges(int bug) {
  __shared__ volatile int changed;
  do {
    __syncthreads();
    if (threadIdx.x == 0) changed = 0;
    if (!bug) __syncthreads();
  } while (changed == 12345);  // BUG converges data-race
}

// Real polling, with no fence to give it away

__device__ bool is_set(volatile int* flag) {
  if (*flag) return true;
  return false;
}
__global__ void polls(volatile int* flags, int* out) {
  if (blockIdx.x == 0) {
    for (int index = threadIdx.x; index < 16; index += blockDim.x) flags[index] = 1;
    return;
  }
  for (int tries = 0; tries < 1 << 20 && !flags[0];) ++tries;
  while (!is_set(flags + 1)) __nanosleep(10);
  for (int seen = flags[2]; !seen;) seen = flags[2];
  for (int index = 3; index < 6;)
    if (flags[index]) ++index;
  for (int turn = 6; !flags[turn];) turn = turn == 6 ? 7 : 6;
  for (bool are_all_set = false; !are_all_set;) {
    are_all_set = true;
    for (int index = 8; index < 11; ++index)
      if (!flags[index]) are_all_set = false;
  }
  for (int round = 0; round < 2; ++round)
    while (__any_sync(~0u, flags[11 + round] == 0)) {
    }
  __shared__ int seen;
  do {
    __syncthreads();
    if (threadIdx.x == 0) seen = flags[13];
    __syncthreads();
  } while (!seen);
  for (int value = 0; !value; out[threadIdx.x] = value) asm volatile("ld.volatile.global.s32 %0, [%1];" : "=r"(value) : "l"(flags + 14));
}
__global__ void tests_once(int* data, volatile int* flags, int* most) {
  if (blockIdx.x == 0) {
    data[0] = 1;
    __threadfence();
    flags[0] = 1;
  } else if (flags[0]) {
    __threadfence();
    data[blockIdx.x] = data[0];
  }
  if (*static_cast<volatile int*>(most) < int(blockIdx.x)) atomicMax(most, blockIdx.x);
}

// Scopes. With no cluster launch, each block is a cluster of its own.

enum Fence { kDevice, kCluster, kSignal };
__device__ void fence(Fence which) {
  if (which == kDevice) __threadfence();
  if (which == kSignal) __atomic_signal_fence(__ATOMIC_SEQ_CST);
#if __CUDA_ARCH__ >= 900
  if (which == kCluster) asm volatile("fence.acq_rel.cluster;" ::: "memory");
#else
  if (which == kCluster) __threadfence_block();
#endif
}
__global__ void message(Fence before, Fence after, int* data, int* flag) {
  if (blockIdx.x + threadIdx.x == 0) {
    data[0] = 1;
    fence(before);
    atomicExch(flag, 1);
  } else {
    while (!atomicAdd(flag, 0)) {
    }
    fence(after);
    data[1] = data[0];  // BUG cluster_release,cluster_acquire,signal_release,signal_acquire data-race
  }
}
__global__ void cluster_atomic(int* total) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.relaxed.cluster.global.add.s32 [%0], 1;" ::"l"(total) : "memory");  // BUG cluster_atomic data-race
#endif
}
__global__ void cluster_barrier(int bug, int* data) {
#if __CUDA_ARCH__ >= 900
  for (int round = 0; round < 3; ++round) {
    data[threadIdx.x] = round;
    if (bug && round == 1)
      asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    else
      cooperative_groups::this_cluster().sync();
    data[64 + threadIdx.x] = data[threadIdx.x ^ 32];  // BUG relaxed_cluster_barrier data-race
    cooperative_groups::this_cluster().sync();
  }
#endif
}

enum Arrival { kOrdered, kRelaxedArrival, kRelaxedWait, kFenced };
__global__ void mbarrier(Arrival how, int* data) {
#if __CUDA_ARCH__ >= 900
  __shared__ unsigned long long word;
  unsigned barrier = __cvta_generic_to_shared(&word), is_ready = 0;
  if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier) : "memory");
  __syncthreads();
  if (threadIdx.x == 0) {
    data[0] = 1;
    if (how == kFenced) __threadfence_block();
    if (how == kRelaxedArrival || how == kFenced)
      asm volatile("mbarrier.arrive.relaxed.cta.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
    else
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
    return;
  }
#define WAIT(order)                                             \
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity" order \
               ".shared.b64 p, [%1], 0;"                        \
               "selp.u32 %0, 1, 0, p;}"                         \
               : "=r"(is_ready)                                 \
               : "r"(barrier)                                   \
               : "memory")
  while (!is_ready)
    if (how == kRelaxedWait || how == kFenced)
      WAIT(".relaxed.cta");
    else
      WAIT("");
  if (how == kFenced) __threadfence_block();
  data[1] = data[0];  // BUG relaxed_arrival,relaxed_wait data-race
#endif
}

__global__ void after_arrival(int bug, int* data) {
  if (threadIdx.x < 32) {
    if (!bug) atomicAdd(data, 1);
    asm volatile("bar.arrive 1, 64;" ::: "memory");
    if (bug) atomicAdd(data, 1);
  } else {
    asm volatile("bar.sync 1, 64;" ::: "memory");
    data[threadIdx.x] = data[0];  // BUG after_arrival data-race
  }
}
// Warp 2 hears from warp 0 at one barrier and warp 3 from warp 1 at another, which comes first.
__global__ void wrong_barrier(int bug, int* data, int* turn) {
  int warp = threadIdx.x / 32, pair = warp % 2;
  while (pair == 0 && !atomicAdd(turn, 0)) {
  }
  if (warp < 2) {
    data[threadIdx.x] = 1;
    asm volatile("bar.arrive %0, 64;" ::"r"(1 + pair) : "memory");
  } else {
    asm volatile("bar.sync %0, 64;" ::"r"(1 + pair) : "memory");
    data[threadIdx.x] = data[(threadIdx.x - 64) | 32 * bug];  // BUG wrong_barrier data-race
  }
  if (warp == 1) asm volatile("red.relaxed.gpu.global.add.s32 [%0], 1;" ::"l"(turn) : "memory");
}
// Blocks are given memory that earlier blocks have freed.
__global__ void reused_heap(int* total) {
  int* own = new int(blockIdx.x);
  atomicAdd(total, *own);
  delete own;
}
// The optimiser may not widen the product, whose overflow brings all threads to one word.
__global__ void overflow(int factor, int* out) {
  out[int(threadIdx.x) * factor * factor] = threadIdx.x;  // BUG overflow data-race
}

// Sizes

__device__ void add_both_ways(int bug, unsigned long long* word) {
  if (threadIdx.x == 0) atomicAdd(word, 1);
  if (!bug) __syncthreads();
  if (threadIdx.x) atomicAdd(reinterpret_cast<unsigned*>(word) + 1, 1);  // BUG sizes,sizes_in_shared data-race
}
__global__ void sizes(int bug, unsigned long long* word) { add_both_ways(bug, word); }
__global__ void sizes_in_shared(int bug) {
  __shared__ unsigned long long word;
  if (threadIdx.x == 0) word = 0;
  __syncthreads();
  add_both_ways(bug, &word);
}
__global__ void sizes_by_argument(unsigned long long* whole, unsigned* half) {
  blockIdx.x ? atomicAdd(whole, 1) : atomicAdd(half, 1);  // BUG sizes_by_argument data-race
}
// Packed atomics are atomic in each element, and libcu++ makes small ones out of large ones.
__global__ void sizes_that_agree(__half2* pair, short* small) {
  if (threadIdx.x % 2)
    atomicAdd(pair, __floats2half2_rn(1, 1));
  else
    atomicAdd(&pair->x, __float2half(1));
  cuda::atomic_ref<short, cuda::thread_scope_device> counter(*small);
  if (counter.load(cuda::memory_order_relaxed) < 100) counter.fetch_add(1, cuda::memory_order_relaxed);
}

// The read-only cache

__global__ void after_barrier(int bug, int* data, int* out) {
  data[threadIdx.x] = threadIdx.x;
  __syncthreads();
  out[threadIdx.x] = __ldg(data + (threadIdx.x ^ 1) + 64 * !bug);  // BUG after_barrier data-race
}
__global__ void own_write(int bug, float4* data, float* out) {
  if (bug) data->w = 1;
  asm volatile("ld.global.nc.f32 %0, [%1+12];" : "=f"(*out) : "l"(data));  // BUG own_write data-race
  data->w = 2;
}
__global__ void after_atomic(int bug, int* data, int* out) {
  atomicAdd(data + !bug, 1);
  __syncthreads();
  out[threadIdx.x] = __ldg(data);  // BUG after_atomic data-race
}

int run_case(int argc, char** argv) {
  int bug = choose_twin(argc, argv);
  int *data = zeroed(256), *flags = zeroed(64), *out = zeroed(64);
  auto* words = reinterpret_cast<unsigned long long*>(data);
  CASE(tested) tested<<<1, 64>>>(bug, out);
  CASE(fenced_only) fenced_only<<<1, 64>>>(bug, data, out);
  CASE(searched) searched<<<1, 64>>>(bug, out);
  CASE(loop_bound) loop_bound<<<1, 64>>>(bug, out);
  CASE(counted) counted<<<1, 64>>>(bug, out);
  CASE(converges) converges<<<1, 64>>>(bug);
  CASE(polls) polls<<<2, 32>>>(flags, out);
  CASE(tests_once) tests_once<<<8, 1>>>(data, flags, out);
  // Two threads of one block are in one cluster.
  CASE(cluster_release) message<<<1 + bug, 2 - bug>>>(kCluster, kDevice, data, flags);
  CASE(cluster_acquire) message<<<1 + bug, 2 - bug>>>(kDevice, kCluster, data, flags);
  CASE(signal_release) message<<<1, 2>>>(bug ? kSignal : kCluster, kCluster, data, flags);
  CASE(signal_acquire) message<<<1, 2>>>(kDevice, bug ? kSignal : kDevice, data, flags);
  CASE(cluster_atomic) cluster_atomic<<<1 + bug, 64>>>(data);
  CASE(relaxed_cluster_barrier) cluster_barrier<<<1, 64>>>(bug, data);
  CASE(relaxed_arrival) mbarrier<<<1, 2>>>(bug ? kRelaxedArrival : kOrdered, data);
  CASE(relaxed_wait) mbarrier<<<1, 2>>>(bug ? kRelaxedWait : kFenced, data);
  CASE(after_arrival) after_arrival<<<1, 64>>>(bug, data);
  CASE(wrong_barrier) wrong_barrier<<<1, 128>>>(bug, data, flags);
  CASE(reused_heap) reused_heap<<<2000, 1>>>(out);
  CASE(overflow) overflow<<<1, 64>>>(bug ? 65536 : 1, out);
  CASE(sizes) sizes<<<1, 64>>>(bug, words);
  CASE(sizes_in_shared) sizes_in_shared<<<1, 64>>>(bug);
  CASE(sizes_by_argument) sizes_by_argument<<<2, 32>>>(words, reinterpret_cast<unsigned*>(words + !bug));
  CASE(sizes_that_agree) sizes_that_agree<<<2, 32>>>(reinterpret_cast<__half2*>(data), reinterpret_cast<short*>(out));
  CASE(after_barrier) after_barrier<<<1, 64>>>(bug, data, out);
  CASE(own_write) own_write<<<1, 1>>>(bug, reinterpret_cast<float4*>(data), reinterpret_cast<float*>(out));
  CASE(after_atomic) after_atomic<<<1, 64>>>(bug, data, out);
  return cudaDeviceSynchronize();
}

int main(int argc, char** argv) { return run_each(run_case, argc, argv); }
