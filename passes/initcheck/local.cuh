// The checks of local variables; see local.py and taint.py.
//
// An exposed variable is judged by the word: one that holds poison is unwritten. A thread that
// really has that value in its local memory says so, and its exposed variables then go unchecked.
#pragma once

#include "marks.h"

namespace initcheck {

constexpr unsigned kCopied = 0x80, kUnknownOrigin = 0x7F;

INSTRUMENT_DEVICE bool is_local(const void* address) {
  return instrument::space_of(address) == instrument::Space::local;
}

INSTRUMENT_DEVICE unsigned phase_of(const void* address) {
  return reinterpret_cast<uint64_t>(address) % 4;
}

INSTRUMENT_DEVICE volatile uint32_t& word_at(const char* address) {
  return *reinterpret_cast<uint32_t*>(const_cast<char*>(address) - phase_of(address));
}

// These two test the set of lookalikes, or add to it, at places past the end of shared memory.
__device__ __noinline__ inline bool thread_has_lookalike(bool add) {
  return is_lookalike({block_key(), (1 << 24) + 4 * instrument::thread_in_block()}, add);
}

__device__ __noinline__ inline bool block_shuffles_lookalike(bool add) {
  bool was_known = is_lookalike({block_key(), 1 << 25}, add);
  __threadfence();
  return was_known;
}

__device__ __noinline__ inline bool are_unwritten_words(const char* start, uint64_t size) {
  for (uint64_t at = 0; at < size + phase_of(start); at += 4)
    if (word_at(start + at) != kPoison) return false;
  return size && !thread_has_lookalike(false);
}

// Zeroes the unwritten words at the ends of a write. Part of an unwritten word could be given the
// bytes that it holds already, and stay unwritten.
__device__ __noinline__ inline void clear_edges(const char* start, uint64_t size) {
  if (phase_of(start) && are_unwritten_words(start, 1)) word_at(start) = 0;
  if (phase_of(start + size) && are_unwritten_words(start + size, 1)) word_at(start + size) = 0;
}

__device__ __noinline__ inline void note_lookalikes(const char* start, uint64_t size) {
  for (uint64_t at = 0; at < size + phase_of(start); at += 4)
    if (word_at(start + at) == kPoison) thread_has_lookalike(true);
}

__device__ __noinline__ inline void report_use(unsigned taint, const char* origins, unsigned site,
                                               unsigned use) {
  unsigned origin = taint & ~kCopied, read = site;
  if (origin != kUnknownOrigin) __builtin_memcpy(&read, origins + 4 * (origin - 1), 4);
  Fault fault{};
  fault.owner = kLocalMemory;
  fault.address = uint64_t(use) << 32 | unsigned(instrument::Site{site});
  send_fault(fault, read);
}

}  // namespace initcheck

INLINED void initcheck_use(unsigned taint, const char* origins, unsigned site, unsigned use) {
  if (__builtin_expect(taint != 0, false)) initcheck::report_use(taint, origins, site, use);
}

// Adds one byte's taint to a summary. A summary of taints holds the highest origin of a computed
// one, and `kCopied` if any was zero.
INLINED unsigned initcheck_add_to_summary(unsigned summary, uint32_t piece) {
  using initcheck::kCopied;
  unsigned taint = piece & 0xFF, computed = taint < kCopied ? taint : 0;
  return max(summary & ~kCopied, computed) | (taint ? summary & kCopied : kCopied);
}

OUT_OF_LINE unsigned initcheck_summarise(const uint8_t* shadow, uint64_t size) {
  unsigned summary = size ? 0 : initcheck::kCopied;
#pragma nounroll
  for (uint64_t at = 0; at < size; ++at) summary = initcheck_add_to_summary(summary, shadow[at]);
  return summary;
}

// Returns the taint with which a copy uses its source. A struct may leave its thread partly
// written, but not wholly unwritten, nor with a field that was computed from what is.
INLINED unsigned initcheck_taint_of_copy(unsigned summary, const void* to, unsigned origin) {
  return summary ? summary & ~initcheck::kCopied : initcheck::is_local(to) ? 0 : origin;
}

INLINED unsigned initcheck_taint_of_exposed(const char* from, const void* to, uint64_t size,
                                            unsigned origin) {
  using namespace initcheck;
  return is_local(from) && !is_local(to) && are_unwritten_words(from, size) ? origin : 0;
}

// Returns whether a store merely copies an unwritten value within its thread.
INLINED bool initcheck_stays_local(unsigned taint, const void* to) {
  return taint >= initcheck::kCopied && initcheck::is_local(to);
}

INLINED void initcheck_poison_local(void* start, unsigned words) {
  using Word __attribute__((may_alias)) = uint32_t;
#pragma nounroll
  for (unsigned at = 0; at < words; ++at) static_cast<Word*>(start)[at] = initcheck::kPoison;
}

INLINED bool initcheck_is_poison_byte(uint32_t value, const char* address) {
  return uint8_t(value) == uint8_t(initcheck::kPoison >> 8 * initcheck::phase_of(address));
}

INLINED bool initcheck_is_unwritten_local_word(uint32_t value, const char* address) {
  using namespace initcheck;
  return __builtin_expect(value == kPoison, false) && is_local(address) &&
         !thread_has_lookalike(false);
}

INLINED bool initcheck_is_unwritten_local_byte(uint32_t value, const char* address) {
  return __builtin_expect(initcheck_is_poison_byte(value, address), false) &&
         initcheck::is_local(address) && initcheck::are_unwritten_words(address, 1);
}

INLINED void initcheck_write_local_words(uint64_t value, const char* address) {
  using namespace initcheck;
  if (__builtin_expect(uint32_t(value) == kPoison || value >> 32 == kPoison, false) &&
      is_local(address))
    thread_has_lookalike(true);
}

INLINED void initcheck_before_local_write(const char* start, uint64_t size) {
  using namespace initcheck;
  if (size && is_local(start) && (phase_of(start) || size % 4)) clear_edges(start, size);
}

// Notes the lookalikes that a write has left. Poison that is copied from local memory means there
// what it meant before.
INLINED void initcheck_after_local_write(const char* start, uint64_t size, const void* source) {
  using namespace initcheck;
  if (size && is_local(start) && !(source && is_local(source))) note_lookalikes(start, size);
}

INLINED uint32_t initcheck_to_lane(uint32_t value, unsigned taint, bool is_always_written) {
  if (is_always_written) return value;
  if (__builtin_expect(value == initcheck::kPoison, false))
    initcheck::block_shuffles_lookalike(true);
  return taint ? initcheck::kPoison : value;
}

INLINED bool initcheck_from_lane(uint32_t value, bool is_always_written) {
  return !is_always_written && __builtin_expect(value == initcheck::kPoison, false) &&
         !initcheck::block_shuffles_lookalike(false);
}
