// Finds the functions and lines of host addresses, with binutils' addr2line.
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/wait.h>

#include "callers.h"

namespace instrument::runtime {
namespace {

struct Symbolizer {
  std::mutex mutex;
  std::map<ReturnAddress, std::vector<Frame>> frames;
};

Symbolizer& symbolizer() {
  // Another thread may be waiting for addr2line when the program forks.
  [[maybe_unused]] static int is_set =
      pthread_atfork(nullptr, nullptr, [] { new (&immortal<Symbolizer>()) Symbolizer; });
  return immortal<Symbolizer>();
}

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

// Looks up all of a binary's new addresses, since most of the time goes into reading its tables.
void look_up(const Binary& binary) {
  std::string path = binary.is_program ? "/proc/" + std::to_string(getpid()) + "/exe" : binary.path;
  std::vector<std::string> command = {"addr2line", "-afi", "-e", path};
  std::vector<ReturnAddress> asked;
  for (uintptr_t offset : offsets_in(binary)) {
    if (!symbolizer().frames.try_emplace({&binary, offset}).second) continue;
    asked.push_back({&binary, offset});
    command.push_back(hexadecimal(offset));
  }
  std::istringstream lines(output_of(command));
  size_t count = 0;
  std::map<size_t, std::string> functions;
  for (std::string symbol, place; std::getline(lines, symbol);) {
    if (symbol.rfind("0x", 0) == 0) {
      ++count;
    } else if (std::getline(lines, place) && count && count <= asked.size()) {
      std::string function = symbol == "??" ? "" : demangle(symbol.c_str());
      functions[count - 1] = function;
      size_t colon = place.rfind(':');
      if (int line = atoi(place.c_str() + colon + 1))
        symbolizer().frames[asked[count - 1]].push_back({function, place.substr(0, colon), line});
    }
  }
  for (size_t at = 0; at < asked.size(); ++at)
    if (std::vector<Frame>& frames = symbolizer().frames[asked[at]]; frames.empty())
      frames.push_back({functions[at], binary.path + "+" + hexadecimal(asked[at].offset), 0});
}

}  // namespace

std::vector<Frame> symbolize(const ReturnAddress& address) {
  std::lock_guard lock(symbolizer().mutex);
  if (!symbolizer().frames.count(address)) look_up(*address.binary);
  return symbolizer().frames[address];
}

}  // namespace instrument::runtime
