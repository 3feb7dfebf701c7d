// The runtime's end of the preloaded library, which runtime/interposer/ holds.
#include <instrument/preload.h>

#include "frameworks.h"
#include "unbuilt.h"

namespace instrument::runtime {
namespace {

std::atomic<bool> is_excused{false};

}  // namespace

extern "C" void __instrument_forward_to(void* function, int flags);
extern "C" int __instrument_before_exit(int status);

bool is_interposer_excused() { return is_excused; }

bool is_interposing() { return preload::find() && preload::find()->load_interposer(); }

bool sees_all_launches() {
  return preload::find() && !preload::find()->has_failed && !is_cpu_device();
}

bool excuse_interposer(const void* copy) {
  Dl_info file{};
  void* handle = dladdr(copy, &file) ? dlopen(file.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  bool is_interposer = handle && dlsym(handle, "__instrument_is_interposer");
  return is_excused = is_excused || is_interposer, is_interposer;
}

extern "C" {

// Is called once the interposer is loaded, and returns whether it may be used.
bool __instrument_interpose() {
  if (!is_excused) preload::find()->before_exit = __instrument_before_exit, start_python();
  return !is_excused;
}

// Returns what a call of the driver should go to. Within a wrapper, it is the runtime's own call,
// or one that built code has announced already.
void* __instrument_route(void* real, void* wrapper, int flags) {
  if (Call::current) return real;
  __instrument_forward_to(real, flags);
  return wrapper;
}

// Starts our copy of CUDA's runtime with the program's, so that it also lasts as long.
cudaError_t __instrument_initialise(unsigned flags) {
  auto real = forward();
  cudaError_t status = real(flags);
  if (int count; !status) cudaGetDeviceCount(&count), start_service_thread();
  return status;
}

cudaError_t __instrument_get_entry_point(const char* name, void** function, uint64_t first,
                                         uint64_t second, uint64_t third) {
  Call call;
  if (!call(name, function, first, second, third) && sees_all_launches())
    *function = preload::find()->hook_for(*function);
  return call.status;
}

cudaError_t __instrument_launch_unseen(uint64_t first, uint64_t second, uint64_t third,
                                       uint64_t fourth) {
  Call call;
  mark_incomplete("a kernel was launched by a deprecated call, which no tool sees");
  return call(first, second, third, fourth);
}

}  // extern "C"
}  // namespace instrument::runtime
