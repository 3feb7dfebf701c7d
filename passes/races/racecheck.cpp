// racecheck on the host: opens and closes each launch, and turns races into findings.
#include <instrument/arrays.h>
#include <instrument/callers.h>
#include <instrument/coverage.h>

#include <memory>

#include "device_state.h"
#include "findings.h"
#include "layout.h"

namespace races {
namespace {

using instrument::Event;
using instrument::Kind;

class Racecheck final : public instrument::Observer {
 public:
  void bind(instrument::Module& module) override {
    int number = current_device();
    std::shared_ptr<DeviceState> own = device();
    if (!module.kernel("racecheck_open")) return;
    // CUDA loads a kernel at its first use, and may wait for the device to do so.
    cudaFuncAttributes attributes;
    for (const char* name : {"racecheck_open", "racecheck_close"})
      cudaFuncGetAttributes(&attributes, module.kernel(name));
    if (!own) own = std::make_shared<DeviceState>(number);
    State* state = own->state();
    module.set("racecheck_state", &state, sizeof state);
    std::lock_guard lock(mutex_);
    devices_[number] = own;
  }

  void unbind(instrument::Module& module) override {
    use_arrays({});
    std::lock_guard lock(mutex_);
    unsigned first = module.first_device_site();
    kernels_.erase(kernels_.lower_bound(first),
                   kernels_.lower_bound(first + module.device_site_count()));
  }

  Verdict before(Event& event) override {
    if (event.kind != Kind::launch) return Verdict::proceed;
    if (event.arrays) use_arrays(*event.arrays);
    std::shared_ptr<DeviceState> own = device();
    if (!own || !own->state()) return Verdict::proceed;
    std::unique_lock turn(launch_mutex_);
    if (event.module ? open(event, *own) : !event.function && open_graph(event, *own))
      turn.release();  // until `close`
    return Verdict::proceed;
  }

  void after(const Event& event) override {
    auto address = reinterpret_cast<uint64_t>(event.address);
    if (event.kind == Kind::launch) close(event);
    if (event.kind == Kind::allocate && event.size)
      allocations_.add({{address, address + event.size},
                        instrument::with_callers(event.site),
                        current_device()});
    if (event.kind == Kind::free && !event.is_asynchronous) {
      instrument::receive_messages();  // while their memory still has a name
      allocations_.remove(address);
    }
  }

  void failed(const Event& event) override {
    if (event.kind == Kind::launch) close(event);
  }

  bool release_memory() override {
    std::shared_ptr<DeviceState> own = device();
    std::lock_guard turn(launch_mutex_);
    return own && own->state() && own->release();
  }

  void on_message(const instrument::Message& message) override {
    if (message.type == kGapMessage)
      instrument::mark_incomplete(
          describe(message.as<Gap>(), instrument::locate(message.site).kernel));
    if (message.type != kRaceMessage) return;
    Race race = message.as<Race>();
    std::lock_guard lock(mutex_);
    findings_.add(race.device, race.tallied,
                  [&] { return describe(race, kernels_.at(message.site), allocations_); });
  }

  void collect(bool is_reset) override {
    int number = current_device();
    std::shared_ptr<DeviceState> own = device();
    if (own && own->state()) findings_.collect(number, own->state()->tallies, is_reset);
    if (!is_reset) return;
    use_arrays({});
    allocations_.remove_all_on(number);
    std::lock_guard lock(mutex_);
    devices_.erase(number);
  }

 private:
  struct OpenLaunch {
    Request request;
    cudaEvent_t done;
    const void* closing_kernel;
  };
  static inline thread_local OpenLaunch open_launch_;

  std::shared_ptr<DeviceState> device() {
    int number = current_device();
    std::lock_guard lock(mutex_);
    auto found = devices_.find(number);
    return found == devices_.end() ? nullptr : found->second;
  }

  void use_arrays(const std::vector<instrument::Array>& arrays) {
    arrays_.replace(
        arrays, [&](const instrument::Array& each) { allocations_.remove(each.start); },
        [&](const instrument::Array& each) {
          allocations_.add(
              {{each.start, each.start + each.size}, instrument::kNoSite, current_device()});
        });
  }

