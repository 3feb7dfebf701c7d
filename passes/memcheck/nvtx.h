// Receives NVTX's memory annotations, as the tool that NVTX calls a static injection.
//
// The structures are those of nvtx3/nvToolsExtMem.h, which a toolkit may lack. This code runs in
// whichever copy of memcheck was linked with the annotated code, so it keeps no state: a heap's or
// a region's handle is its address.
#pragma once

#include <instrument/host.h>

namespace memcheck::nvtx {

using instrument::PoolChange;

constexpr uint16_t kMemoryModule = 1, kCompatibility = 0x0102;
constexpr uint32_t kSubAllocator = 1, kVirtualAddress = 1;

struct Segment {
  size_t id, slot_count;
  intptr_t* slots;
};
struct Extension {
  uint16_t version, size, module, compatibility;
  size_t segment_count;
  Segment* segments;
};

struct Range {
  size_t size;
  const void* start;
};
struct Heap {
  uint32_t header[2], usage, type;
  size_t range_size;
  const Range* range;
};
template <class Element>
struct Elements {
  size_t count, stride;
  const char* first;

  const Element& operator[](size_t index) const {
    return *reinterpret_cast<const Element*>(first + index * (stride ? stride : sizeof(Element)));
  }
};
struct NewRegions {
  uint32_t header, type;
  const void* heap;
  Elements<Range> ranges;
  const void** handles;
};
template <class Element>
struct Regions {
  uint32_t header, type;
  Elements<Element> elements;
};

// Announces a sub-allocator's heap. In any other kind of heap all the memory stays valid, so there
// is nothing to check.
inline const void* register_heap(void*, const Heap* heap) {
  if (!heap || heap->usage != kSubAllocator || heap->type != kVirtualAddress) return nullptr;
  instrument::announce({PoolChange::add_heap, heap->range->start, heap->range->size});
  return heap->range->start;
}

template <PoolChange::What what>
void change_heap(void*, const void* heap) {
  if (heap) instrument::announce({what, heap});
}

inline void register_regions(void*, const NewRegions* batch) {
  if (!batch || batch->type != kVirtualAddress) return;
  for (size_t at = 0; at < batch->ranges.count; ++at) {
    Range range = batch->ranges[at];
    instrument::announce({PoolChange::add_piece, range.start, range.size, true});
    if (batch->handles) batch->handles[at] = range.start;
  }
}

inline void resize_regions(void*, const Regions<Range>* batch) {
  for (size_t at = 0; batch && batch->type == kVirtualAddress && at < batch->elements.count; ++at)
    instrument::announce(
        {PoolChange::resize_piece, batch->elements[at].start, batch->elements[at].size, true});
}

inline void unregister_regions(void*, const Regions<const void*>* batch) {
  for (size_t at = 0; batch && at < batch->elements.count; ++at)
    instrument::announce({PoolChange::remove_piece, batch->elements[at], 0, true});
}

// Gives NVTX our callbacks. NVTX turns off each call whose slot is left empty.
inline int attach(Extension* extension) {
  if (extension->module != kMemoryModule || extension->compatibility != kCompatibility) return 1;
  const intptr_t callbacks[] = {intptr_t(register_heap),
                                intptr_t(change_heap<PoolChange::remove_heap>),
                                intptr_t(change_heap<PoolChange::reset_heap>),
                                intptr_t(register_regions),
                                intptr_t(resize_regions),
                                intptr_t(unregister_regions)};
  std::copy(std::begin(callbacks), std::end(callbacks), extension->segments[0].slots);
  return 1;
}

}  // namespace memcheck::nvtx

// This pointer takes the place of the weak null in NVTX's headers.
extern "C" {
auto* InitializeInjectionNvtxExtension_fnptr = memcheck::nvtx::attach;
}
