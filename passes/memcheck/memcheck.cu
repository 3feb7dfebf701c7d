// memcheck on the device: the inlined test, and out of line all that follows when it fails.
#include <instrument/device_support.h>

#include "heap.cuh"
#include "protocol.h"
#include "slots.cuh"

using namespace memcheck;
using instrument::nanoseconds;
using instrument::pack;

extern "C" {
__constant__ State __memcheck_state;
__constant__ DeadObjects __memcheck_dead_objects;
// The pass defines these four.
__device__ unsigned __memcheck_is_in_variable(const void* address, uint64_t length);
__device__ void __memcheck_call_report(unsigned, unsigned, uint64_t, uint64_t, uint64_t, uint64_t,
                                       int);
__device__ unsigned __memcheck_call_decide(unsigned, unsigned, uint64_t, uint64_t, uint64_t,
                                           uint64_t, int, const Slot*);
__device__ void __memcheck_call_test_view(unsigned, unsigned, uint64_t, uint64_t, int, uint64_t);
}

namespace {

constexpr uint64_t kAnswerNanoseconds = 2'000'000'000;
constexpr unsigned kReservedSharedBytes = 1024;  // what the system keeps ahead of the program's

struct Bounds {
  uint64_t offset, size;
  bool is_foreign = false;
  Ambiguity ambiguity = Ambiguity::nowhere;
};

// Two views of the table. The first look may use the multiprocessor's cache. What the host has
// added while the kernel runs is then missed, and found by the second look, which is Fresh.
template <class T>
using Cached = const T;
template <class T>
using Fresh = const volatile T;

template <template <class> class View>
INSTRUMENT_DEVICE Bounds find_in_table(uint64_t address) {
  uint64_t run = *instrument::in_global<View<uint64_t>>(__memcheck_state.slots + slot_of(address));
  const Entry* entry = reinterpret_cast<const Entry*>((run >> kCountBits) * alignof(Entry));
  unsigned count = run % (1 << kCountBits);
  if (!count) return {kUnknown, 0};
#pragma nounroll
  while (count > 1) {
    unsigned half = count / 2;
    auto* middle = instrument::in_global<View<Entry>>(entry + half);
    bool is_later = address >= middle->base - middle->before;
    entry += is_later ? half : 0;
    count = is_later ? count - half : half;
  }
  auto* found = instrument::in_global<View<Entry>>(entry);
  uint64_t offset = address - found->base, size = found->size, before = found->before;
  if (offset + before >= before + size + found->after) return {kUnknown, 0};
  const volatile uint32_t* freed = found->freed;
  return {offset, freed && *freed ? 0 : size, found->is_foreign, found->ambiguity};
}

template <template <class> class View = Fresh>
INSTRUMENT_DEVICE Bounds find(const void* pointer) {
  if (__isShared(pointer)) {
    unsigned total;
    asm("mov.u32 %0, %%total_smem_size;" : "=r"(total));
    return {instrument::shared_offset(pointer), kReservedSharedBytes + total};
  }
  if (!is_in_heap(__memcheck_state.heap, uint64_t(pointer)))
    return find_in_table<View>(uint64_t(pointer));
  volatile HeapBlock* block = block_holding(__memcheck_state.heap, uint64_t(pointer));
  if (!block) return {kUnknown, 0};
  return {uint64_t(pointer) - uint64_t(block) - block->start, block->is_live ? block->size : 0};
}

INSTRUMENT_DEVICE bool fits(Bounds bounds, uint64_t length) {
  return bounds.offset < __builtin_elementwise_sub_sat(bounds.size + 1, length) || !length;
}

// An access that failed its test. A kernel is given as many registers as its hungriest path needs,
// however rare. So what handles a failure makes no calls, and if it is long keeps this in memory.
struct Failure {
  unsigned site, description;
  uint64_t address, length, offset, size;
  int object;
  const Slot* slots = nullptr;
};
using Failed = volatile Failure&;

// Counts a fault. The first fault of a site is sent, and then ever fewer; the host collects the
// exact count.
template <class AnyFailure>
INSTRUMENT_DEVICE void record(Problem problem, AnyFailure& failed, bool may_be_in_heap = true) {
  unsigned slot = failed.site * unsigned(Problem::count) + unsigned(problem);
  auto* counter = instrument::in_global(__memcheck_state.counts + slot);
  uint64_t count = __scoped_atomic_add_fetch(counter, 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
  if (count & (count - 1)) return;
  instrument::OutgoingMessage message(sizeof(Fault) / 8);
  message.put(0, count);
  message.put(1, failed.address);
  message.put(2, failed.length);
  message.put(3, failed.offset);
  message.put(5, pack(uint32_t(problem), failed.object));
  volatile HeapBlock* block =
      may_be_in_heap && problem != Problem::overflow
          ? block_holding(__memcheck_state.heap, failed.address - failed.offset)
          : nullptr;
  message.put(4, block ? block->size : failed.size);
  message.put(6, pack(failed.description, block != nullptr));
  message.put(7, block ? pack(block->allocated_at, block->freed_at) : ~0ull);
  message.put(8, pack(blockIdx.x, blockIdx.y));
  message.put(9, pack(blockIdx.z, threadIdx.x));
  message.put(10, pack(threadIdx.y, threadIdx.z));
  message.put(11, instrument::Site{0});
  message.finish(kFaultMessage, {failed.site});
}

INSTRUMENT_DEVICE void record_call(Problem problem, unsigned site, uint64_t address,
                                   uint64_t offset) {
  Failure failed{site, 0, address, 0, offset, 0, -1};
  record(problem, failed);
}

// Waits until the host has added to the table whatever allocation holds the address.
INSTRUMENT_DEVICE bool ask_host(uint64_t address) {
  if (address >> 48) return true;
  Mailbox* mailbox = __memcheck_state.mailbox;
  uint64_t question = question_about(address, mailbox->epoch), start = nanoseconds();
  unsigned slot = (address >> kQuestionBits) % kQuestions;
  while (mailbox->answered[slot] != question) {
    if (nanoseconds() - start > kAnswerNanoseconds) return false;
    if (mailbox->asked[slot] == mailbox->answered[slot]) mailbox->asked[slot] = question;
    __threadfence_system();
    __nanosleep(10000);
  }
  __threadfence_system();
  return true;
}

INSTRUMENT_DEVICE const void* pointer_of(Failed failed) {
  return reinterpret_cast<const void*>(failed.address);
}

INSTRUMENT_DEVICE bool is_aligned(Failed failed) {
  return (failed.address & ((failed.description >> 8) - 1)) == 0;
}

// Measures the access against the object that its address is in, if any.
INSTRUMENT_DEVICE bool measure_by_address(Failed failed) {
  Bounds found = find(pointer_of(failed));
  failed.offset = found.offset, failed.size = found.size;
  return !is_unknown(found.offset);
}

// The live object that an access ahead of its own object falls in.
enum class Neighbour { other, foreign, none };
INSTRUMENT_DEVICE Neighbour find_neighbour(Failed failed) {
  Bounds found = find(pointer_of(failed));
  if (found.offset >= found.size) return Neighbour::none;
  bool is_near = found.offset - found.size - failed.offset <= kMargin;
  return found.is_foreign && is_near && fits(found, failed.length) ? Neighbour::foreign
                                                                   : Neighbour::other;
}

// Returns whether an access is in a neighbour that unseen code allocated. A pointer just ahead of
// one of our allocations may be into the end of one that we have not seen.
INSTRUMENT_DEVICE bool is_in_foreign_neighbour(Failed failed) {
  if (failed.object >= 0 || int64_t(failed.offset) >= 0 || __isShared(pointer_of(failed)))
    return false;
  if (find_neighbour(failed) == Neighbour::none) ask_host(failed.address);
  return is_aligned(failed) && find_neighbour(failed) == Neighbour::foreign;
}

INSTRUMENT_DEVICE bool may_mean_neighbour(Failed failed) {
  if (failed.object >= 0 || __isShared(pointer_of(failed)) || !is_aligned(failed)) return false;
  Ambiguity ambiguity = find_in_table<Fresh>(failed.address - failed.offset).ambiguity;
  if (ambiguity == Ambiguity::nowhere) return false;
  Bounds found = find_in_table<Fresh>(failed.address);
  bool ends_at_start = found.offset - found.size == failed.offset;
  return fits(found, failed.length) && (ambiguity == Ambiguity::anywhere || ends_at_start);
}

INSTRUMENT_DEVICE bool is_in_variable(Failed failed) {
  return __memcheck_is_in_variable(pointer_of(failed), failed.length);
}

template <class AnyFailure>
INSTRUMENT_DEVICE Problem classify(AnyFailure& failed) {
  if (failed.description & kOverflowed) return Problem::overflow;
  if (failed.object < 0 && !failed.size)
    return failed.address - failed.offset < kNullRegion ? Problem::null : Problem::freed;
  return fits({failed.offset, failed.size}, failed.length) ? Problem::misaligned : Problem::outside;
}

// Returns whether an access may go ahead. Where the pointer's object is not known, any live object
// that holds the access will do.
INSTRUMENT_DEVICE bool decide_by_address(Failed failed, Problem& problem) {
  bool is_complete = failed.slots;
  if (const Slot* slot = slot_holding(failed.slots, failed.address, is_complete)) {
    failed.offset = failed.address - slot->start, failed.size = slot->size;
    failed.object = slot->object;
    problem = classify(failed);
    return fits({failed.offset, failed.size}, failed.length) && is_aligned(failed);
  }
  if (is_in_variable(failed)) {
    failed.offset = failed.size = 0;
    problem = Problem::misaligned;
    return is_aligned(failed);
  }
  if (!measure_by_address(failed)) {
    bool is_null = failed.address + kNullRegion < 2 * kNullRegion;
    if (!is_null && (!__isGlobal(pointer_of(failed)) || !ask_host(failed.address))) {
      bool is_dangling = is_complete && __isLocal(pointer_of(failed));
      problem = is_dangling ? Problem::dangling : Problem::unchecked;
      return false;
    }
    if (!measure_by_address(failed)) {
      failed.offset = 0;
      problem = failed.address + kNullRegion < 2 * kNullRegion ? Problem::null : Problem::stray;
      return false;
    }
  }
  problem = classify(failed);
  return fits({failed.offset, failed.size}, failed.length) && is_aligned(failed);
}

}  // namespace

OUT_OF_LINE __attribute__((cold)) void __memcheck_report(unsigned site, unsigned description,
                                                         uint64_t address, uint64_t length,
                                                         uint64_t offset, uint64_t size,
                                                         int object) {
  Failure failed{site, description, address, length, offset, size, object};
  record(description & kDeadObject ? Problem::dead_object : classify(failed), failed, false);
}

// Handles a failed test of a pointer that was looked up by its value, and returns whether the
// access may go ahead after all.
OUT_OF_LINE __attribute__((cold)) unsigned __memcheck_decide(unsigned site, unsigned description,
                                                             uint64_t address, uint64_t length,
                                                             uint64_t offset, uint64_t size,
                                                             int object, const Slot* slots) {
  volatile Failure failed{site, description, address, length, offset, size, object, slots};
  Problem problem = classify(failed);
  if (problem != Problem::overflow && is_unknown(offset) && decide_by_address(failed, problem))
    return true;
  if (problem != Problem::unchecked && problem != Problem::stray && is_in_foreign_neighbour(failed))
    return true;
  if ((problem == Problem::outside || problem == Problem::freed) && may_mean_neighbour(failed))
    problem = Problem::in_neighbour;
  record(problem, failed);
  return problem == Problem::unchecked || problem == Problem::in_neighbour;
}

OUT_OF_LINE __attribute__((cold)) void __memcheck_test_view(unsigned site, unsigned description,
                                                            uint64_t length, uint64_t offset,
                                                            int ticket, uint64_t view) {
  auto* own = instrument::in_global(reinterpret_cast<const View*>(view));
  bool is_inside = fits({offset, own->size}, length);
  uint64_t within = offset;
#pragma nounroll
  for (auto* row = own->rows; is_inside && row != own->rows + kViewRows && row->pitch; ++row)
    is_inside = fits({within %= row->pitch, row->width}, length);
  if (is_inside) return;
  Failure failed{site, description, 0, length, offset, 0, ticket};
  record(Problem::outside_view, failed, false);
}

// Tests a write that is inside its object, if its pointer has a view. The first `room` bytes are
// surely the view's.
INLINED void __memcheck_check_view(unsigned site, unsigned description, uint64_t length,
                                   uint64_t offset, int ticket, uint64_t view, uint64_t room,
                                   bool is_made) {
  if (__builtin_expect(view && is_made && !fits({offset, room}, length), false))
    __memcheck_call_test_view(site, description, length, offset, ticket, view);
}

// Maps a pointer into another block's shared memory to this block's. All blocks of a cluster lay
// their shared memory out alike.
INLINED void* __memcheck_in_own_block(void* pointer) {
#if __CUDA_ARCH__ >= 900
  if (instrument::is_in_other_block(pointer))
    return __nvvm_mapa(pointer, __nvvm_read_ptx_sreg_cluster_ctarank());
#endif
  return pointer;
}

INLINED unsigned __int128 __memcheck_find(const void* pointer) {
  Bounds bounds = find<Cached>(pointer);
  return static_cast<unsigned __int128>(bounds.size) << 64 | bounds.offset;
}

INLINED void __memcheck_add_slot(Slot* slot, const Slot* next, const void* start, uint64_t size,
                                 int object) {
  *slot = {slot, next, uint64_t(start), uint32_t(size), object};
}

// Packs an offset, a 32-bit size and an object, which is negative if the list has none for the
// pointer. `found` is the offset that __memcheck_find gave.
INLINED unsigned __int128 __memcheck_find_slot(const Slot* slot, const void* pointer,
                                               uint64_t found) {
  uint32_t before = 0, offset = 0, size = 0;
  int object = -1;
  if (!is_unknown(found) && !__isShared(pointer)) slot = nullptr;
#pragma nounroll
  for (; is_listed(slot); slot = slot->next) {
    uint64_t distance = uint64_t(pointer) - slot->start;
    if (distance > slot->size || slot->object < 0) continue;
    // One object's end can be the next one's start, and then either may be meant.
    if (distance < slot->size)
      offset = distance, size = slot->size, object = slot->object;
    else
      before = slot->size, object = object < 0 ? slot->object : object;
  }
  uint64_t high = uint64_t(uint32_t(object)) << 32 | (before + size);
  return static_cast<unsigned __int128>(high) << 64 | (before + offset);
}

// Returns how much printf reads of a string, or would if it went one byte past the object.
INLINED uint64_t __memcheck_string_bytes(const char* text, uint64_t offset, uint64_t size,
                                         int most) {
  uint64_t length = 0, room = offset < size ? size - offset : 0;
#pragma nounroll
  while (text && length != uint64_t(most < 0 ? -1 : most))
    if (length++ == room || !text[length - 1]) break;
  return length;
}

INLINED uint64_t __memcheck_dynamic_shared_bytes() { return instrument::dynamic_shared_bytes(); }

// Tests an access, and returns whether it may go ahead. `position` is the address, or the offset
// where the object's start is known to be aligned. The last four are an `Overflow`, of overflow.py.
INLINED bool __memcheck_check(unsigned site, unsigned description, const void* pointer,
                              uint64_t length, uint64_t offset, uint64_t size, int object,
                              uint64_t position, const Slot* slots, bool is_active, bool is_certain,
                              bool bounds_are_proved, bool alignment_is_proved,
                              bool may_have_overflowed, bool has_overflowed, uint64_t wanted,
                              int index) {
  bool is_inside = bounds_are_proved || fits({offset, size}, length);
  bool is_aligned = alignment_is_proved || unsigned(position) % (description >> 8) == 0;
  bool is_valid = is_inside & is_aligned;
  if (__builtin_expect((is_valid & !may_have_overflowed) | !is_active, true)) return true;
  if (is_valid & !has_overflowed) return true;
  // A call of its own would double the code, and ptxas then spills in large kernels.
  if (has_overflowed) description |= kOverflowed, offset = wanted, object = index;
  if (!is_certain)
    return __memcheck_call_decide(site, description, uint64_t(pointer), length, offset, size,
                                  object, slots);
  __memcheck_call_report(site, description, uint64_t(pointer), length, offset, size, object);
  return false;
}

// Tests the object behind an access to a texture or surface, and returns whether it may go ahead.
INLINED bool __memcheck_check_object(unsigned site, unsigned kind, uint64_t handle, bool is_surface,
                                     bool is_active) {
  uint64_t table = __memcheck_dead_objects.table, key = object_key(handle, is_surface);
  if (__builtin_expect(!table | !is_active, true)) return true;
  auto* slots = reinterpret_cast<const unsigned long long*>(table >> kSizeBits);
  unsigned mask = (1u << table % (1 << kSizeBits)) - 1;
#pragma nounroll
  for (unsigned at = first_slot(key);; ++at) {
    uint64_t found = __ldg(slots + (at & mask));
    if (!found) return true;
    if (found == key) break;
  }
  __memcheck_call_report(site, kind | kDeadObject, key, 0, __memcheck_dead_objects.context, 0, -1);
  return false;
}

OUT_OF_LINE void* __memcheck_aligned_device_malloc(size_t size, size_t alignment, unsigned site) {
  bool is_full = false;
  void* block = heap_allocate(__memcheck_state.heap, size, alignment < 16 ? 16 : alignment,
                              instrument::Site{site}, is_full);
  if (is_full) record_call(Problem::heap_full, site, 0, 0);
  return block;
}

INLINED void* __memcheck_malloc(size_t size, unsigned site) {
  return __memcheck_aligned_device_malloc(size, 16, site);
}

OUT_OF_LINE void __memcheck_free(void* pointer, unsigned site) {
  if (!pointer) return;
  const Heap& heap = __memcheck_state.heap;
  uint64_t address = uint64_t(pointer);
  volatile HeapBlock* block = block_holding(heap, address);
  uint64_t offset = block ? address - uint64_t(block) - block->start : 0;
  if (!block || offset) return record_call(Problem::invalid_free, site, address, offset);
  if (!atomicExch(const_cast<uint32_t*>(&block->is_live), 0))
    return record_call(Problem::double_free, site, address, 0);
  block->freed_at = instrument::Site{site};
  atomicAdd(&heap.use->live_bytes, -block->size);
  give_back(heap, block);
}
