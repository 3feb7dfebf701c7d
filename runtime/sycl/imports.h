// Puts our functions between SYCL's library and those that it calls. Defining the same names would
// not do: a library that is loaded later, or a second instrumented one, would never be called.
#pragma once

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace instrument::sycl {

// Returns the pointer through which a loaded library calls a function of another; null if it has
// none.
inline void** find_import(const link_map& library, const char* name) {
  ElfW(Addr) entries[DT_NUM] = {};
  for (const ElfW(Dyn)* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry)
    if (entry->d_tag < DT_NUM) entries[entry->d_tag] = entry->d_un.d_ptr;
  auto* symbols = reinterpret_cast<const ElfW(Sym)*>(entries[DT_SYMTAB]);
  auto* names = reinterpret_cast<const char*>(entries[DT_STRTAB]);
  auto* imports = reinterpret_cast<const ElfW(Rela)*>(entries[DT_JMPREL]);
  for (size_t index = 0; index < entries[DT_PLTRELSZ] / sizeof *imports; ++index)
    if (!strcmp(names + symbols[ELF64_R_SYM(imports[index].r_info)].st_name, name))
      return reinterpret_cast<void**>(library.l_addr + imports[index].r_offset);
  return nullptr;
}

// Makes the library that defines `resident` call `ours` for `name`. `next` must hold the real
// function, and is changed if another copy of this runtime came first.
template <class Function>
bool redirect(const void* resident, const char* name, Function* ours, Function*& next) {
  auto library_of = [](const void* address) {
    Dl_info ignored;
    void* library = nullptr;
    dladdr1(address, &ignored, &library, RTLD_DL_LINKMAP);
    return static_cast<const link_map*>(library);
  };
  const link_map* library = library_of(resident);
  void** import = library ? find_import(*library, name) : nullptr;
  uintptr_t size = sysconf(_SC_PAGESIZE), page = reinterpret_cast<uintptr_t>(import) / size * size;
  if (!import || mprotect(reinterpret_cast<void*>(page), size, PROT_READ | PROT_WRITE))
    return false;
  // Until its first use, an import may lead to the loader, which would overwrite ours.
  if (library_of(*import) != library) next = reinterpret_cast<Function*>(*import);
  *import = reinterpret_cast<void*>(ours);
  return true;
}

}  // namespace instrument::sycl
