// The host's call stack, for the places that a finding relates to.
#pragma once

namespace instrument {

// Returns a number for a host site together with the calls that led this thread to it. `locate` and
// a finding's `related` take it as they take the site; results of any other kind do not. It is less
// than 2^29.
unsigned with_callers(unsigned site);

// Returns whether one of NVIDIA's libraries or PyTorch made the call at a host site, for itself.
bool is_made_by_library(unsigned site);

}  // namespace instrument
