// Writes the trace of OpenCL launches, whose messages come one launch at a time.
#include "buffered.h"

#include <instrument/arrays.h>

#include <optional>

#include "trailer.h"

namespace trace {
namespace {

class Tracer final : public instrument::Observer {
 public:
  void bind(instrument::Module& module) override {
    if (!writer_) writer_.emplace(events_, most_bytes(), count_written, module.session());
  }

  void after(const instrument::Event& event) override {
    std::lock_guard lock(mutex_);
    log_launch();
    launch_ = event;
    kernel_ = event.kernel;
    if (!event.size) return;
    events_.note(line_of_type("dropped").add("reason", "buffer").add("count", event.size));
    events_.note(line_of_type("incomplete").add("reason", "records did not fit the tools' buffer"));
  }

  void on_message(const instrument::Message& message) override {
    std::lock_guard lock(mutex_);
    if (message.type == kAccess) {
      add(message);
    } else if (message.type == kBuffer) {
      auto [address, size] = message.as<BufferArgument>();
      if (size != instrument::buffer::kUnknownSize) buffers_.push_back({address, size, ""});
    } else if (message.type - kDropped < kDeviceReasons) {
      dropped_[message.type - kDropped] += message.payload[0];
    }
  }

  void checkpoint(const instrument::Session*) override { end(false); }
  void salvage() override { end(true); }
  void finish() override { end(false); }

 private:
  // Logs the latest launch. That waits for its messages, which say where its buffers are.
  void log_launch() {
    if (!launch_) return;
    latest_.replace(
        std::exchange(buffers_, {}), [&](const auto& each) { events_.add_array("free", each); },
        [&](const auto& each) { events_.add_array("allocation", each); });
    launch_->kernel = kernel_.c_str();
    number_ = events_.add(*std::exchange(launch_, {})) + 1;
  }

  void add(const instrument::Message& message) {
    if (number_ < options::first_launch ||
        (options::last_launch >= 0 && number_ > options::last_launch)) {
      ++dropped_[kByLaunch];
      return;
    }
    auto access = message.as<ItemAccess>();
    uint64_t thread = access.description >> 24;
    Record record = {};
    record.site = message.site, record.launch = number_, record.block = access.block;
    record.lanes = 1u << thread % kLanes, record.address = access.address;
    record.kind = access.description & 255, record.space = access.description >> 8 & 255;
    record.value_words = std::min<uint64_t>(access.description >> 16 & 255, 2);
    record.has_sizes = access.size > Record::kLargestSize;
    record.size = record.has_sizes ? 0 : access.size;
    // The size is the last member, so it and the value's words are the record's lists.
    const uint64_t* lists = message.payload + sizeof access / 8 - record.has_sizes;
    writer_->add(record, {}, lists, thread / kLanes);
  }

  void end(bool is_killed) {
    std::lock_guard lock(mutex_);
    if (!writer_) return;
    log_launch();
    trailer_.write(*writer_, dropped_, is_killed);
  }

  std::mutex mutex_;  // a signal's thread may end the trace at any time
  Events events_;
  std::optional<Writer> writer_;
  Trailer trailer_{events_};
  std::array<uint64_t, kDeviceReasons> dropped_{};
  instrument::LatestArrays latest_;
  std::vector<instrument::Array> buffers_;
  std::optional<instrument::Event> launch_;
  std::string kernel_;
  int64_t number_ = 0;  // of the launch whose messages are arriving
};

[[maybe_unused]] const bool is_observing = (instrument::observe(new Tracer), true);

}  // namespace
}  // namespace trace
