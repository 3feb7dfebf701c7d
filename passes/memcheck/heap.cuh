// Stands in for the device's malloc and free. Fresh space is used before any block is reused.
#pragma once

#include "protocol.h"

namespace memcheck {

INSTRUMENT_DEVICE HeapBlock* block_at(const Heap& heap, uint32_t granule) {
  return reinterpret_cast<HeapBlock*>(heap.arena + uint64_t(granule) * kHeapGranule);
}

INSTRUMENT_DEVICE bool is_in_heap(const Heap& heap, uint64_t address) {
  return address - uint64_t(heap.arena) < heap.arena_bytes;
}

INSTRUMENT_DEVICE volatile HeapBlock* block_holding(const Heap& heap, uint64_t address) {
  if (!is_in_heap(heap, address)) return nullptr;
  const volatile uint32_t* map = heap.map;
  uint32_t owner = map[(address - uint64_t(heap.arena)) / kHeapGranule];
  return owner ? block_at(heap, owner - 1) : nullptr;
}

INSTRUMENT_DEVICE HeapBlock* take_fresh(const Heap& heap, unsigned size_class) {
  uint64_t count = 1ull << size_class, capacity = heap.arena_bytes / kHeapGranule;
  if (*static_cast<volatile unsigned long long*>(&heap.use->granules) + count > capacity)
    return nullptr;
  uint64_t first = atomicAdd(&heap.use->granules, count);
  if (first + count > capacity) return nullptr;
  for (uint64_t granule = first; granule < first + count; ++granule) heap.map[granule] = first + 1;
  block_at(heap, first)->size_class = size_class;
  return block_at(heap, first);
}

INSTRUMENT_DEVICE HeapBlock* take_freed(const Heap& heap, unsigned size_class) {
  unsigned long long* list = &heap.use->free_lists[size_class];
  for (unsigned long long head = atomicAdd(list, 0); uint32_t(head);) {
    volatile HeapBlock* block = block_at(heap, uint32_t(head) - 1);
    unsigned long long seen = atomicCAS(list, head, ((head >> 32) + 1) << 32 | block->next_free);
    if (seen == head) return const_cast<HeapBlock*>(block);
    head = seen;
  }
  return nullptr;
}

INSTRUMENT_DEVICE void give_back(const Heap& heap, volatile HeapBlock* block) {
  uint32_t number = (uint64_t(block) - uint64_t(heap.arena)) / kHeapGranule + 1;
  unsigned long long* list = &heap.use->free_lists[block->size_class];
  for (unsigned long long head = atomicAdd(list, 0);;) {
    block->next_free = uint32_t(head);
    __threadfence();
    unsigned long long seen = atomicCAS(list, head, ((head >> 32) + 1) << 32 | number);
    if (seen == head) return;
    head = seen;
  }
}

// Allocates a block, or returns null. `is_full` says that the program's limit allowed the request,
// and only our arena had no room.
INSTRUMENT_DEVICE void* heap_allocate(const Heap& heap, uint64_t size, uint64_t alignment,
                                      unsigned site, bool& is_full) {
  if (size > heap.limit || alignment > heap.limit) return nullptr;
  if (atomicAdd(&heap.use->live_bytes, size) + size > heap.limit) {
    atomicAdd(&heap.use->live_bytes, -size);
    return nullptr;
  }
  // One spare byte keeps a pointer to the end inside the block.
  uint64_t needed = sizeof(HeapBlock) + size + 1 + (alignment > sizeof(HeapBlock) ? alignment : 0);
  unsigned size_class = 0;
  while ((uint64_t(kHeapGranule) << size_class) < needed) ++size_class;
  HeapBlock* block = take_fresh(heap, size_class);
  for (; !block && size_class < kHeapClasses; ++size_class) block = take_freed(heap, size_class);
  if (!block) {
    atomicAdd(&heap.use->live_bytes, -size);
    is_full = true;
    return nullptr;
  }
  uint64_t payload = (uint64_t(block + 1) + alignment - 1) / alignment * alignment;
  block->size = size;
  block->start = payload - uint64_t(block);
  block->allocated_at = site;
  block->freed_at = ~0u;
  block->is_live = 1;
  __threadfence();
  return reinterpret_cast<void*>(payload);
}

}  // namespace memcheck
