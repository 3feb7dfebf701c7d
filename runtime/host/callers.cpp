// Keeps the host's call stacks as return addresses, and finds their lines once a finding needs one.
#include <dlfcn.h>
#include <execinfo.h>
#include <instrument/callers.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <sstream>

#include "runtime.h"

namespace instrument {
namespace runtime {
namespace {

constexpr unsigned kFirstNumber = 1 << 28, kMostStacks = 1 << 18;
constexpr int kMostFrames = 40;

using Stack = std::pair<unsigned, std::vector<void*>>;  // a site, and return addresses

struct Depot {
  std::mutex mutex;
  std::map<Stack, unsigned> numbers;
  std::vector<const Stack*> stacks;
  std::map<void*, std::vector<Frame>> frames;  // several, where calls were inlined
};

Depot& depot() { return immortal<Depot>(); }

std::string output_of(const std::string& command) {
  std::string output;
  if (FILE* pipe = popen(command.c_str(), "re")) {
    for (int byte; (byte = fgetc(pipe)) != EOF;) output += byte;
    pclose(pipe);
  }
  return output;
}

// Finds the lines of some addresses. Nothing is found for a binary that has no line table, or where
// binutils is not installed.
void look_up(const link_map& binary, const std::vector<void*>& addresses) {
  std::string path = *binary.l_name ? binary.l_name : "/proc/" + std::to_string(getpid()) + "/exe";
  std::ostringstream command;
  command << "addr2line 2>/dev/null </dev/null -aCfi -e '" << std::hex;
  for (char each : path) command << (each == '\'' ? "'\\''" : std::string(1, each));
  command << "'";
  for (void* address : addresses) command << ' ' << uintptr_t(address) - binary.l_addr - 1;
  std::istringstream lines(output_of(command.str()));
  size_t count = 0;
  for (std::string function, place; std::getline(lines, function);) {
    if (function.rfind("0x", 0) == 0) {
      ++count;
    } else if (std::getline(lines, place) && count && count <= addresses.size()) {
      size_t colon = place.rfind(':');
      if (int line = atoi(place.c_str() + colon + 1))
        depot().frames[addresses[count - 1]].push_back({function, place.substr(0, colon), line});
    }
  }
}

std::vector<Frame> frames_of(const std::vector<void*>& addresses) {
  std::map<const link_map*, std::vector<void*>> unknown;
  for (void* address : addresses) {
    Dl_info info;
    void* binary = nullptr;
    if (depot().frames.try_emplace(address).second &&
        dladdr1(address, &info, &binary, RTLD_DL_LINKMAP) && !strstr(info.dli_fname, "/libc.so"))
      unknown[static_cast<link_map*>(binary)].push_back(address);
  }
  for (const auto& [binary, own] : unknown) look_up(*binary, own);
  std::vector<Frame> frames;
  for (void* address : addresses)
    for (const Frame& frame : depot().frames[address]) frames.push_back(frame);
  return frames;
}

}  // namespace

unsigned without_callers(unsigned site) {
  if (site < kFirstNumber || site == kNoSite) return site;
  std::lock_guard lock(depot().mutex);
  return site - kFirstNumber < depot().stacks.size() ? depot().stacks[site - kFirstNumber]->first
                                                     : kNoSite;
}

std::vector<Frame> callers_of(unsigned site) {
  if (site < kFirstNumber || without_callers(site) == kNoSite) return {};
  Location own = locate(site);
  std::unique_lock lock(depot().mutex);
  std::vector<Frame> frames = frames_of(depot().stacks[site - kFirstNumber]->second);
  lock.unlock();
  auto name = [](const std::string& file) { return std::filesystem::path(file).filename(); };
  auto at_site = std::find_if(frames.begin(), frames.end(), [&](const Frame& frame) {
    return frame.line == own.line && name(frame.file) == name(own.file);
  });
  frames.erase(frames.begin(), at_site + (at_site != frames.end()));
  for (Frame& frame : frames) frame.file = as_in_sites(frame.file);
  return frames;
}

}  // namespace runtime

unsigned with_callers(unsigned site) {
  using namespace runtime;
  if (site >= kFirstNumber) return site;
  Stack stack{site, std::vector<void*>(kMostFrames)};
  stack.second.resize(backtrace(stack.second.data(), kMostFrames));
  std::lock_guard lock(depot().mutex);
  if (depot().stacks.size() == kMostStacks) return site;
  auto [entry, is_new] = depot().numbers.emplace(stack, kFirstNumber + depot().stacks.size());
  if (is_new) depot().stacks.push_back(&entry->first);
  return entry->second;
}

}  // namespace instrument
