// The messages that buffers.cu sends to buffers.cpp.
#pragma once

#include <instrument/buffer_layout.h>

namespace memcheck {

enum BufferMessage : unsigned {
  kOutside,
  kMisaligned,
  kOverflow,  // `offset` is then the wanted index, and `object` describes it
  kUnchecked,
};

// The first such access at a site in one launch.
struct BufferFault {
  uint64_t count;
  uint64_t description;  // the kind, and the alignment above it
  uint64_t length, offset, size, object;
  uint64_t item[3], group[3];
};

}  // namespace memcheck
