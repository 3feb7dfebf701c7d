// The calls that clang emits for OpenMP, on g++'s libgomp. A construct that needs any other call
// fails to link.
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <type_traits>
#include <utility>

extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
void GOMP_parallel_start(void (*body)(void*), void* data, unsigned threads);
void GOMP_parallel_end();
void GOMP_barrier();
void GOMP_critical_name_start(void** lock);
void GOMP_critical_name_end(void** lock);
bool GOMP_single_start();
bool GOMP_loop_dynamic_start(long begin, long end, long step, long chunk, long* from, long* to);
bool GOMP_loop_dynamic_next(long* from, long* to);
void GOMP_loop_end_nowait();
}

namespace {

constexpr int kMaxCaptures = 256, kMaxDepth = 64;
constexpr int kScheduleBits = 0xff, kStaticInChunks = 33, kStaticInSimdChunks = 45;

[[noreturn]] void exceed(int limit, const char* what) {
  fprintf(stderr, "instrument: error: OpenMP is limited to %d %s\n", limit, what);
  abort();
}

struct Region {
  void (*body)(int*, int*, ...);
  void* captures[kMaxCaptures];
};

// Runs a region's body. The caller removes the arguments, so passing too many does no harm.
template <size_t... Index>
void enter(const Region& region, std::index_sequence<Index...>) {
  int thread = omp_get_thread_num();
  region.body(&thread, &thread, region.captures[Index]...);
}

struct Loop {
  long begin, end, chunk;
  bool has_started;
};

struct Task {
  void* shared;
  int (*body)(int thread, Task*);
  int part;
  int (*destroy)(int thread, Task*);
};

thread_local int next_team_size;

Loop& current_loop() {
  static thread_local Loop loops[kMaxDepth];
  if (omp_get_level() >= kMaxDepth) exceed(kMaxDepth, "nested regions");
  return loops[omp_get_level()];
}

// Gives a thread its share of a static loop. clang numbers iterations in steps of 1, and `upper` is
// inclusive.
template <class T, class Step>
void share_statically(int schedule, int* has_last, T* lower, T* upper, Step* stride, Step chunk) {
  const __int128 thread = omp_get_thread_num(), threads = omp_get_num_threads();
  const __int128 first = *lower, count = *upper - first + 1;
  __int128 begin = count / threads * thread + std::min(thread, count % threads);
  __int128 size = count / threads + (thread < count % threads);
  *has_last = size > 0 && begin + size == count;
  *stride = Step(count);
  schedule &= kScheduleBits;
  if (schedule == kStaticInChunks || schedule == kStaticInSimdChunks) {
    size = std::max<Step>(chunk, 1);
    begin = std::min(size * thread, count);
    *has_last = (count - 1) / size % threads == thread;
    *stride = Step(size * threads);
  }
  *lower = T(first + begin);
  *upper = T(first + begin + size - 1);
}

template <class T, class Step>
int take_chunk(int* has_last, T* lower, T* upper, Step* stride) {
  Loop& loop = current_loop();
  long from, to;
  bool found = std::exchange(loop.has_started, true)
                   ? GOMP_loop_dynamic_next(&from, &to)
                   : GOMP_loop_dynamic_start(loop.begin, loop.end, 1, loop.chunk, &from, &to);
  if (!found) return GOMP_loop_end_nowait(), 0;
  *lower = T(from), *upper = T(to - 1), *stride = 1;
  *has_last = to == loop.end;
  return 1;
}

}  // namespace

#define ENTRY extern "C" __attribute__((weak))

ENTRY int __kmpc_global_thread_num(void*) { return omp_get_thread_num(); }
ENTRY void __kmpc_push_num_threads(void*, int, int threads) { next_team_size = threads; }
ENTRY void __kmpc_push_proc_bind(void*, int, int) {}

ENTRY void __kmpc_fork_call(void*, int count, void (*body)(int*, int*, ...), ...) {
  if (count > kMaxCaptures) exceed(kMaxCaptures, "outer variables in a region");
  Region region{body, {}};
  va_list captures;
  va_start(captures, body);
  for (int i = 0; i < count; ++i) region.captures[i] = va_arg(captures, void*);
  va_end(captures);
  GOMP_parallel(
      [](void* data) {
        enter(*static_cast<Region*>(data), std::make_index_sequence<kMaxCaptures>());
      },
      &region, std::exchange(next_team_size, 0), 0);
}

