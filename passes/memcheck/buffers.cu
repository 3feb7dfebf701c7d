// memcheck's device code for OpenCL.
#include <instrument/device.h>

#include "buffers.h"

using instrument::buffer::kUnknownSize;

extern "C" {

__device__ uint64_t __memcheck_argument_bytes(unsigned index) {
  return instrument::argument_bytes(index);
}

__device__ __noinline__ void __memcheck_report(unsigned type, unsigned site, unsigned description,
                                               uint64_t length, uint64_t offset, uint64_t size,
                                               unsigned object) {
  instrument::send_first(type, {site}, description, length, offset, size, object, threadIdx.x,
                         threadIdx.y, threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z);
}

// Checks an access, and returns whether it may go ahead.
__device__ bool __memcheck_check(unsigned site, unsigned description, uint64_t address,
                                 uint64_t length, uint64_t offset, uint64_t size, unsigned object,
                                 bool has_overflowed, uint64_t wanted, unsigned index) {
  bool is_known = size != kUnknownSize, is_aligned = address % (description >> 8) == 0;
  bool is_inside = offset <= size && length <= size - offset;
  if (!length || (is_known && is_inside && is_aligned && !has_overflowed)) return true;
  using namespace memcheck;
  unsigned type = is_known && !is_inside ? kOutside : is_aligned ? kUnchecked : kMisaligned;
  if (has_overflowed) type = kOverflow, offset = wanted, object = index;
  __memcheck_report(type, site, description, length, offset, size, object);
  return type == kUnchecked;
}

}  // extern "C"
