#include "fiber.h"

#include <sys/mman.h>

#include "settings.h"

#ifndef __x86_64__
#error "The CPU device runs on x86-64 only"
#endif

asm(R"(
  .pushsection .text
  .globl __instrument_cpu_switch
  .hidden __instrument_cpu_switch
  .type __instrument_cpu_switch, @function
  .p2align 4
__instrument_cpu_switch:
  push %rbp
  push %rbx
  push %r12
  push %r13
  push %r14
  push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15
  pop %r14
  pop %r13
  pop %r12
  pop %rbx
  pop %rbp
  ret
  .size __instrument_cpu_switch, . - __instrument_cpu_switch
  .popsection
)");

namespace instrument::cpu {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kFibersPerSlab = 64;

constexpr size_t kSavedRegisters = 6;
// A frame is made before it is checked, so the largest one must fit below the lowest stack.
constexpr size_t kSlabGuardBytes = 2 * kMaxLocalBytes;
// Unused space above each stack, where a small overrun of a local array harms no other thread.
constexpr size_t kHeadroomBytes = 2 * kPageBytes;

}  // namespace

void Fiber::prepare(void (*start)()) {
  void** top = reinterpret_cast<void**>(stack_high);
  *--top = nullptr;  // a null return address and frame pointer end a backtrace
  *--top = reinterpret_cast<void*>(start);
  *--top = nullptr;
  stack_pointer = top - (kSavedRegisters - 1);
}

size_t FiberPool::slab_bytes() const { return kFibersPerSlab * stack_bytes_ + 2 * kSlabGuardBytes; }

void FiberPool::require_stack(size_t bytes) {
  // An odd number of pages spreads the stacks over the TLB's sets.
  size_t wanted = round_up(bytes + kHeadroomBytes + kPageBytes, 16 * kPageBytes) + kPageBytes;
  if (wanted <= stack_bytes_) return;
  clear();
  stack_bytes_ = wanted;
}

Fiber* FiberPool::take() {
  if (idle_.empty()) grow();
  Fiber* fiber = idle_.back();
  idle_.pop_back();
  return fiber;
}

void FiberPool::grow() {
  Slab slab{reserve_addresses(slab_bytes(), "thread stacks"), new Fiber[kFibersPerSlab]()};
  char* first = slab.stacks + kSlabGuardBytes;
  if (mprotect(first, kFibersPerSlab * stack_bytes_, PROT_READ | PROT_WRITE) != 0)
    out_of_addresses(slab_bytes(), "thread stacks");
  madvise(first, kFibersPerSlab * stack_bytes_, MADV_NOHUGEPAGE);
  for (size_t i = kFibersPerSlab; i--;) {
    Fiber& fiber = slab.fibers[i];
    size_t stagger = i * 64 % (kPageBytes * 3 / 4);  // and this over the data cache's
    fiber.stack_low = first + i * stack_bytes_ + stagger;
    fiber.stack_high = first + (i + 1) * stack_bytes_ - kHeadroomBytes - stagger;
    idle_.push_back(&fiber);
  }
  slabs_.push_back(slab);
}

void FiberPool::reset() {
  // Which worker holds many blocks at once changes from launch to launch.
  if (address_limit() && slabs_.size() * kFibersPerSlab > kMaxBlockThreads) return clear();
  if (idle_.size() == slabs_.size() * kFibersPerSlab) return;
  idle_.clear();
  for (Slab& slab : slabs_)
    for (size_t i = 0; i < kFibersPerSlab; ++i) idle_.push_back(&slab.fibers[i]);
}

void FiberPool::clear() {
  for (Slab& slab : slabs_) {
    munmap(slab.stacks, slab_bytes());
    delete[] slab.fibers;
  }
  slabs_.clear();
  idle_.clear();
}

}  // namespace instrument::cpu
