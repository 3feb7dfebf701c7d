// Tools' state on targets other than CUDA: one buffer, which the host reads after a launch.
#pragma once

#include "../buffer_layout.h"

namespace instrument::buffer {
using Pointer = __attribute__((address_space(1))) uint64_t*;
constexpr uint64_t kNoRoom = ~uint64_t{0};
}  // namespace instrument::buffer

extern "C" {
// Returns the state buffer. instrument/platforms/portable/state_buffer.py gives it a meaning.
[[gnu::const]] __device__ instrument::buffer::Pointer __instrument_buffer();
__device__ uint64_t __instrument_begin_message(unsigned words);
__device__ bool __instrument_tally(uint64_t key, uint64_t* tally);
}

namespace instrument {
namespace buffer {

INSTRUMENT_DEVICE uint64_t header(Word word) { return __instrument_buffer()[word]; }
INSTRUMENT_DEVICE Pointer part(Word start) { return __instrument_buffer() + header(start); }

}  // namespace buffer

struct Site {
  unsigned index;  // a constant wherever the hook is inlined
  INSTRUMENT_DEVICE operator unsigned() const { return buffer::header(buffer::kSiteBase) + index; }
};

// A message that is written word by word. One that does not fit makes the report incomplete.
class OutgoingMessage {
 public:
  INSTRUMENT_DEVICE explicit OutgoingMessage(unsigned words)
      : words_(words), start_(__instrument_begin_message(words)) {}
  INSTRUMENT_DEVICE void put(unsigned word, uint64_t bits) const { store(word + 1, bits); }
  INSTRUMENT_DEVICE void finish(unsigned type, Site site) const {
    finish(detail::message_header(type, site, words_));
  }
  INSTRUMENT_DEVICE void finish(uint64_t header) const { store(0, header); }

 private:
  INSTRUMENT_DEVICE void store(unsigned word, uint64_t bits) const {
    if (start_ != buffer::kNoRoom) buffer::part(buffer::kMessages)[start_ + word] = bits;
  }
  unsigned words_;
  uint64_t start_;
};

// Returns the size of the buffer that is this argument of the kernel, or `buffer::kUnknownSize`.
INSTRUMENT_DEVICE uint64_t argument_bytes(unsigned index) {
  if (index >= buffer::header(buffer::kArgumentCount)) return buffer::kUnknownSize;
  return buffer::part(buffer::kArguments)[index];
}

// Sends only the first message of a type from a site in each launch, and counts them all. The host
// is given the count, and then the words.
template <class... Words>
INSTRUMENT_DEVICE void send_first(unsigned type, Site site, Words... words) {
  uint64_t tally;
  if (!__instrument_tally(detail::message_header(type, site.index, 0), &tally)) return;
  OutgoingMessage message(1 + sizeof...(words));
  unsigned next = 0;
  message.put(next++, tally);
  (message.put(next++, uint64_t(words)), ...);
  message.finish(detail::message_header(type, site | buffer::kIsTallied, next));
}

}  // namespace instrument
