// The list of a thread's variables that slots.py keeps in its stack.
#pragma once

#include <instrument/device.h>

#include "protocol.h"

namespace memcheck {

struct Slot {
  const Slot* self;  // a caller that was not built with memcheck passes rubbish for the list
  const Slot* next;
  uint64_t start;
  uint32_t size;
  int32_t object;  // negative if this stands for variables that are not listed
};
static_assert(sizeof(Slot) == 32);

INSTRUMENT_DEVICE bool is_listed(const Slot* slot) {
  return slot && uint64_t(slot) % alignof(Slot) == 0 && __isLocal(slot) && slot->self == slot;
}

// Clears `is_complete` if the thread may have variables that the list lacks.
INSTRUMENT_DEVICE const Slot* slot_holding(const Slot* slot, uint64_t address, bool& is_complete) {
#pragma nounroll
  for (; is_listed(slot); slot = slot->next) {
    if (address - slot->start < slot->size) return slot;
    is_complete &= slot->object >= 0;
  }
  is_complete &= !slot;
  return nullptr;
}

}  // namespace memcheck
