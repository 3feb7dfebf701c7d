// Ways for a pointer to travel. `k` is 0 in the ok_ twin of each case, and 1 in the faulty one.
#include <cstdint>
#include <cstdio>
#include <initializer_list>

#include "cases.h"

constexpr int N = 128;
struct Span {
  int *begin, *end;
};
struct Node {
  Node* next;
  int value;
};
struct Table {
  int entries[8];
};
struct Pair {
  double first, second;
};

__constant__ int weights[4];
__device__ int first_variable[4], second_variable[4];
__device__ int* saved;
static __device__ const char* const kNames[] = {"one", "three"};

__device__ __noinline__ void store_in_callee(int* p, long i) {
  p[i] = 1;  // BUG callee_global,callee_shared,callee_local out-of-bounds
}
__device__ __noinline__ int* middle(int* p) { return p + N / 2; }
__device__ __noinline__ int sum_down(const int* p, int n) {
  if (n == 0) return 0;
  int last = p[n - 1];  // BUG recursion out-of-bounds
  return last + sum_down(p, n - 1);
}
__device__ int element(const int* p, int i) {
  return p[i];  // BUG constant_index out-of-bounds
}

__global__ void callee_global(int* a, long far, int k) { store_in_callee(a, k ? far : 0); }
__global__ void callee_shared(int* out, int k) {
  __shared__ int one[8], other[8];
  store_in_callee(other, 0);
  store_in_callee(one, 7 + k);
  *out = one[7] + other[0];
}
__global__ void callee_local(int* out, int k) {
  int digits[8] = {};
  store_in_callee(digits, 7 + k);
  *out = digits[7];
}
__global__ void returned(int* a, int k) {
  middle(a)[N / 2 - 1 + k] = 1;  // BUG returned out-of-bounds
}
__global__ void recursion(int* a, int* out, int k) { *out = sum_down(a + N - 3, 3 + k); }
__global__ void constant_index(int* out, int k) {
  int three[3] = {out[0], out[1], out[2]};
  *out = k ? element(three, 3) : element(three, 2);
}
__global__ void unused_result(int* a, int k) {
  [[maybe_unused]] int ignored = a[N - 1 + k];  // BUG unused_result out-of-bounds
}
__global__ void selected(int* a, int* b, long far, int k) {
  int* p = threadIdx.x ? a : b;
  p[threadIdx.x && k ? far : 0] = 1;  // BUG selected out-of-bounds
}
__global__ void swapped(int* a, int* b, int rounds, int k) {
  for (int round = 0; round < rounds; ++round) {
    a[N - 1 + (round == 3 && k)] = round;  // BUG swapped out-of-bounds
    int* held = a;
    a = b, b = held;
  }
}
__global__ void walked(Span span, int k) {
  for (int* p = span.begin; p != span.end + k; ++p) *p = 1;  // BUG walked out-of-bounds
}
__global__ void changed_struct(Span span, long far, int k) {
  span.begin += k ? far : 1;
  *span.begin = 1;  // BUG changed_struct out-of-bounds
}
__global__ void loaded(int** rows, long far, int k) {
  rows[0][k ? far : N - 1] = 1;  // BUG loaded out-of-bounds
}
__global__ void loaded_end(int** rows, int k) {
  rows[2][-N - k] = 1;  // BUG loaded_end out-of-bounds
}
__global__ void loaded_one_based(int** rows, int k) {
  rows[3][1 - k] = 1;  // BUG loaded_one_based out-of-bounds
}
__global__ void list(Node* node, int length, int* out) {
  for (int i = 0; i < length; ++i, node = node->next) *out += node->value;  // BUG list null-pointer
}
__global__ void save(int* a) { saved = a; }
__global__ void through_variable(int k) {
  saved[N - 1 + k] = 1;  // BUG through_variable out-of-bounds
}
__global__ void stored_shared(int* out, int k) {
  __shared__ int one[8], other[8];
  __shared__ int* rows[2];
  rows[0] = one, rows[1] = other;
  __syncthreads();
  rows[threadIdx.x][7 + k] = 1;  // BUG stored_shared out-of-bounds
  __syncthreads();
  *out = one[7];
}
__global__ void stored_local(int* out, int which, int k) {
  int one[4] = {}, other[4] = {};
  int* rows[2] = {one, other};
  rows[which][3 + k] = 1;  // BUG stored_local out-of-bounds
  *out = one[3] + other[3];
}
struct Setter {
  __device__ virtual void set(int i) = 0;
};
struct Holder : Setter {
  int* target;
  __device__ void set(int i) override {
    target[i] = 1;  // BUG virtual_local out-of-bounds
  }
};
struct Idle : Holder {
  __device__ void set(int) override {}
};
__device__ __noinline__ void set_held(int* const* holder, int i) {
  (*holder)[i] = 1;  // BUG held_local,held_shared,held_one_based,held_dangling out-of-bounds
}
__device__ __noinline__ void pass_held(int* const* holder, int i) { set_held(holder, i); }
__device__ __noinline__ void set_at(uintptr_t address, int i) {
  reinterpret_cast<int*>(address)[i] = 1;  // BUG integer_local out-of-bounds
}
__device__ __noinline__ void hold_own(int** holder, int k) {
  int room[512];  // so that its start is clear of the next callee's frame
  if (k) *holder = room;
}
__global__ void held_local(int* out, int k) {
  int one[4] = {}, other[4] = {};
  int* rows[2] = {one, other + 4};
  pass_held(rows + 1, -1), pass_held(rows, 3 + k);
  *out = one[3] + other[3];
}
__global__ void held_shared(int* out, int k) {
  __shared__ int one[8], other[8];
  int* rows[2];
  rows[0] = one, rows[1] = other;
  pass_held(rows + 1, 0), pass_held(rows, 7 + k);
  *out = one[7] + other[0];
}
__global__ void held_one_based(int* out, int k) {
  int digits[4] = {};
  int* shifted = digits - N * N;
  pass_held(&shifted, N * N - k * N / 2);
  *out = digits[0];
}
__global__ void held_dangling(int* out, int k) {
  hold_own(&out, k);
  set_held(&out, 0);
}
__global__ void integer_local(int* out, int k) {
  int digits[4] = {};
  set_at(reinterpret_cast<uintptr_t>(digits), 3 + k);
  *out = digits[3];
}
__global__ void virtual_local(int* out, int which, int k) {
  int digits[4] = {};
  Holder holder;
  Idle idle;
  holder.target = digits;
  (which ? &idle : &holder)->set(3 + k);
  *out = digits[3];
}
__device__ const int& larger(const int& a, const int& b) { return a < b ? b : a; }
__global__ void ended_temporary(int* out, int k) {
  const int& most = larger(out[0], 2 * k - 1);
  *out = most;  // BUG ended_temporary use-after-free
}
__device__ int* digits_of(int* out, int k) {
  int digits[4] = {1, 2, 3, 4};
  if (k) out = digits;
  return out;
}
__global__ void ended_array(int* out, int k) {
  digits_of(out, k)[threadIdx.x] = 1;  // BUG ended_array use-after-free
}
__global__ void ended_scalar(int* out, int k) {
  int* p;
  {
    int x = 1;
    p = &x;
    *out = *p;
  }
  if (k) *out = *p;  // BUG ended_scalar use-after-free
}
__global__ void printed(const char* none, int k) {
  char word[4] = {'a', 'b', 'c', char('d' * k)}, unended[2] = {'e', 'f'};
  printf("%d%% %*d %.2s %s\n", 1, 2, 3, unended, kNames[k]);
  printf("%f %s %s\n", 1.0, none, word);  // BUG printed out-of-bounds
}
__global__ void literal(int* out, int which, int) { *out = kNames[which][4]; }
__global__ void via_integer(int* a, long far, int k) {
  *reinterpret_cast<int*>(reinterpret_cast<uintptr_t>(a) + 4 * (k ? far : 1)) = 1;  // BUG via_integer out-of-bounds
}
__global__ void integer_argument(uintptr_t address, int k) {
  reinterpret_cast<int*>(address)[N - 1 + k] = 1;  // BUG integer_argument out-of-bounds
}
__global__ void far_shifted(int* shifted, int k) {
  shifted[(1l << 38) + N - 1 + k] = 1;  // BUG far_shifted out-of-bounds
}
__global__ void dynamic_shared(int* out, int k) {
  extern __shared__ int room[];
  room[threadIdx.x + k] = 1;  // BUG dynamic_shared out-of-bounds
  __syncthreads();
  *out = room[1];
}
__global__ void constant(int* out, int k) {
  *out = weights[3 + k];  // BUG constant out-of-bounds
}
__global__ void variable_argument(int* p, int k) {
  p[3 + k] = first_variable[0] + second_variable[0];  // BUG variable_argument out-of-bounds
}
__global__ void parameter(Table table, int* out, int k) {
  *out = table.entries[7 + k];  // BUG parameter out-of-bounds
}
__global__ void before_start(int* a, int k) {
  a[-k] = 1;  // BUG before_start out-of-bounds
}
__global__ void straddling(char* bytes, int k) {
  reinterpret_cast<int*>(bytes)[1 + k] = 1;  // BUG straddling out-of-bounds
}
__global__ void struct_copy(Pair* pairs, int k) {
  pairs[0] = pairs[N / 4 - 1 + k];  // BUG struct_copy out-of-bounds
}
__global__ void bulk(int* a, size_t size) {
  memset(a, 0, size);  // BUG bulk out-of-bounds
}
__global__ void atomic(int* a, int k) {
  atomicAdd(a + N - 1 + k, 1);  // BUG atomic out-of-bounds
}
__global__ void cached(const int* a, int* out, int k) {
  *out = __ldg(a + N - 1 + k);  // BUG cached out-of-bounds
}
__global__ void predicated(int* a, int k) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.u32 [%0+4], %1; }" ::"l"(a + N - 1), "r"(k));  // BUG predicated out-of-bounds
}
__global__ void shared_ptx(int* out, int k) {
  __shared__ int one[8], other[8];
  other[threadIdx.x] = 0;
  unsigned at = __cvta_generic_to_shared(one) + 4 * (7 + k);
  asm volatile("st.shared.u32 [%0], 1;" ::"r"(at) : "memory");  // BUG shared_ptx out-of-bounds
  *out = one[7] + other[k];
}
__global__ void misaligned_shared(double* out, int k) {
  __shared__ __align__(16) int words[8];
  *reinterpret_cast<double*>(words + 2 + k) = 1;  // BUG misaligned_shared misaligned
  __syncthreads();
  *out = words[threadIdx.x];
}
__global__ void misaligned_vector(float4* out, int k) {
  __shared__ __align__(16) float tile[16];
  tile[threadIdx.x] = 1;
  __syncthreads();
  *out = *reinterpret_cast<float4*>(&tile[4 + k]);  // BUG misaligned_vector misaligned
}
__global__ void misaligned_copy(const char* from, int bytes, int* out) {
  __shared__ alignas(16) char tile[16];
  unsigned to = __cvta_generic_to_shared(tile);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");  // BUG misaligned_copy misaligned
  asm volatile("cp.async.wait_all;" ::: "memory");
  *out = tile[0];
}
__global__ void barrier_word(int k) {
  extern __shared__ uint64_t barriers[];
  unsigned at = __cvta_generic_to_shared(barriers + 1 + k);
  asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(at) : "memory");  // BUG barrier_word out-of-bounds
}
struct __attribute__((packed)) Packed {
  char tag;
  int value;
};
__global__ void packed(Packed* in, int) {
  __shared__ char room[16];
  reinterpret_cast<Packed*>(room)[threadIdx.x].value = in[threadIdx.x].value;
  __syncthreads();
  memcpy(&in->tag, room + 1, sizeof(int));
}
struct Cursor {
  int* at;
  long step;
};
__device__ Cursor advanced(Cursor cursor) { return {cursor.at + cursor.step, cursor.step}; }
__global__ void returned_struct(int* a, long far, int k) {
  *advanced({a, k ? far : 1}).at = 1;  // BUG returned_struct out-of-bounds
}
__global__ void misaligned_argument(double* p, int) {
  p[threadIdx.x] = 1;  // BUG misaligned_argument misaligned
}
__global__ void null_argument(int* p, int k) {
  if (k) p[5] = 1;  // BUG null_argument null-pointer
}
__global__ void host_argument(int* p, int k) {
  if (k) *p = 1;  // BUG host_argument host-pointer
}
__global__ void heap_overrun(int k) {
  int* block = static_cast<int*>(malloc(10 * sizeof(int)));
  block[9 + k] = 1;  // BUG heap_overrun out-of-bounds
  free(block);
}
__global__ void heap_new() { saved = new int[10]; }
__global__ void heap_delete() { delete[] saved; }
__global__ void heap_freed(int* out) {
  int* other = new int[10];
  *out = saved[3];  // BUG heap_freed use-after-free
  delete[] other;
}
__global__ void heap_double(int k) {
  void* block = malloc(8);
  free(block);
  if (k) free(block);  // BUG heap_double double-free
}
__global__ void heap_invalid(int k) {
  free(static_cast<char*>(malloc(32)) + 16 * k);  // BUG heap_invalid invalid-free
}
__global__ void heap_churn(int* failures, int) {
  for (int round = 0; round < 200; ++round) {
    char* block = static_cast<char*>(malloc(4000 + round));
    if (block) block[3999 + round] = 1;
    if (!block) atomicAdd(failures, 1);
    free(block);
  }
}