  // What the pass found in the code that this device runs.
  static const Json& data_for(const Event& launch) {
    const Json& by_arch = launch.module->data("racecheck");
    if (by_arch.items.size() < 2) return by_arch.at(0);
    cudaFuncAttributes attributes{};
    cudaFuncGetAttributes(&attributes, launch.function);
    auto is_running = [&](auto& arch) { return atoi(arch.c_str() + 3) == attributes.ptxVersion; };
    auto& archs = by_arch.keys;
    return by_arch.at(std::find_if(archs.begin(), archs.end(), is_running) - archs.begin());
  }

  static bool skip(const Event& launch, const std::string& reason) {
    instrument::mark_unchecked(
        launch, std::string("racecheck did not check ") + launch.kernel + ", which " + reason);
    return false;
  }

  static bool has_valid_shape(const Event& launch) {
    uint64_t threads = uint64_t(launch.block.x) * launch.block.y * launch.block.z;
    return threads - 1 < 1024 && launch.grid.x && launch.grid.y && launch.grid.z &&
           launch.shared_bytes < 1 << 20;
  }

  bool open(const Event& launch, DeviceState& device) {
    const Json& data = data_for(launch);
    const Json& facts = data["kernels"][launch.symbol];
    if (facts.keys.empty() || !has_valid_shape(launch)) return false;
    if (!facts["unsupported"].text.empty()) return skip(launch, facts["unsupported"].text);
    KernelSites sites{&data["common"], &facts["sites"], launch.module->first_device_site()};
    LaunchLayout layout(launch, facts, allocations_);
    if (!layout.divide_stamp(sites.size())) return skip(launch, "has too many threads");
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    if (launch.stream != cudaStreamLegacy)
      cudaStreamGetCaptureInfo(launch.stream, &status, &capture);
    Grant grant = status == cudaStreamCaptureStatusNone
                      ? device.for_stream(launch.stream, layout.wanted_words())
                      : device.for_capture(launch.stream, capture, layout.wanted_words(),
                                           facts["may_wait"].number);
    if (!grant.shadows) return skip(launch, "runs beside more launches than there are shadows");
    if (!layout.fit(grant.words)) return skip(launch, "needs more shadow memory than there is");
    {
      std::lock_guard lock(mutex_);
      kernels_[layout.plan.kernel] = sites;
    }
    Request request{grant.shadows, ++serial_};
    void* arguments[] = {&request, &layout.plan, &layout.extents};
    // If this fails, so will the program's own launch, and it will learn why.
    if (cudaLaunchKernel(launch.module->kernel("racecheck_open"), 1, helper_threads(), arguments, 0,
                         launch.stream))
      return false;
    open_launch_ = {request, grant.done, launch.module->kernel("racecheck_close")};
    return true;
  }

  static bool open_graph(const Event& launch, DeviceState& device) {
    Grant grant = device.for_graph(launch.stream);
    open_launch_ = {{grant.shadows, 0}, grant.done, nullptr};
    return grant.shadows;
  }

  void close(const Event& launch) {
    OpenLaunch open = std::exchange(open_launch_, {});
    if (!open.request.shadows) return;
    std::lock_guard turn(launch_mutex_, std::adopt_lock);
    unsigned blocks = instrument::is_cpu_device() ? 1 : 128;
    void* arguments[] = {&open.request};
    if (open.closing_kernel)
      cudaLaunchKernel(open.closing_kernel, blocks, helper_threads(), arguments, 0, launch.stream);
    if (open.done) cudaEventRecord(open.done, launch.stream);
  }

  static unsigned helper_threads() { return instrument::is_cpu_device() ? 1 : 512; }

  std::mutex launch_mutex_;
  unsigned serial_ = 0;
  std::mutex mutex_;  // never held while the device is waited for
  std::map<int, std::shared_ptr<DeviceState>> devices_;
  std::map<unsigned, KernelSites> kernels_;  // by entry site
  Allocations allocations_;
  instrument::LatestArrays arrays_;  // Python makes one launch at a time
  instrument::TalliedFindings findings_;
};

// Before the program's own constructors, which may allocate.
__attribute__((constructor(102))) void start() { instrument::observe(new Racecheck); }

}  // namespace
}  // namespace races
