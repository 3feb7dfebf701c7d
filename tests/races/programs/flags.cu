// Races that fences, flags and locks prevent. Each kernel is right when `bug` is 0.
#include <cooperative_groups.h>

#include <cuda/atomic>

#include "../../memcheck/programs/cases.h"

namespace cg = cooperative_groups;
using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;

enum Slip { kNone, kNoRelease, kNarrowRelease, kNoAcquire, kNarrowAcquire, kLateWrite };

__device__ void fence(Slip slip, Slip missing, Slip narrow) {
  if (slip == narrow)
    __threadfence_block();
  else if (slip != missing)
    __threadfence();
}
__device__ void wait_for(int* flag, int value) {
  while (atomicAdd(flag, 0) != value) {
  }
}

__global__ void message(Slip slip, int* data, int* flag) {
  if (blockIdx.x == 0) {
    if (slip != kLateWrite) data[0] = 1;
    fence(slip, kNoRelease, kNarrowRelease);
    if (slip == kLateWrite) data[0] = 1;
    atomicExch(flag, 1);
  } else {
    wait_for(flag, 1);
    fence(slip, kNoAcquire, kNarrowAcquire);
    data[1] = data[0];  // BUG no_release,narrow_release,no_acquire,narrow_acquire,late_write data-race
  }
}
__global__ void volatile_flag(int bug, volatile int* data, volatile int* flag) {
  if (blockIdx.x == 0) {
    data[0] = 1;
    if (!bug) __threadfence();
    *flag = 1;
  } else {
    while (*flag == 0) {
    }
    data[1] = data[0];  // BUG volatile_flag data-race
    *flag = 0;
  }
}
__global__ void wrong_flag(int bug, int* data, int* flags) {
  if (blockIdx.x < 2) {
    data[blockIdx.x] = 1;
    __threadfence();
    atomicExch(flags + blockIdx.x, 1);
  } else {
    wait_for(flags + bug, 1);
    __threadfence();
    data[2] = data[0];  // BUG wrong_flag data-race
  }
}
__global__ void chain(int bug, int* data, int* flags) {
  if (blockIdx.x) {
    wait_for(flags + blockIdx.x - 1, 1);
    __threadfence();
  }
  data[blockIdx.x] = blockIdx.x ? data[0] + data[blockIdx.x - 1] : 1;  // BUG chain data-race
  bug&& blockIdx.x == 3 ? __threadfence_block() : __threadfence();
  atomicExch(flags + blockIdx.x, 1);
}
__global__ void last_block(int bug, int* partial, unsigned* done, int* out) {
  __shared__ bool is_last;
  partial[blockIdx.x * blockDim.x + threadIdx.x] = 1;
  if (!bug) __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicAdd(done, 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;
  for (int block = 0; block < gridDim.x; ++block) out[threadIdx.x] += partial[block * blockDim.x + threadIdx.x];  // BUG last_block data-race
  if (threadIdx.x == 5) *done = 0;
}
__global__ void through_warp(int bug, int* data, int* flag) {
  if (blockIdx.x == 0) {
    data[threadIdx.x] = 1;
    __syncwarp();
    if (threadIdx.x == 0) Flag(*flag).store(1, cuda::memory_order_release);
  } else {
    while (threadIdx.x == 0 && !Flag(*flag).load(cuda::memory_order_acquire)) {
    }
    bug ? void(__ballot_sync(~0u, 1)) : __syncwarp();
    data[32 + threadIdx.x] = data[31 - threadIdx.x];  // BUG through_warp data-race
  }
}
__global__ void orders(cuda::memory_order stores, cuda::memory_order loads, int* data, int* flag) {
  if (blockIdx.x == 0) {
    data[0] = 1;
    Flag(*flag).store(1, stores);
  } else {
    while (!Flag(*flag).load(loads)) {
    }
    data[1] = data[0];  // BUG relaxed_store,relaxed_load data-race
  }
}
template <cuda::thread_scope kScope>
__global__ void scoped_flag(int* data, int* flag) {
  cuda::atomic_ref<int, kScope> shared(*flag);
  if (blockIdx.x == 0)
    shared.fetch_add(1, cuda::memory_order_release);  // BUG scoped_flag data-race
  else
    data[0] = shared.fetch_add(1, cuda::memory_order_acquire);
}
__global__ void within_block(int bug, int* out) {
  __shared__ int data, flag;
  if (threadIdx.x == 0) flag = 0;
  __syncthreads();
  if (threadIdx.x == 32) {
    data = 1;
    if (!bug) __threadfence_block();
    atomicExch(&flag, 1);
  } else if (threadIdx.x == 0) {
    wait_for(&flag, 1);
    __threadfence_block();
    *out = data;  // BUG within_block data-race
  }
}
__global__ void grid_phases(int bug, int* data) {
  auto grid = cg::this_grid();
  int rank = grid.thread_rank();
  for (int round = 0; round < 4; ++round) {
    int other = data[(rank + 70) % grid.size()];
    if (!bug || round != 2) grid.sync();
    data[rank] = other + 1;  // BUG grid_phases data-race
    grid.sync();
  }
}
__global__ void named_barrier(int bug, int* data) {
  if (threadIdx.x < 32) {
    if (!bug) data[threadIdx.x] = 1;
    asm volatile("bar.arrive 1, 64;" ::: "memory");
    if (bug) data[threadIdx.x] = 1;
  } else if (threadIdx.x < 64) {
    asm volatile("bar.sync 1, 64;" ::: "memory");
    data[threadIdx.x] = data[threadIdx.x - 32];  // BUG named_barrier data-race
  }
}

// Locks

__device__ void take(int* lock, Slip slip = kNone) {
  while (atomicCAS(lock, 0, 1)) {
  }
  fence(slip, kNoAcquire, kNarrowAcquire);
}
__device__ void give(int* lock, Slip slip = kNone) {
  fence(slip, kNoRelease, kNarrowRelease);
  atomicExch(lock, 0);
}

__global__ void counter(Slip slip, int slipping, int* total, int* lock) {
  take(lock, blockIdx.x == slipping ? slip : kNone);
  *total += 1;  // BUG first_unfenced,last_unfenced,narrow_lock,unfenced_unlock data-race
  give(lock, slip == kNoRelease ? slip : kNone);
}
__global__ void many_locks(int bug, int* totals, int* locks) {
  int bucket = threadIdx.x % 5;
  int* lock = locks + (bug && blockIdx.x == 1 ? 5 + bucket : bucket);
  for (int round = 0; round < 2; ++round) {
    take(lock);
    totals[bucket] += 1;  // BUG many_locks data-race
    give(lock);
  }
}
// Whichever block has the lock first, the other's accesses are outside it.
__global__ void outside_section(int bug, int writer, int* data, int* lock) {
  take(lock);
  data[1 + blockIdx.x] = data[0];
  if (blockIdx.x == writer && !bug) data[0] = 1;
  give(lock);
  if (blockIdx.x == writer && bug) data[0] = 1;  // BUG first_outside,last_outside data-race
}
// What a queue hands over may be used outside its lock.
__global__ void queue(int* items, int* count, int* lock) {
  items[blockIdx.x] = 1;
  take(lock);
  int before = (*count)++;
  give(lock);
  if (before == gridDim.x - 1)
    for (int block = 0; block < gridDim.x; ++block) items[100] += items[block];
}
__global__ void block_wide_lock(int bug, int* data, int* lock) {
  if (threadIdx.x == 0) take(lock);
  __syncthreads();
  data[threadIdx.x] += 1;  // BUG block_wide_lock data-race
  if (!bug) __syncthreads();
  if (threadIdx.x == 0) give(lock);
}

int run_case(int argc, char** argv) {
  int bug = choose_twin(argc, argv);
  int *data = zeroed(4096), *flags = zeroed(64), *out = zeroed(64);
  auto slip = [&](Slip which) { return bug ? which : kNone; };
  CASE(no_release) message<<<2, 1>>>(slip(kNoRelease), data, flags);
  CASE(narrow_release) message<<<2, 1>>>(slip(kNarrowRelease), data, flags);
  CASE(no_acquire) message<<<2, 1>>>(slip(kNoAcquire), data, flags);
  CASE(narrow_acquire) message<<<2, 1>>>(slip(kNarrowAcquire), data, flags);
  CASE(late_write) message<<<2, 1>>>(slip(kLateWrite), data, flags);
  CASE(volatile_flag) volatile_flag<<<2, 1>>>(bug, data, flags);
  CASE(wrong_flag) wrong_flag<<<3, 1>>>(bug, data, flags);
  CASE(chain) chain<<<bug ? 5 : 30, 1>>>(bug, data, flags);
  CASE(last_block) last_block<<<40, 64>>>(bug, data, reinterpret_cast<unsigned*>(flags), out);
  CASE(through_warp) through_warp<<<2, 32>>>(bug, data, flags);
  CASE(relaxed_store) orders<<<2, 1>>>(bug ? cuda::memory_order_relaxed : cuda::memory_order_release, cuda::memory_order_acquire, data, flags);
  CASE(relaxed_load) orders<<<2, 1>>>(cuda::memory_order_seq_cst, bug ? cuda::memory_order_relaxed : cuda::memory_order_seq_cst, data, flags);
  CASE(scoped_flag)(bug ? scoped_flag<cuda::thread_scope_block> : scoped_flag<cuda::thread_scope_device>)<<<2, 1>>>(data, flags);
  CASE(within_block) within_block<<<1, 64>>>(bug, out);
  CASE(grid_phases) {
    void* arguments[] = {&bug, &data};
    cudaLaunchCooperativeKernel(reinterpret_cast<void*>(grid_phases), 4, 64, arguments);
  }
  CASE(named_barrier) named_barrier<<<1, 96>>>(bug, data);
  CASE(first_unfenced) counter<<<2, 1>>>(slip(kNoAcquire), 0, data, flags);
  CASE(last_unfenced) counter<<<2, 1>>>(slip(kNoAcquire), 1, data, flags);
  CASE(narrow_lock) counter<<<2, 1>>>(slip(kNarrowAcquire), 0, data, flags);
  CASE(unfenced_unlock) counter<<<4, 1>>>(slip(kNoRelease), -1, data, flags);
  CASE(many_locks) many_locks<<<3, 40>>>(bug, data, flags);
  CASE(first_outside) outside_section<<<2, 1>>>(bug, 0, data, flags);
  CASE(last_outside) outside_section<<<2, 1>>>(bug, 1, data, flags);
  CASE(queue) queue<<<20, 1>>>(data, out, flags);
  CASE(block_wide_lock) block_wide_lock<<<6, 64>>>(bug, data, flags);
  return cudaDeviceSynchronize();
}

int main(int argc, char** argv) { return run_each(run_case, argc, argv); }
