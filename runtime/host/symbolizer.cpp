// Finds the functions and lines of host addresses, with binutils' addr2line.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/wait.h>

#include <fstream>

#include "callers.h"

namespace instrument::runtime {
namespace {

struct Symbolizer {
  std::mutex mutex;
  std::map<ReturnAddress, std::vector<Frame>> frames;
};

Symbolizer& symbolizer() { return per_process<Symbolizer>(); }

// Runs a program with no environment, so that nothing is preloaded into it. It gives no output if
// it is not installed.
std::string output_of(std::vector<std::string> words) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC)) return "";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  pid_t child;
  int error =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), &arguments.back());
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  std::string output;
  char buffer[4096];
  for (ssize_t size; (size = TEMP_FAILURE_RETRY(read(ends[0], buffer, sizeof buffer))) > 0;)
    output.append(buffer, size);
  close(ends[0]);
  if (!error) TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  return output;
}

bool is_stripped(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  ElfW(Ehdr) header{};
  file.read(reinterpret_cast<char*>(&header), sizeof header).seekg(header.e_shoff);
  ElfW(Shdr) section;
  for (int left = header.e_shnum; left--;)
    if (file.read(reinterpret_cast<char*>(&section), sizeof section))
      if (section.sh_type == SHT_SYMTAB) return false;
  return true;
}

// Names a function of a stripped binary. addr2line would give the nearest name that is exported.
std::string exported_name(const ReturnAddress& address) {
  Dl_info info;
  link_map* file = nullptr;
  void* loaded = reinterpret_cast<void*>(address.binary->base + address.offset);
  bool is_there = dladdr1(loaded, &info, reinterpret_cast<void**>(&file), RTLD_DL_LINKMAP) &&
                  file->l_addr == address.binary->base && file->l_name == address.binary->name;
  return is_there && info.dli_sname ? demangle(info.dli_sname) : "";
}

// Reads addr2line's answers: each is an address, and then a function and a place for each frame.
std::vector<std::vector<Frame>> parse(const std::string& output) {
  std::vector<std::vector<Frame>> answers;
  std::istringstream lines(output);
  for (std::string symbol, place; std::getline(lines, symbol);) {
    if (symbol.rfind("0x", 0) == 0) {
      answers.emplace_back();
    } else if (std::getline(lines, place) && !answers.empty()) {
      size_t colon = place.rfind(':');
      answers.back().push_back({symbol == "??" ? "" : demangle(symbol.c_str()),
                                place.substr(0, colon), atoi(place.c_str() + colon + 1)});
    }
  }
  return answers;
}

// Looks up all of a binary's new addresses, since most of the time goes into reading its tables.
void look_up(const Binary& binary) {
  std::string path =
      binary.is_program() ? "/proc/" + std::to_string(getpid()) + "/exe" : binary.path;
  std::vector<std::string> command = {"addr2line", "-afi", "-e", path};
  std::vector<ReturnAddress> asked;
  for (uintptr_t offset : offsets_in(binary)) {
    if (symbolizer().frames.count({&binary, offset})) continue;
    asked.push_back({&binary, offset});
    // Twice, because at first it gives an inlined C or static function the name of its caller.
    command.insert(command.end(), 2, hexadecimal(offset));
  }
  std::vector<std::vector<Frame>> answers = parse(output_of(command));
  answers.resize(2 * asked.size());
  bool has_names = !is_stripped(path);
  for (size_t at = 0; at < asked.size(); ++at) {
    const std::vector<Frame>& answer = answers[2 * at + 1];
    std::vector<Frame>& frames = symbolizer().frames[asked[at]];
    for (const Frame& frame : answer)
      if (frame.line) frames.push_back(frame);
    if (!frames.empty()) continue;
    bool is_named = has_names && !answer.empty();
    frames.push_back({is_named ? answer.back().function : exported_name(asked[at]),
                      binary.path + "+" + hexadecimal(asked[at].offset), 0});
  }
}

}  // namespace

std::vector<Frame> symbolize(const ReturnAddress& address) {
  std::lock_guard lock(symbolizer().mutex);
  if (!symbolizer().frames.count(address)) look_up(*address.binary);
  return symbolizer().frames[address];
}

}  // namespace instrument::runtime
