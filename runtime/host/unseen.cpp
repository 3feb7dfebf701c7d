// Looks, as the program ends, for what may have kept kernels from every tool.
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <fstream>

#include "runtime.h"

namespace instrument::runtime {
namespace {

constexpr int kLeastDriver = CUDART_VERSION / 1000 * 1000;
constexpr char kRegister[] = "__cudaRegisterFatBinary";

std::string read_at(std::ifstream& file, uint64_t offset, uint64_t size) {
  std::string bytes(size, '\0');
  file.seekg(offset).read(bytes.data(), size);
  return bytes;
}

// Returns whether a binary has kernels that it does not launch through our runtime.
bool launches_by_itself(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  ElfW(Ehdr) header{};
  file.read(reinterpret_cast<char*>(&header), sizeof header);
  std::vector<ElfW(Shdr)> sections(header.e_shnum);
  file.seekg(header.e_shoff)
      .read(reinterpret_cast<char*>(sections.data()), sections.size() * sizeof(ElfW(Shdr)));
  if (!file || header.e_shstrndx >= sections.size()) return false;
  auto content = [&](const ElfW(Shdr) & each) {
    return read_at(file, each.sh_offset, each.sh_size);
  };
  std::string names = content(sections[header.e_shstrndx]);
  auto find = [&](std::string_view name) {
    return std::find_if(sections.begin(), sections.end(), [&](const ElfW(Shdr) & each) {
      return each.sh_name < names.size() && name == names.c_str() + each.sh_name;
    });
  };
  if (find(".nvFatBinSegment") == sections.end() || find(".note.instrument") != sections.end())
    return false;
  auto symbols = find(".dynstr");
  Dl_info provider{};
  return symbols == sections.end() || content(*symbols).find(kRegister) == std::string::npos ||
         !dladdr(dlsym(RTLD_DEFAULT, kRegister), &provider) ||
         strstr(provider.dli_fname, "libcudart");
}

void* driver_symbol(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return driver ? dlsym(driver, name) : nullptr;
}

}  // namespace

std::vector<UnseenBinary> unseen_binaries() {
  std::vector<std::string> paths;
  auto add = [](dl_phdr_info* file, size_t, void* list) {
    return static_cast<std::vector<std::string>*>(list)->push_back(file->dlpi_name), 0;
  };
  dl_iterate_phdr(add, &paths);
  std::vector<UnseenBinary> found;
  for (const std::string& path : paths) {
    std::string name = path.empty() ? program_invocation_short_name : basename(path.c_str());
    if (launches_by_itself(path.empty() ? "/proc/self/exe" : path))
      found.push_back({name, is_vendors_library(name.c_str())});
  }
  return found;
}

// The driver is asked, because CUDA's runtime has shut down by now.
std::string why_no_gpu() {
  auto* start = reinterpret_cast<int (*)(unsigned)>(driver_symbol("cuInit"));
  auto* ask = reinterpret_cast<int (*)(int*)>(driver_symbol("cuDriverGetVersion"));
  int version = 0;
  if (!start || !ask) return "NVIDIA's driver is not installed";
  if (!ask(&version) && version < kLeastDriver)
    return "NVIDIA's driver is too old for CUDA " + std::to_string(kLeastDriver / 1000);
  int status = start(0);  // the numbers are those of the runtime's errors
  if (status == cudaSuccess || status == cudaErrorCudartUnloading) return "";
  return "NVIDIA's driver did not start (error " + std::to_string(status) + ")";
}

}  // namespace instrument::runtime
