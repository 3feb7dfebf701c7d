// Tools' state under CUDA: constants that the host fills in, and a ring in the host's memory.
#pragma once

extern "C" {
extern __constant__ instrument::detail::ModuleState __instrument_state;
__device__ uint64_t __instrument_begin_message(unsigned words);
}

namespace instrument {

struct Site {
  unsigned index;  // within this module; a constant wherever the hook is inlined
  // Converts to a number that no other site in the process has.
  INSTRUMENT_DEVICE operator unsigned() const { return __instrument_state.site_base + index; }
};

// A message that is written word by word, with no call and no stack, where registers matter.
class OutgoingMessage {
 public:
  INSTRUMENT_DEVICE explicit OutgoingMessage(unsigned words)
      : words_(words), start_(__instrument_begin_message(words)) {}
  INSTRUMENT_DEVICE void put(unsigned word, uint64_t bits) const { store(word + 1, bits); }
  INSTRUMENT_DEVICE void finish(unsigned type, Site site) const {
    finish(detail::message_header(type, site, words_));
  }
  INSTRUMENT_DEVICE void finish(uint64_t header) const {
    __threadfence_system();
    store(0, header);
    __threadfence_system();
  }

 private:
  INSTRUMENT_DEVICE void store(unsigned word, uint64_t bits) const {
    *in_global(&__instrument_state.ring->words[(start_ + word) % detail::kRingWords]) = bits;
  }
  unsigned words_, start_;
};

}  // namespace instrument
