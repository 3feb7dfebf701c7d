// Numbers the launches, logs the program's CUDA calls, and keeps the rings flowing into the file.
#include <instrument/arrays.h>
#include <pthread.h>

#include <chrono>
#include <map>
#include <thread>

#include "channel.h"
#include "trailer.h"

namespace trace {
namespace {

using namespace std::chrono_literals;
using instrument::Event;
using instrument::Kind;
using instrument::Space;

constexpr auto kShortestPause = 50us, kLongestPause = 1000us;
constexpr auto kFlushInterval = 100ms;  // what SIGKILL can lose
constexpr auto kLongestWaitToLaunch = 50ms;

using instrument::current_context;

// The trace of a process or a session. Its methods hold an `Outermost`, because the linker may give
// our code the program's instrumented copy of a template.
class Tracer {
 public:
  explicit Tracer(const instrument::Session* session = nullptr) : session_(session) {}

  // For a session, whose modules all close together.
  ~Tracer() {
    end(false);
    if (server_.joinable()) server_.join();
    for (Channel* channel : channels_) channel->free_device_memory(), delete channel;
  }

  void bind(instrument::Module& module) {
    instrument::Outermost inside;
    const void* mark = module.kernel("__trace_mark");
    if (!mark) return;
    start();
    std::lock_guard lock(devices_mutex_);
    Device& device = devices_[current_context()];
    if (!device.channel) {
      device = {new Channel, mark};
      std::lock_guard writing(mutex_);
      channels_.push_back(device.channel);
    }
    module.set("__trace_state", &device.channel->state(), sizeof(State));
  }

  // Logs a launch, and tells the device its number. No other thread may launch between a mark and
  // its kernel. The wait is limited, as a launch on the CPU device lasts until its kernel ends.
  void before_launch(const Event& event) {
    instrument::Outermost inside;
    if (instrument::is_capturing(event.stream)) return;
    if (!is_launching_) is_launching_ = launch_mutex_.try_lock_for(kLongestWaitToLaunch);
    if (event.arrays)
      arrays_.replace(
          *event.arrays, [&](const instrument::Array& each) { events_.add_array("free", each); },
          [&](const instrument::Array& each) { events_.add_array("allocation", each); });
    unsigned launch = log(event);
    Device device = current();
    if (!device.channel) return;
    Shared* shared = device.channel->state().shared;
    void* arguments[] = {&shared, &launch};
    cudaLaunchKernel(device.mark, 1, 1, arguments, 0, event.stream);
  }

  void after_launch() {
    if (std::exchange(is_launching_, false)) launch_mutex_.unlock();
  }

  unsigned log(const Event& event) {
    instrument::Outermost inside;
    start();
    return events_.add(event);
  }

  void add_host_access(unsigned site, const instrument::Access& access) {
    static std::atomic<unsigned> threads{0};
    static thread_local unsigned thread = threads++;
    Record record = {};
    record.site = site, record.lanes = 1, record.block = thread, record.launch = events_.count();
    record.space = unsigned(Space::host), record.kind = unsigned(access.kind);
    record.address = reinterpret_cast<uint64_t>(access.address);
    record.has_sizes = access.size > Record::kLargestSize;
    record.size = record.has_sizes ? 0 : access.size;
    record.value_words = options::values && access.has_value ? 1 + (access.size > 8) : 0;
    const uint64_t lists[] = {access.size, access.bits, access.high_bits};
    start();
    std::lock_guard lock(mutex_);
    if (!has_ended_) writer_.add(record, {}, lists + !record.has_sizes);
  }

  void collect(bool is_reset) {
    instrument::Outermost inside;
    Channel* channel = current().channel;
    if (!channel) return;
    cudaError_t failure = cudaDeviceSynchronize();
    std::array<uint64_t, kDeviceReasons> dropped{};
    if (!failure || instrument::is_cpu_device()) dropped = channel->take_dropped();
    std::unique_lock lock(mutex_);
    channel->drain_all(writer_);
    if (failure) {
      channel->salvage(writer_);
      trailer_.note_incomplete(std::string("a kernel failed: ") + cudaGetErrorString(failure));
    }
    writer_.drop(std::exchange(dropped[kWhenClosed], 0));
    for (unsigned reason = 0; reason < kDeviceReasons; ++reason)
      dropped_[reason] += dropped[reason];
    if (!is_reset) return;
    channels_.erase(std::find(channels_.begin(), channels_.end(), channel));
    lock.unlock();
    std::lock_guard devices(devices_mutex_);
    devices_.erase(current_context());
    delete channel;
  }

  void end(bool is_killed) {
    instrument::Outermost inside;
    is_ending_ = true;
    std::lock_guard lock(mutex_);
    if (std::exchange(has_ended_, true)) return;
    write_everything(is_killed);
    writer_.close_file();
  }

