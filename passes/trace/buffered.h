// The messages that buffered.cu sends to buffered.cpp.
#pragma once

#include <instrument/buffer_layout.h>

#include "protocol.h"

namespace trace {

enum BufferedMessage : unsigned {
  kAccess,
  kBuffer,
  kDropped,  // plus a `Reason`
};

// One work-item's access. The words of its value follow.
struct ItemAccess {
  uint64_t description;  // a byte each for kind, space and words of value; then the thread
  uint64_t block, address, size;
};

struct BufferArgument {
  uint64_t address, size;
};

}  // namespace trace
