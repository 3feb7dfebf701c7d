// Loads device code that was compiled while the process runs.
#pragma once

#include "runtime.h"

namespace instrument::runtime {

struct LoadedUnit {
  struct FatbinWrapper {
    int magic, version;
    const void *image, *unused;
  };
  std::string table;
  Json interface;  // "kernels" and "variables", each with a "symbol"
  Unit registered;
  FatbinWrapper wrapper;
  void** handle;
};

// Loads a unit whose table and interface are filled in. `image` is a fatbin, or the CPU device's
// descriptor, and must outlive the unit. `prepare` sees the module before it can be bound.
cudaError_t load_unit(LoadedUnit& unit, const void* image, bool is_gpu, Session* session,
                      const std::function<void(LoadedModule&)>& prepare = {});

}  // namespace instrument::runtime