  void checkpoint() {
    instrument::Outermost inside;
    std::lock_guard lock(mutex_);
    if (!has_ended_) write_everything(false);
  }

  bool has_started() const { return has_started_; }
  void abandon() { writer_.close_file(); }

 private:
  struct Device {
    Channel* channel = nullptr;
    const void* mark = nullptr;
  };

  Device current() {
    std::lock_guard lock(devices_mutex_);
    auto found = devices_.find(current_context());
    return found == devices_.end() ? Device() : found->second;
  }

  void write_everything(bool is_killed) {
    for (Channel* channel : channels_) channel->drain_all(writer_);
    trailer_.write(writer_, dropped_, is_killed);
  }

  void start() {
    if (has_started_ || has_started_.exchange(true)) return;
    server_ = instrument::start_thread([this] { serve(); });
  }

  void serve() {
    instrument::Outermost inside;
    auto next_flush = std::chrono::steady_clock::now();
    for (auto pause = kShortestPause; !is_ending_;) {
      std::unique_lock lock(mutex_);
      if (has_ended_) return;
      bool is_busy = false;
      for (Channel* channel : channels_) is_busy |= channel->drain(writer_);
      if (auto now = std::chrono::steady_clock::now(); now >= next_flush) {
        writer_.flush();
        next_flush = now + kFlushInterval;
      }
      lock.unlock();
      pause = is_busy ? kShortestPause : std::min(2 * pause, kLongestPause);
      if (!is_busy) std::this_thread::sleep_for(pause);
    }
  }

  const instrument::Session* const session_;
  Events events_;
  instrument::LatestArrays arrays_;
  std::thread server_;
  std::atomic<bool> has_started_{false}, is_ending_{false};
  std::timed_mutex launch_mutex_;
  static inline thread_local bool is_launching_ = false;
  std::mutex devices_mutex_;
  std::map<int, Device> devices_;

  std::mutex mutex_;  // for all that follows
  Writer writer_{events_, most_bytes(), count_written, session_};
  std::vector<Channel*> channels_;
  std::array<uint64_t, kDeviceReasons> dropped_{};
  Trailer trailer_{events_};
  bool has_ended_ = false;
};

// trace's observer, which passes each call to the right `Tracer`. A forked child starts a trace of
// its own, if it does anything that belongs in one.
class Dispatcher final : public instrument::Observer {
 public:
  Dispatcher() {
    instrument::observe(this);
    pthread_atfork(nullptr, nullptr, [] {
      instrument::Outermost inside;
      std::exchange(tracer_, new Tracer)->abandon();
      for (auto [session, each] : *std::exchange(by_session_, new BySession)) each->abandon();
      is_child_ = true;
    });
  }

  static Tracer& tracer() {
    static std::once_flag once;
    std::call_once(once, [] { tracer_ = new Tracer; });
    return *tracer_;
  }

  void bind(instrument::Module& module) override { tracer_for(&module).bind(module); }
  void unbind(instrument::Module& module) override {
    if (auto own = by_session_->extract(module.session())) delete own.mapped();
  }
  Verdict before(Event& event) override {
    if (event.kind == Kind::launch) tracer_for(event.module).before_launch(event);
    return Verdict::proceed;
  }
  void after(const Event& event) override {
    if (event.kind == Kind::launch) return tracer_for(event.module).after_launch();
    if (event.kind != Kind::call) tracer().log(event);
  }
  void failed(const Event& event) override { tracer_for(event.module).after_launch(); }
  void collect(bool is_reset) override {
    tracer().collect(is_reset);
    for (auto [session, each] : *by_session_) each->collect(is_reset);
  }
  void checkpoint(const instrument::Session* session) override {
    if (!session) tracer().checkpoint();
    if (by_session_->count(session)) by_session_->at(session)->checkpoint();
  }
  void salvage() override {
    if (by_session_->empty()) tracer().end(true);
    for (auto [session, each] : *by_session_) each->end(true);
  }
  void finish() override {
    if (!is_child_ || tracer().has_started()) tracer().end(false);
  }

 private:
  static Tracer& tracer_for(const instrument::Module* module) {
    if (!module || !module->session()) return tracer();
    Tracer*& own = (*by_session_)[module->session()];
    return *(own ? own : own = new Tracer(module->session()));
  }

  using BySession =
      std::map<const instrument::Session*, Tracer*>;  // Python makes one call at a time
  static inline BySession* by_session_ = new BySession;
  static inline Tracer* tracer_ = nullptr;
  static inline bool is_child_ = false;
};

[[maybe_unused]] Dispatcher* const dispatcher = [] {
  instrument::Outermost inside;
  Dispatcher::tracer();
  return new Dispatcher;
}();

void record(instrument::Site site, const instrument::Access& access) {
  Dispatcher::tracer().add_host_access(site, access);
}

}  // namespace
}  // namespace trace
