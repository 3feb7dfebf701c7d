// The protocol between synccheck's device code and its host code.
#pragma once

#include <instrument/block_slots.h>
#include <instrument/tally.h>

namespace races::synccheck {

// A thread's record of what it is doing, which the others in its block read.
struct ThreadStatus {
  unsigned arrivals;     // at block barriers, so far
  unsigned barriers[2];  // the last two; each is a site, above whether it must be the same for all
  unsigned mask;         // of the warp operation that it is waiting in, or zero
  unsigned state;        // that operation, or how the thread has ended
  unsigned taint,
      tainted;  // for a call or a return: the taint, and a bit for each value that has it
};
constexpr unsigned kRunning = 0, kReturnsEarly = 1, kEnded = 2, kFirstOperation = 3;

// Blocks are put in classes by their size, so that memory follows the threads that can run.
constexpr unsigned kClasses = 6, kSmallestClass = 32;

struct State {
  instrument::BlockSlots slots[kClasses];
  ThreadStatus* statuses[kClasses];
  instrument::Tally* tallies;  // null if there was no memory
  unsigned device;
};

constexpr unsigned kFaultMessage = 0x3C0;

enum class Problem : unsigned {
  // What another thread did in place of coming to a barrier.
  ended,
  returned_early,
  other_barrier,
  // The same, for a lane that a mask names.
  lane_ended,
  lane_returned_early,
  lane_at_barrier,
  other_mask,
  other_operation,
  not_in_mask,
  undefined_value,  // a shuffle read such a lane, or one outside the mask, and the value was used
};

struct Fault {
  instrument::Tallied tallied;
  uint64_t block;
  unsigned thread, other_thread;
  unsigned block_extent[2], grid_extent[2];
  unsigned mask, detail;  // the other thread's barrier or mask, or where a value was used
  unsigned device;
  Problem problem;
};

}  // namespace races::synccheck