int run_case(int argc, char** argv) {
  int k = choose_twin(argc, argv);
  int *a = zeroed(N), *b = zeroed(N), *out = zeroed(N), **rows = zeroed<int*>(4), on_host = 0;
  int* pointers[] = {a, b, a + N, b - 1};
  cudaMemcpy(rows, pointers, sizeof pointers, cudaMemcpyDefault);
  char* ten = zeroed<char>(10);
  long far = b - a;
  CASE(callee_global) callee_global<<<1, 1>>>(a, far, k);
  CASE(callee_shared) callee_shared<<<1, 1>>>(out, k);
  CASE(callee_local) callee_local<<<1, 1>>>(out, k);
  CASE(returned) returned<<<1, 1>>>(a, k);
  CASE(recursion) recursion<<<1, 1>>>(a, out, k);
  CASE(constant_index) constant_index<<<1, 1>>>(out, k);
  CASE(unused_result) unused_result<<<1, 1>>>(a, k);
  CASE(selected) selected<<<1, 2>>>(a, b, far, k);
  CASE(swapped) swapped<<<1, 1>>>(a, b, 5, k);
  CASE(walked) walked<<<1, 1>>>({a, a + N}, k);
  CASE(changed_struct) changed_struct<<<1, 1>>>({a, a + N}, far, k);
  CASE(loaded) loaded<<<1, 1>>>(rows, far, k);
  CASE(loaded_end) loaded_end<<<1, 1>>>(rows, k);
  CASE(loaded_one_based) loaded_one_based<<<1, 1>>>(rows, k);
  CASE(list) list<<<1, 1>>>(reinterpret_cast<Node*>(a), 1 + k, out);
  CASE(through_variable) save<<<1, 1>>>(a), through_variable<<<1, 1>>>(k);
  CASE(stored_shared) stored_shared<<<1, 1>>>(out, k);
  CASE(stored_local) stored_local<<<1, 1>>>(out, 0, k);
  CASE(held_local) held_local<<<1, 1>>>(out, k);
  CASE(held_shared) held_shared<<<1, 1>>>(out, k);
  CASE(held_one_based) held_one_based<<<1, 1>>>(out, k);
  CASE(held_dangling) held_dangling<<<1, 1>>>(out, k);
  CASE(integer_local) integer_local<<<1, 1>>>(out, k);
  CASE(virtual_local) virtual_local<<<1, 1>>>(out, 0, k);
  CASE(ended_temporary) ended_temporary<<<1, 1>>>(out, k);
  CASE(ended_array) ended_array<<<1, 1>>>(out, k);
  CASE(ended_scalar) ended_scalar<<<1, 1>>>(out, k);
  CASE(printed) printed<<<1, 1>>>(nullptr, k);
  CASE(literal) literal<<<1, 1>>>(out, 1, k);
  CASE(via_integer) via_integer<<<1, 1>>>(a, far, k);
  CASE(integer_argument) integer_argument<<<1, 1>>>(reinterpret_cast<uintptr_t>(a), k);
  CASE(far_shifted) far_shifted<<<1, 1>>>(a - (1l << 38), k);
  CASE(dynamic_shared) dynamic_shared<<<1, 8, 8 * sizeof(int)>>>(out, k);
  CASE(constant) constant<<<1, 1>>>(out, k);
  CASE(variable_argument) {
    int* address;
    cudaGetSymbolAddress(reinterpret_cast<void**>(&address), first_variable);
    variable_argument<<<1, 1>>>(address, k);
  }
  CASE(parameter) parameter<<<1, 1>>>({}, out, k);
  CASE(before_start) before_start<<<1, 1>>>(b, k);
  CASE(straddling) straddling<<<1, 1>>>(ten, k);
  CASE(struct_copy) struct_copy<<<1, 1>>>(reinterpret_cast<Pair*>(a), k);
  CASE(bulk) bulk<<<1, 1>>>(a, N * sizeof(int) + k);
  CASE(atomic) atomic<<<1, 1>>>(a, k);
  CASE(cached) cached<<<1, 1>>>(a, out, k);
  CASE(predicated) predicated<<<1, 1>>>(a, k);
  CASE(shared_ptx) shared_ptx<<<1, 1>>>(out, k);
  CASE(misaligned_shared) misaligned_shared<<<1, 1>>>(reinterpret_cast<double*>(out), k);
  CASE(misaligned_vector) misaligned_vector<<<1, 16>>>(reinterpret_cast<float4*>(out), k);
  CASE(misaligned_copy) misaligned_copy<<<1, 1>>>(reinterpret_cast<char*>(a + k), 16, out);
  CASE(barrier_word) barrier_word<<<1, 1, 2 * sizeof(uint64_t)>>>(k);
  CASE(packed) packed<<<1, 3>>>(reinterpret_cast<Packed*>(out), k);
  CASE(returned_struct) returned_struct<<<1, 1>>>(a, far, k);
  CASE(misaligned_argument) misaligned_argument<<<1, 1>>>(reinterpret_cast<double*>(a + 2 + k), k);
  CASE(null_argument) null_argument<<<1, 1>>>(nullptr, k);
  CASE(host_argument) host_argument<<<1, 1>>>(&on_host, k);
  CASE(heap_overrun) heap_overrun<<<2, 32>>>(k);
  CASE(heap_freed) {
    heap_new<<<1, 1>>>();
    if (k) heap_delete<<<1, 1>>>();
    heap_freed<<<1, 1>>>(out);
  }
  CASE(heap_double) heap_double<<<1, 1>>>(k);
  CASE(heap_invalid) heap_invalid<<<1, 1>>>(k);
  CASE(heap_churn) {
    heap_churn<<<2, 32>>>(out, k);
    cudaMemcpy(&on_host, out, sizeof on_host, cudaMemcpyDefault);
  }
  int status = cudaDeviceSynchronize() + cudaGetLastError() + on_host;
  for (void* each : {(void*)a, (void*)b, (void*)out, (void*)rows, (void*)ten}) cudaFree(each);
  return status;
}

int main(int argc, char** argv) { return run_each(run_case, argc, argv); }
