// The device shim's lanes on NVIDIA's GPUs and the CPU device. Include <instrument/device.h>.
#pragma once

namespace instrument {

INSTRUMENT_DEVICE constexpr unsigned warp_size() { return 32; }
INSTRUMENT_DEVICE unsigned lane() { return __nvvm_read_ptx_sreg_laneid(); }
INSTRUMENT_DEVICE LaneMask active_lanes() { return __activemask(); }
INSTRUMENT_DEVICE unsigned count_lanes(LaneMask lanes) { return __popc(unsigned(lanes)); }
INSTRUMENT_DEVICE unsigned first_lane(LaneMask lanes) { return __ffs(unsigned(lanes)) - 1; }

// Returns true for one of `lanes`, which can then act for them all.
INSTRUMENT_DEVICE bool is_leader(LaneMask lanes) {
  return (unsigned(lanes) & __nvvm_read_ptx_sreg_lanemask_lt()) == 0;
}
INSTRUMENT_DEVICE LaneMask ballot(LaneMask lanes, bool vote) {
  return __ballot_sync(unsigned(lanes), vote);
}
INSTRUMENT_DEVICE uint64_t from_lane(LaneMask lanes, uint64_t value, unsigned source) {
  return __shfl_sync(unsigned(lanes), static_cast<unsigned long long>(value), source);
}

}  // namespace instrument
