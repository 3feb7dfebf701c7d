// Hides our own calls of CUDA from a program that profiles itself. CUPTI records those that we make
// within one of the program's, and gives them its correlation ID. PyTorch's profiler fails if two
// launches have one ID.
#include <stdint.h>

#include "preload.h"

namespace instrument::preload {
namespace {

// This is a `CUpti_ActivityAPI`. Records of other kinds have only the first member.
struct Record {
  uint32_t kind, function;
  uint64_t start, end;
  uint32_t process, thread, correlation;

  bool is_call() const { return kind == 4 || kind == 5; }  // of the driver, or of the runtime
};
using NextRecord = int(void* buffer, size_t size, Record** record);

// A call's record follows those of the calls within it.
bool is_inner(NextRecord* next, void* buffer, size_t size, Record* call) {
  for (Record* later = call; !next(buffer, size, &later);)
    if (later->is_call() && later->thread == call->thread)
      return later->correlation == call->correlation;
  return false;
}

// At the end of a buffer, an inner call passes for the outer one, which must then stay hidden.
bool is_repeated(const Record& call) {
  constexpr unsigned kThreads = 251;
  static std::atomic<uint64_t> shown[kThreads];  // a buffer may be read twice, so with the time
  std::atomic<uint64_t>& latest = shown[call.thread % kThreads];
  uint64_t own = uint64_t(call.correlation) << 32 | uint32_t(call.start);
  if (latest >> 32 != call.correlation) latest = own;
  return latest != own;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) int cuptiActivityGetNextRecord(void* buffer,
                                                                                 size_t size,
                                                                                 Record** record) {
  constexpr int kNotInitialised = 15;
  static thread_local void* real;  // a process may have several releases of CUPTI
  if (!real || !record || !*record)
    real = next_function("cuptiActivityGetNextRecord", __builtin_return_address(0));
  auto* next = reinterpret_cast<NextRecord*>(real);
  if (!next) return kNotInitialised;
  for (;;) {
    if (int status = next(buffer, size, record)) return status;
    if (!(*record)->is_call()) return 0;
    if (!is_inner(next, buffer, size, *record) && !is_repeated(**record)) return 0;
  }
}

}  // namespace instrument::preload
