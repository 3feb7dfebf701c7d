// Remembers where each kernel was launched from, for the findings that it makes on the device.
#include <algorithm>

#include "callers.h"

namespace instrument::runtime {
namespace {

// One kernel's launches. Each launch in the process has a serial number, counting from 1.
struct Launched {
  const Module* module;
  std::string kernel;
  unsigned site = kNoSite;  // of the latest
  uint64_t latest = 0, latest_from_elsewhere = 0;
};

struct Launches {
  std::mutex mutex;
  std::unordered_map<const char*, Launched> by_kernel;
  std::unordered_map<unsigned, std::string> kernels_by_site;
  uint64_t count = 0, ended = 0;  // all up to `ended` have delivered their messages
};

Launches& launches() { return per_process<Launches>(); }

void add(Launches& all, const Event& launch) {
  if (launch.kind != Kind::launch || !*launch.kernel) return;
  if (launch.site != kNoSite) all.kernels_by_site.try_emplace(launch.site, launch.kernel);
  if (!launch.module) return;
  Launched& own = all.by_kernel[launch.kernel];
  if (own.module != launch.module) own = {launch.module, launch.kernel};
  if (std::exchange(own.site, launch.site) != launch.site) own.latest_from_elsewhere = own.latest;
  own.latest = ++all.count;
}

}  // namespace

void note_launch_site(const Event& launch) {
  if (current_session()) return;  // Python launches those
  Launches& all = launches();
  std::lock_guard lock(all.mutex);
  if (!launch.nodes) return add(all, launch);
  for (const Event& node : *launch.nodes) add(all, node);
}

std::string kernel_launched_at(unsigned site) {
  std::lock_guard lock(launches().mutex);
  auto found = launches().kernels_by_site.find(site);
  return found == launches().kernels_by_site.end() ? "" : found->second;
}

unsigned launch_site_of(unsigned device_site) {
  device_site = without_callers(device_site);
  std::vector<LoadedModule*> loaded = modules();
  auto has_site = [&](const Module* each) {
    return !each->session() && each->has_site(device_site);
  };
  auto module = std::find_if(loaded.begin(), loaded.end(), has_site);
  if (module == loaded.end()) return kNoSite;
  std::string kernel = locate(device_site).kernel;
  // A function that several kernels call has its own name there, and any of them may have run it.
  auto is_named = [&](const auto& each) { return demangle(each.first.c_str()) == kernel; };
  bool is_kernel = std::any_of((*module)->kernels.begin(), (*module)->kernels.end(), is_named);
  std::set<unsigned> sites;
  std::unique_lock lock(launches().mutex);
  uint64_t ended = is_delivering ? launches().ended : 0;
  for (const auto& [key, each] : launches().by_kernel) {
    if (each.module != *module || (is_kernel && each.kernel != kernel)) continue;
    if (each.latest_from_elsewhere > ended) return kNoSite;
    if (each.latest > ended) sites.insert(each.site);
  }
  lock.unlock();
  return sites.size() == 1 && is_unbuilt(*sites.begin()) ? *sites.begin() : kNoSite;
}

DeviceWait::DeviceWait() {
  std::lock_guard lock(launches().mutex);
  launches_before_ = launches().count;
}

void DeviceWait::succeeded() {
  if (context_count() > 1) return;  // the others' kernels may still be running
  std::lock_guard lock(launches().mutex);
  launches().ended = std::max(launches().ended, launches_before_);
}

}  // namespace instrument::runtime
