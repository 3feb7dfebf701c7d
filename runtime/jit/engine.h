// The interface through which Python runs code that was compiled at run time;
// instrument/jit/engine.py is the other half. It makes one call at a time.
#pragma once

#include "../host/loading.h"

extern "C" __attribute__((weak)) void __instrument_cpu_recover();

namespace instrument::jit {

struct Parameter {
  uint32_t offset;
  const char* name;
};

struct Kernel {
  runtime::LoadedModule* module;
  const void* function;
  std::vector<Parameter> parameters;
  size_t allowed_shared_bytes = 0;
};

struct LoadedUnit : runtime::LoadedUnit {
  std::vector<Kernel> kernels;
};

struct JitSession : Session {
  std::string file;
  std::vector<std::unique_ptr<LoadedUnit>> units;
};

// Waits for a stream. If a kernel has failed, the session is marked and the CPU device starts
// afresh.
cudaError_t finish(Session& session, cudaStream_t stream);

}  // namespace instrument::jit
