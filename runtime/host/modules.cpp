// The instrumented objects in this process: their site tables, kernels and variables.

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <shared_mutex>
#include <unordered_map>

#include "callers.h"
#include "unbuilt.h"

extern "C" {
void** __cudaRegisterFatBinary(void* wrapper);
void __cudaRegisterFatBinaryEnd(void** handle);
void __cudaUnregisterFatBinary(void** handle);
void __cudaRegisterFunction(void** handle, const char* stub, char* name, const char* device_name,
                            int thread_limit, uint3*, uint3*, dim3*, dim3*, int*);
void __cudaRegisterVar(void** handle, char* shadow, char* name, const char* device_name,
                       int is_extern, size_t size, int is_constant, int is_global);
}

namespace instrument {
namespace runtime {
namespace {

struct Registry {
  std::shared_mutex mutex;
  std::vector<LoadedModule*> modules;  // in the order of their sites
  std::unordered_map<const void*, Kernel> kernels;
  std::atomic<LoadedModule*> hooks_file{nullptr};
  std::atomic<size_t> loaded{0};
  std::atomic<bool> is_cpu{false}, has_sessions{false};
  unsigned next_site = 0;
};

Registry& registry() { return immortal<Registry>(); }

// Finds a site's module. It is called under the registry's lock.
const LoadedModule* module_of(unsigned site) {
  const std::vector<LoadedModule*>& all = registry().modules;
  auto after = std::partition_point(all.begin(), all.end(),
                                    [&](auto* module) { return module->device_base <= site; });
  return after == all.begin() ? nullptr : after[-1];
}

char* new_placeholder(LoadedModule& module) {
  return module.placeholders.emplace_back(new char).get();  // only its address matters
}

}  // namespace

std::vector<LoadedModule*> modules() {
  std::shared_lock lock(registry().mutex);
  return registry().modules;
}

size_t modules_loaded() { return registry().loaded; }

LoadedModule* hooks_file() { return registry().hooks_file; }

const Kernel* find_kernel(const void* function) {
  std::shared_lock lock(registry().mutex);
  auto found = registry().kernels.find(function);
  return found == registry().kernels.end() ? nullptr : &found->second;
}

std::vector<const void*> recursive_kernels() {
  std::shared_lock lock(registry().mutex);
  std::vector<const void*> found;
  for (const LoadedModule* module : registry().modules)
    for (const Json& name : module->table["recursive_kernels"].items)
      if (auto* function = module->kernel(name.text)) found.push_back(function);
  return found;
}

void add_kernel_handle(const void* handle, const void* function) {
  std::unique_lock lock(registry().mutex);
  auto& kernels = registry().kernels;
  if (auto found = kernels.find(function); found != kernels.end() && handle != function)
    kernels.insert_or_assign(handle, found->second);  // a reset lets CUDA use a handle again
}

SiteRow find_site(unsigned site) {
  site = without_callers(site);
  std::shared_lock lock(registry().mutex);
  if (const LoadedModule* module = module_of(site)) {
    const std::pair<const char*, uint64_t> sides[] = {{"device_sites", module->device_base},
                                                      {"host_sites", module->unit->host_base}};
    for (auto [key, base] : sides) {
      const std::vector<Json>& rows = module->table[key].items;
      if (site >= base && site - base < rows.size()) return {&module->table, &rows[site - base]};
    }
  }
  return {nullptr, nullptr};
}

unsigned take_site_number() {
  std::unique_lock lock(registry().mutex);
  return registry().next_site++;
}

bool has_sessions() { return registry().has_sessions; }

Session* session_of(unsigned site) {
  if (!registry().has_sessions) return nullptr;
  std::shared_lock lock(registry().mutex);
  const LoadedModule* module = module_of(site);
  return module && module->has_site(site) ? module->own_session : nullptr;
}

std::optional<std::string_view> sender_of(detail::MessageHeader header) {
  if (header.tool_index() == -1) return "";
  std::shared_lock lock(registry().mutex);
  const LoadedModule* module = module_of(header.site());
  if (!module || size_t(header.tool_index()) >= module->tool_names.size()) return std::nullopt;
  return module->tool_names[header.tool_index()];
}

std::string demangle(const char* symbol) {
  // In relocatable device code, clang adds these to the names that are a file's own.
  std::string plain = symbol;
  plain = plain.substr(0, std::min(plain.rfind("__intern__"), plain.rfind("__static__")));
  return strncmp(symbol, "_Z", 2) ? symbol : demangle_or(plain.c_str(), symbol);
}

std::string as_in_sites(const std::string& file) {
  std::filesystem::path path = std::filesystem::path(file).lexically_normal();
  for (const LoadedModule* module : modules()) {
    const std::string& directory = module->table["directory"].text;
    if (module->table["source"].text[0] == '/' || directory.empty() || !path.is_absolute())
      continue;
    std::string relative = path.lexically_relative(directory);
    auto is_in = [&](const Json& frame) { return frame.at(0).text == relative; };
    const std::vector<Json>& frames = module->table["frames"].items;
    if (relative.rfind("../", 0) != 0 || std::any_of(frames.begin(), frames.end(), is_in))
      return relative;
  }
  return path;
}

const void* LoadedModule::kernel(const std::string& name) const {
  auto found = kernels.find(name);
  return found == kernels.end() ? nullptr : found->second;
}

LoadedModule& register_unit(Unit& unit, Session* session) {
  auto* module = new LoadedModule;
  std::optional<Json> table = Json::parse({unit.table, unit.table_size});
  if (!table) {
    print("instrument: error: this program's site table is damaged\n");
    _Exit(2);
  }
  module->table = std::move(*table);
  for (const Json& tool : module->table["tools"].items)
    module->tool_names.push_back(tool["name"].text);
  module->unit = &unit;
  module->own_session = session;
  unit.module = module;
  {
    std::unique_lock lock(registry().mutex);
    if (registry().modules.empty()) registry().is_cpu = module->table["device"].text == "cpu";
    if (session) registry().has_sessions = true;
    module->index = session ? session->module_count++ : registry().modules.size();
    module->device_base = registry().next_site;
    unit.host_base = module->device_base + module->device_site_count();
    // One with no sites takes a number too, since a message finds its module by its site.
    registry().next_site = std::max<unsigned>(
        unit.host_base + module->table["host_sites"].items.size(), module->device_base + 1);
    registry().modules.push_back(module);
    ++registry().loaded;
    if (module->table["is_hooks_file"].number && !hooks_file()) registry().hooks_file = module;
  }
  open_journal(*module);
  return *module;
}

const void* register_kernel(LoadedModule& module, void** handle, const char* name) {
  if (module.library) {
    cudaKernel_t kernel = nullptr;
    if (cudaLibraryGetKernel(&kernel, module.library, name))
      mark_incomplete(std::string("CUDA did not find the kernel ") + name);
    return module.kernels[name] = kernel;
  }
  char* stub = new_placeholder(module);
  __cudaRegisterFunction(handle, stub, const_cast<char*>(name), name, -1, 0, 0, 0, 0, 0);
  return module.kernels[name] = stub;
}

const void* register_variable(LoadedModule& module, void** handle, const char* name, size_t size) {
  if (module.library) return module.symbols[name] = nullptr;
  char* shadow = new_placeholder(module);
  __cudaRegisterVar(handle, shadow, const_cast<char*>(name), name, 0, size, 0, 0);
  return module.symbols[name] = shadow;
}

void unregister(LoadedModule* module) {
  std::unique_lock lock(registry().mutex);
  for (auto& [name, stub] : module->kernels) registry().kernels.erase(stub);
  std::vector<LoadedModule*>& all = registry().modules;
  all.erase(std::find(all.begin(), all.end(), module));
  delete module;
}

extern "C" void __instrument_register_unit(Unit* unit) {
  if (!is_interposer_excused() || !excuse_interposer(unit)) register_unit(*unit, nullptr);
}

extern "C" void __instrument_register_kernel(Unit* unit, const void* stub, const char* name) {
  std::unique_lock lock(registry().mutex);
  unit->module->kernels[name] = stub;
  const std::vector<Json>& recursive = unit->module->table["recursive_kernels"].items;
  auto is_named = [&](const Json& each) { return each.text == name; };
  bool is_recursive = std::any_of(recursive.begin(), recursive.end(), is_named);
  // A template's stub is shared by the modules that instantiate it, and CUDA takes the first.
  registry().kernels.emplace(stub, Kernel{unit->module, name, demangle(name), is_recursive});
}

extern "C" void __instrument_register_variable(Unit* unit, const void* shadow, const char* name,
                                               size_t size, int is_constant) {
  unit->module->symbols[name] = shadow;
  unit->module->own_variables.push_back({demangle(name), name, size, is_constant != 0});
}

// Registers what passes added, since the compiler registers only what is in the source.
extern "C" void __instrument_register_device_code(Unit* unit, void** handle) {
  LoadedModule& module = *unit->module;
  const Json& variables = module.table["added_variables"];
  for (size_t index = 0; index < variables.keys.size(); ++index) {
    const char* name = variables.keys[index].c_str();
    if (!module.symbols.count(name))
      register_variable(module, handle, name, variables.items[index].number);
  }
  for (const Json& kernel : module.table["added_kernels"].items)
    register_kernel(module, handle, kernel.text.c_str());
  module.has_device_code = true;
  ++registry().loaded;
}

extern "C" void __instrument_register_linked(DeviceLink* link, void (*register_globals)(void**)) {
  if (!link->handle) {
    link->handle = __cudaRegisterFatBinary(link->fatbin_wrapper);
    auto unregister = [](int, void* handle) {
      __cudaUnregisterFatBinary(static_cast<void**>(handle));
    };
    on_exit(unregister, link->handle);
  }
  if (register_globals) register_globals(link->handle);
}

extern "C" void __instrument_end_linked(DeviceLink* link, void (*register_globals)(void**)) {
  __instrument_register_linked(link, register_globals);
  if (--link->ends_awaited) return;
  __instrument_register_device_code(&link->unit, link->handle);
  __cudaRegisterFatBinaryEnd(link->handle);
}

}  // namespace runtime

Location locate(unsigned site) {
  auto [table, row] = runtime::find_site(site);
  if (!row) {
    std::optional<runtime::Frame> own = runtime::unbuilt_place(site);
    return own ? Location{own->file, int(own->line), own->function} : Location{};
  }
  const Json& stack = (*row)["stack"];
  const Json& frame = stack.items.empty()
                          ? stack.at(0)
                          : (*table)["frames"].at(stack.at((*row)["own"].number).number);
  return {frame.at(0).text, int(frame.at(1).number),
          (*table)["kernels"].at((*row)["kernel"].number).text};
}

bool is_cpu_device() { return runtime::registry().is_cpu; }

}  // namespace instrument
