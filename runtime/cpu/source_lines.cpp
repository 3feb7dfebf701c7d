#include "source_lines.h"

#include <elf.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <string_view>
#include <vector>

namespace instrument::cpu {
namespace {

// A reader of DWARF's bytes. Past the end it gives zeros, so a damaged table finds nothing and does
// no harm.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  bool empty() const { return bytes_.empty(); }

  std::string_view take(size_t count) {
    std::string_view taken = bytes_.substr(0, count);
    bytes_.remove_prefix(taken.size());
    return taken;
  }

  template <class T>
  T read() {
    T value{};
    std::string_view taken = take(sizeof value);
    if (taken.size() == sizeof value) memcpy(&value, taken.data(), sizeof value);
    return value;
  }

  std::string_view text() {
    std::string_view taken = take(bytes_.find('\0'));
    take(1);
    return taken;
  }

  uint64_t leb128(bool is_signed = false) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64;) {
      uint8_t byte = read<uint8_t>();
      value |= uint64_t{byte & 0x7fu} << shift;
      shift += 7;
      if (byte & 0x80) continue;
      if (is_signed && byte & 0x40 && shift < 64) value |= ~uint64_t{0} << shift;
      break;
    }
    return value;
  }

 private:
  std::string_view bytes_;
};

std::vector<std::string> read_file_names(Reader& header) {
  std::vector<std::string_view> directories{""};
  for (std::string_view name; !(name = header.text()).empty();) directories.push_back(name);
  std::vector<std::string> files{""};
  for (std::string_view name; !(name = header.text()).empty();) {
    uint64_t directory = header.leb128();
    header.leb128();  // time
    header.leb128();  // size
    bool joined = directory && directory < directories.size() && name[0] != '/';
    files.push_back((joined ? std::string(directories[directory]) + "/" : "").append(name));
  }
  return files;
}

std::optional<SourceLine> search_unit(Reader unit, uint64_t wanted) {
  enum { kExtended, kCopy, kAdvanceAddress, kAdvanceLine, kSetFile };
  enum { kConstantAdvance = 8, kFixedAdvance };
  enum { kEndSequence = 1, kSetAddress };
  if (unit.read<uint16_t>() != 4) return std::nullopt;
  Reader header(unit.take(unit.read<uint32_t>()));
  header.take(3);  // the same for all x86 code
  int line_base = header.read<int8_t>();
  unsigned line_range = header.read<uint8_t>(), first_special = header.read<uint8_t>();
  std::string_view operand_counts = header.take(first_special - 1);
  std::vector<std::string> files = read_file_names(header);
  if (!line_range || operand_counts.size() + 1 != first_special) return std::nullopt;

  struct Row {
    uint64_t address = 0, file = 1;
    int line = 1;
  } row;
  // Code that merges several lines has line 0; the line before it is the best guess.
  constexpr Row kNone{UINT64_MAX};
  Row previous = kNone;
  while (!unit.empty()) {
    unsigned opcode = unit.read<uint8_t>();
    bool emits = opcode == kCopy, ends = false;
    if (opcode >= first_special) {
      row.address += (opcode - first_special) / line_range;
      row.line += line_base + int((opcode - first_special) % line_range);
      emits = true;
    } else if (opcode == kExtended) {
      Reader extended(unit.take(unit.leb128()));
      uint8_t operation = extended.read<uint8_t>();
      if (operation == kSetAddress) row.address = extended.read<uint64_t>();
      emits = ends = operation == kEndSequence;
    } else if (opcode == kAdvanceAddress) {
      row.address += unit.leb128();
    } else if (opcode == kAdvanceLine) {
      row.line += static_cast<int>(unit.leb128(true));
    } else if (opcode == kSetFile) {
      row.file = unit.leb128();
    } else if (opcode == kConstantAdvance) {
      row.address += (255 - first_special) / line_range;
    } else if (opcode == kFixedAdvance) {
      row.address += unit.read<uint16_t>();
    } else {
      for (int left = operand_counts[opcode - 1]; left > 0; --left) unit.leb128();
    }
    if (!emits) continue;
    if (previous.address <= wanted && wanted < row.address && previous.file < files.size())
      return SourceLine{files[previous.file], previous.line};
    if (row.line) previous = row;
    if (!ends) continue;
    row = {};
    previous = kNone;
  }
  return std::nullopt;
}

std::string_view find_line_section(std::string_view image) {
  auto from = [&](uint64_t offset) {
    return Reader(offset < image.size() ? image.substr(offset) : "");
  };
  auto file = from(0).read<Elf64_Ehdr>();
  auto section = [&](unsigned index) {
    return from(file.e_shoff + index * sizeof(Elf64_Shdr)).read<Elf64_Shdr>();
  };
  for (unsigned index = 0; index < file.e_shnum; ++index) {
    Elf64_Shdr header = section(index);
    if (from(section(file.e_shstrndx).sh_offset + header.sh_name).text() == ".debug_line" &&
        !(header.sh_flags & SHF_COMPRESSED))
      return from(header.sh_offset).take(header.sh_size);
  }
  return {};
}

struct Binary {
  uintptr_t address;  // becomes the address within the file
  const char* path;
};

int match_binary(dl_phdr_info* loaded, size_t, void* data) {
  auto& binary = *static_cast<Binary*>(data);
  for (int i = 0; i < loaded->dlpi_phnum; ++i) {
    const auto& segment = loaded->dlpi_phdr[i];
    if (segment.p_type != PT_LOAD || !(segment.p_flags & PF_X) ||
        binary.address - loaded->dlpi_addr - segment.p_vaddr >= segment.p_memsz)
      continue;
    binary.address -= loaded->dlpi_addr;
    binary.path = *loaded->dlpi_name ? loaded->dlpi_name : "/proc/self/exe";
    return 1;
  }
  return 0;
}

}  // namespace

std::optional<SourceLine> find_source_line(const void* address) {
  Binary binary{reinterpret_cast<uintptr_t>(address), nullptr};
  if (!dl_iterate_phdr(match_binary, &binary)) return std::nullopt;
  int descriptor = open(binary.path, O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return std::nullopt;
  struct stat status{};
  fstat(descriptor, &status);
  size_t size = status.st_size;
  void* image = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  close(descriptor);
  if (image == MAP_FAILED) return std::nullopt;
  std::optional<SourceLine> found;
  for (Reader units(find_line_section({static_cast<char*>(image), size}));
       !units.empty() && !found;)
    found = search_unit(Reader(units.take(units.read<uint32_t>())), binary.address);
  munmap(image, size);
  return found;
}

}  // namespace instrument::cpu