ENTRY void __kmpc_serialized_parallel(void*, int) {
  next_team_size = 0;
  GOMP_parallel_start([](void*) {}, nullptr, 1);
}
ENTRY void __kmpc_end_serialized_parallel(void*, int) { GOMP_parallel_end(); }

ENTRY void __kmpc_barrier(void*, int) { GOMP_barrier(); }
ENTRY void __kmpc_flush(void*) { std::atomic_thread_fence(std::memory_order_seq_cst); }
ENTRY void __kmpc_critical(void*, int, void** lock) { GOMP_critical_name_start(lock); }
ENTRY void __kmpc_end_critical(void*, int, void** lock) { GOMP_critical_name_end(lock); }
ENTRY int __kmpc_master(void*, int) { return omp_get_thread_num() == 0; }
ENTRY void __kmpc_end_master(void*, int) {}
ENTRY int __kmpc_single(void*, int) { return GOMP_single_start(); }
ENTRY void __kmpc_end_single(void*, int) {}

// The answer 1 makes each thread add its own part, here under a lock.
ENTRY int __kmpc_reduce_nowait(void*, int, int, size_t, void*, void*, void** lock) {
  return GOMP_critical_name_start(lock), 1;
}
ENTRY void __kmpc_end_reduce_nowait(void*, int, void** lock) { GOMP_critical_name_end(lock); }
ENTRY int __kmpc_reduce(void*, int, int, size_t, void*, void*, void** lock) {
  return GOMP_critical_name_start(lock), 1;
}
ENTRY void __kmpc_end_reduce(void*, int, void** lock) {
  GOMP_critical_name_end(lock);
  GOMP_barrier();
}

// Guided, automatic and run-time schedules are all dynamic.
#define LOOPS(suffix, T)                                                                           \
  ENTRY void __kmpc_for_static_init_##suffix(void*, int, int schedule, int* has_last, T* lower,    \
                                             T* upper, std::make_signed_t<T>* stride,              \
                                             std::make_signed_t<T>, std::make_signed_t<T> chunk) { \
    share_statically(schedule, has_last, lower, upper, stride, chunk);                             \
  }                                                                                                \
  ENTRY void __kmpc_dispatch_init_##suffix(void*, int, int, T lower, T upper,                      \
                                           std::make_signed_t<T>, std::make_signed_t<T> chunk) {   \
    current_loop() = {long(lower), long(upper) + 1, std::max<long>(chunk, 1), false};              \
  }                                                                                                \
  ENTRY int __kmpc_dispatch_next_##suffix(void*, int, int* has_last, T* lower, T* upper,           \
                                          std::make_signed_t<T>* stride) {                         \
    return take_chunk(has_last, lower, upper, stride);                                             \
  }
LOOPS(4, int32_t)
LOOPS(4u, uint32_t)
LOOPS(8, int64_t)
LOOPS(8u, uint64_t)
ENTRY void __kmpc_for_static_fini(void*, int) {}
ENTRY void __kmpc_dispatch_deinit(void*, int) {}

// A task runs as soon as it is made, which OpenMP allows.
ENTRY Task* __kmpc_omp_task_alloc(void*, int, int, size_t size, size_t shared_size,
                                  int (*body)(int, Task*)) {
  size = (size + 15) / 16 * 16;
  auto* task = static_cast<Task*>(calloc(1, size + shared_size));
  if (!task) abort();
  task->shared = reinterpret_cast<char*>(task) + size;
  task->body = body;
  return task;
}
ENTRY void __kmpc_omp_task_begin_if0(void*, int, Task*) {}
ENTRY void __kmpc_omp_task_complete_if0(void*, int thread, Task* task) {
  if (task->destroy) task->destroy(thread, task);
  free(task);
}
ENTRY int __kmpc_omp_task(void* place, int thread, Task* task) {
  bool is_new = task->part == 0;  // an untied task submits itself again for each of its parts
  task->body(thread, task);
  if (is_new) __kmpc_omp_task_complete_if0(place, thread, task);
  return 0;
}
ENTRY int __kmpc_omp_taskwait(void*, int) { return 0; }
ENTRY void __kmpc_taskgroup(void*, int) {}
ENTRY void __kmpc_end_taskgroup(void*, int) {}
