// Gives each launch a state buffer of its own, and collects it once the kernel has ended. The
// program's queues are never made to wait, since their work may depend on its next step.
#pragma once

#include <instrument/launcher.h>

#include <chrono>
#include <deque>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "api.h"

namespace instrument::opencl {

struct Launch {
  std::string kernel;
  std::vector<uint64_t> argument_bytes;
  unsigned groups[3] = {1, 1, 1}, group_size[3] = {1, 1, 1};

  instrument_launch described() const {
    return {kernel.c_str(),
            {groups[0], groups[1], groups[2]},
            {group_size[0], group_size[1], group_size[2]},
            argument_bytes.data(),
            unsigned(argument_bytes.size())};
  }
};

// The launches that have not been collected yet, and the spare buffers. It is not thread-safe.
class Launches {
 public:
  explicit Launches(instrument_module* module) : module_(module) {}

  // Starts a launch. `enqueue` launches with the state that it is given, and gives the launch's
  // event.
  template <class Enqueue>
  Status start(Queue queue, Launch launch, Enqueue enqueue) {
    make_room();
    Status status = kSuccess;
    Context context = ask<Context>(queue_info, queue, kQueueContext);
    Device device = ask<Device>(queue_info, queue, kQueueDevice);
    Place& place = places_[{context, device}];
    if (!place.queue && (place.queue = create_queue(context, device, 0, &status)))
      retain_context(context);  // results may be read after the program has released it
    if (status == kSuccess && place.spare.empty()) {
      Buffer fresh =
          create_buffer(context, kReadWrite, instrument_state_size(module_), nullptr, &status);
      if (status == kSuccess) place.spare.push_back(fresh);
    }
    if (status == kSuccess) status = reset(place, launch);
    if (status != kSuccess) return fail("setting up the tools for " + launch.kernel, status);
    Event done = nullptr;
    if ((status = enqueue(place.spare.back(), &done)) != kSuccess) return status;
    flush(queue);
    pending_.push_back({std::move(launch), &place, place.spare.back(), done});
    place.spare.pop_back();
    return kSuccess;
  }

  void collect_finished() {
    for (auto each = pending_.begin(); each != pending_.end();)
      each = state_of(*each) > kComplete ? std::next(each) : (collect(*each), pending_.erase(each));
  }

  void collect_at_end(bool is_dying) {
    for (size_t before = 0; !is_dying && !pending_.empty() && before != pending_.size();) {
      before = pending_.size();
      wait_for_one(kTimeoutAtExit);
    }
    collect_finished();
    for (const Pending& each : std::exchange(pending_, {}))
      instrument_mark_incomplete(
          ("the program ended before " + each.launch.kernel + " did").c_str());
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kTimeout{500}, kTimeoutAtExit{5000};
  static constexpr std::chrono::microseconds kPause{50};

  struct Place {
    Queue queue = nullptr;  // our own
    std::vector<Buffer> spare;
  };
  struct Pending {
    Launch launch;
    Place* place;
    Buffer state;
    Event done;
  };

  static Status state_of(const Pending& each) {
    return ask<Status>(event_info, each.done, kEventStatus, kInvalidOperation);
  }

  static Status fail(const std::string& doing, Status status) {
    instrument_mark_incomplete(
        (doing + " failed with OpenCL error " + std::to_string(status)).c_str());
    return status;
  }

  // Waits for a launch to end. Time runs out only while none of our kernels runs: they may wait for
  // the program itself.
  void wait_for_one(Clock::duration timeout) {
    size_t before = pending_.size();
    for (auto limit = Clock::now() + timeout; Clock::now() < limit;) {
      collect_finished();
      if (pending_.size() < before) return;
      for (const Pending& each : pending_)
        if (state_of(each) == kRunning) limit = Clock::now() + timeout;
      std::this_thread::sleep_for(kPause);
    }
  }

  void make_room() {
    collect_finished();
    if (pending_.size() >= most_pending_) wait_for_one(kTimeout);
    if (pending_.size() >= most_pending_) most_pending_ *= 2;
  }

  Status reset(Place& place, const Launch& launch) {
    size_t prefix = instrument_state_prefix(module_);
    words_.resize(prefix / sizeof(uint64_t));
    instrument_launch described = launch.described();
    instrument_reset_state(module_, &described, words_.data());
    return write_buffer(place.queue, place.spare.back(), true, 0, prefix, words_.data(), 0, nullptr,
                        nullptr);
  }

  Status read(const Pending& each, size_t start, size_t end) {
    words_.resize(end / sizeof(uint64_t));
    if (start == end) return kSuccess;
    return read_buffer(each.place->queue, each.state, true, start, end - start,
                       words_.data() + start / sizeof(uint64_t), 0, nullptr, nullptr);
  }

  void collect(const Pending& each) {
    if (Status ending = state_of(each)) fail("the kernel " + each.launch.kernel, ending);
    size_t prefix = instrument_state_prefix(module_);
    Status status = read(each, 0, prefix);
    if (!status) status = read(each, prefix, instrument_state_used(module_, words_.data()));
    instrument_launch described = each.launch.described();
    if (status)
      fail("reading the results of " + each.launch.kernel, status);
    else
      instrument_collect(module_, &described, words_.data());
    release_event(each.done);
    each.place->spare.push_back(each.state);
  }

  instrument_module* module_;
  std::map<std::pair<Context, Device>, Place> places_;
  std::deque<Pending> pending_;
  size_t most_pending_ = 4;
  std::vector<uint64_t> words_;
};

}  // namespace instrument::opencl
