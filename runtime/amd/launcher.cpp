// Binds tools' state to AMD code objects through HIP's module API, and collects it.
// INSTRUMENT_EXPORT(name) gives each function the prefix of the library that it is built into.
#include <instrument/launcher.h>
#include <instrument/support.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

// HIP's calls are declared here so that a build needs no ROCm. The program links with libamdhip64.
extern "C" {
using Module = struct ihipModule_t*;
int hipModuleLoadData(Module* module, const void* image);
int hipModuleUnload(Module module);
int hipModuleGetGlobal(void** address, size_t* size, Module module, const char* name);
int hipMalloc(void** address, size_t size);
int hipFree(void* address);
int hipMemcpyHtoD(void* to, void* from, size_t size);
int hipMemcpyDtoH(void* to, void* from, size_t size);
int hipGetDevice(int* device);
int hipSetDevice(int device);
int hipDeviceSynchronize();
const char* hipGetErrorString(int error);

[[gnu::visibility("hidden")]] extern const char __instrument_code[], __instrument_recipe[],
    __instrument_results[];
}

namespace {

constexpr int kSuccess = 0, kInvalidValue = 1, kInvalidImage = 200;  // of hipError_t

struct Binding {
  instrument_module* module;
  int device;
  void* state;
};

struct Bindings {
  std::mutex mutex;
  std::map<Module, Binding> of;
};

Bindings& bindings() { return instrument::immortal<Bindings>(); }

int read_text(Module module, const char* name, std::string& text) {
  void* address;
  size_t size;
  if (int error = hipModuleGetGlobal(&address, &size, module, name)) return error;
  text.resize(size);
  int error = hipMemcpyDtoH(text.data(), address, size);
  text.resize(strlen(text.c_str()));
  return error;
}

int reset(const Binding& binding) {
  std::vector<uint64_t> prefix(instrument_state_prefix(binding.module) / sizeof(uint64_t));
  instrument_reset_state(binding.module, nullptr, prefix.data());
  return hipMemcpyHtoD(binding.state, prefix.data(), prefix.size() * sizeof(uint64_t));
}

int drain(const Binding& binding) {
  if (int error = hipDeviceSynchronize()) return error;
  size_t size = instrument_state_prefix(binding.module);
  std::vector<uint64_t> words(size / sizeof(uint64_t));
  if (int error = hipMemcpyDtoH(words.data(), binding.state, size)) return error;
  if (size_t used = instrument_state_used(binding.module, words.data()); used > size) {
    words.resize(used / sizeof(uint64_t));
    if (int error = hipMemcpyDtoH(words.data(), binding.state, used)) return error;
  }
  instrument_collect(binding.module, nullptr, words.data());
  return reset(binding);
}

// Passes on a status. A caller may ignore an error, so the report says it too.
int noted(int error, const char* what) {
  if (error)
    instrument_mark_incomplete((std::string(what) + ": " + hipGetErrorString(error)).c_str());
  return error;
}

int collect(const Binding& binding) {
  int current = binding.device;
  hipGetDevice(&current);
  int error = hipSetDevice(binding.device);
  if (!error) error = drain(binding);
  hipSetDevice(current);
  return noted(error, "the tools' state could not be read from the GPU");
}

void collect_at_end(int is_dying) {
  if (is_dying) return;  // HIP may never answer, and the signal makes the report incomplete
  std::lock_guard lock(bindings().mutex);
  for (const auto& [module, binding] : bindings().of) collect(binding);
}

int connect(Module module, Binding& binding) {
  void* variable;
  size_t size;
  if (int error = hipModuleGetGlobal(&variable, &size, module, "__instrument_buffer_address"))
    return error;
  if (int error = hipGetDevice(&binding.device)) return error;
  if (int error = hipMalloc(&binding.state, instrument_state_size(binding.module))) return error;
  int error = reset(binding);
  if (!error) error = hipMemcpyHtoD(variable, &binding.state, sizeof binding.state);
  if (error) hipFree(binding.state);
  return error;
}

}  // namespace

extern "C" int INSTRUMENT_EXPORT(bind)(Module module) {
  std::lock_guard lock(bindings().mutex);
  if (bindings().of.count(module)) return kSuccess;
  std::string recipe, table;
  if (int error = read_text(module, "__instrument_recipe", recipe)) return error;
  if (recipe != __instrument_recipe) return kInvalidImage;
  if (int error = read_text(module, "__instrument_table", table)) return error;
  Binding binding{instrument_open_module(table.data(), table.size(), __instrument_results), 0, {}};
  if (int error = connect(module, binding))
    return noted(error, "the tools' state could not be set up on the GPU");
  bindings().of[module] = binding;
  // After HIP has started, so that it is called before HIP's own handlers.
  static std::once_flag once;
  std::call_once(once, instrument_before_end, collect_at_end);
  return kSuccess;
}

extern "C" int INSTRUMENT_EXPORT(load)(Module* module) {
  if (int error = hipModuleLoadData(module, __instrument_code)) return error;
  int error = INSTRUMENT_EXPORT(bind)(*module);
  if (error) hipModuleUnload(*module);
  return error;
}

extern "C" int INSTRUMENT_EXPORT(collect)(Module module) {
  std::lock_guard lock(bindings().mutex);
  auto found = bindings().of.find(module);
  int error = found == bindings().of.end() ? kInvalidValue : collect(found->second);
  instrument_flush();
  return error;
}

extern "C" int INSTRUMENT_EXPORT(unload)(Module module) {
  std::lock_guard lock(bindings().mutex);
  auto entry = bindings().of.extract(module);
  if (!entry) return kInvalidValue;
  int error = collect(entry.mapped()), unloaded = hipModuleUnload(module);
  hipFree(entry.mapped().state);
  return error ? error : unloaded;
}
