// Says which of the process's binaries holds an address.
#include <link.h>

#include <cstring>

#include "preload.h"

namespace instrument::preload {
namespace {

// instrument/platforms/cuda/components.py writes the note.
bool has_our_note(const dl_phdr_info& file, const ElfW(Phdr) & segment) {
  constexpr char kName[] = "instrument";
  return segment.p_type == PT_NOTE &&
         memmem(reinterpret_cast<void*>(file.dlpi_addr + segment.p_vaddr), segment.p_memsz, kName,
                sizeof kName);
}

}  // namespace

Place place_of(const void* address) {
  struct Search {
    uintptr_t address;
    Place found;
  } search{uintptr_t(address), {}};
  auto look = [](dl_phdr_info* file, size_t, void* given) -> int {
    auto& [address, found] = *static_cast<Search*>(given);
    const ElfW(Phdr)* first = file->dlpi_phdr, *last = first + file->dlpi_phnum;
    for (auto* each = first; each != last; ++each)
      if (each->p_type == PT_LOAD && address - file->dlpi_addr - each->p_vaddr < each->p_memsz)
        found = {file->dlpi_name, !(each->p_flags & PF_W), false};
    for (auto* each = first; found.file && each != last; ++each)
      found.is_ours |= has_our_note(*file, *each);
    return found.file != nullptr;
  };
  dl_iterate_phdr(look, &search);
  return search.found;
}

}  // namespace instrument::preload
