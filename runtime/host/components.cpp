// Every executable and library has a copy of the runtime and of its tools. Each copy that is loaded
// after the first hands its calls on to that one. instrument/platforms/cuda/components.py is the
// other half.
#include <dlfcn.h>
#include <link.h>

#include <algorithm>

#include "unbuilt.h"

namespace instrument::runtime {

struct Component {
  const char* name;
  const char* version;
  uint64_t is_in_use;
  void** table;  // every call from outside goes through it
  uint64_t table_size;
  void (**first_constructor)();
  void (**last_constructor)();
};

namespace {

constexpr ElfW(Word) kNoteFormat = 1;
constexpr char kNoteName[] = "instrument";

// Notes are found whatever a version script or RTLD_LOCAL hides.
int find_runtime_in(dl_phdr_info* file, size_t, void* found) {
  for (int index = 0; index < file->dlpi_phnum; ++index) {
    const ElfW(Phdr) & segment = file->dlpi_phdr[index];
    if (segment.p_type != PT_NOTE || segment.p_align > 4) continue;
    char* next = reinterpret_cast<char*>(file->dlpi_addr + segment.p_vaddr);
    for (char* end = next + segment.p_memsz; next + sizeof(ElfW(Nhdr)) <= end;) {
      const auto& note = *reinterpret_cast<ElfW(Nhdr)*>(next);
      char* name = next + sizeof note;
      char* content = name + round_up(note.n_namesz, 4);
      next = content + round_up(note.n_descsz, 4);
      if (note.n_namesz != sizeof kNoteName || note.n_type != kNoteFormat) continue;
      if (memcmp(name, kNoteName, sizeof kNoteName)) continue;
      auto* runtime = reinterpret_cast<Component*>(content + *reinterpret_cast<int32_t*>(content));
      if (runtime->is_in_use) return *static_cast<Component**>(found) = runtime, 1;
    }
  }
  return 0;
}

std::string file_of(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) && info.dli_fname ? info.dli_fname : "the program";
}

// Pins the library that holds an address. The report is made at exit from a library's tables and
// device state, so dlclose must leave it.
void keep_loaded(const void* address) {
  Dl_info info;
  link_map* file = nullptr;
  if (dladdr1(address, &info, reinterpret_cast<void**>(&file), RTLD_DL_LINKMAP) && *file->l_name)
    dlopen(file->l_name, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

void join(Component& copy, const Component* in_use) {
  if (!in_use) {
    copy.is_in_use = true;
    std::for_each(copy.first_constructor, copy.last_constructor, [](auto run) { run(); });
  } else if (strcmp(copy.version, in_use->version)) {
    if (excuse_interposer(&copy)) return;
    print("instrument: error: " + file_of(&copy) + " and " + file_of(in_use) +
          " differ in the device, version or options of " + copy.name + "; build them alike\n");
    _Exit(2);
  } else {
    std::copy_n(in_use->table, copy.table_size, copy.table);
  }
}

}  // namespace

// Both run in constructors, which the dynamic loader runs one at a time.
extern "C" void __instrument_join_runtime(Component* copy) {
  keep_loaded(copy);
  Component* in_use = nullptr;
  dl_iterate_phdr(find_runtime_in, &in_use);
  join(*copy, in_use);
}

extern "C" void __instrument_join_tool(Component* copy) {
  static auto* in_use = new std::map<std::string, const Component*>;
  if (is_interposer_excused() && excuse_interposer(copy)) return;
  auto [entry, is_first] = in_use->emplace(copy->name, copy);
  join(*copy, is_first ? nullptr : entry->second);
}

}  // namespace instrument::runtime
