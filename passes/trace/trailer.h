// A trace's account of itself: how much was written, and what was left out.
#pragma once

#include "writer.h"

namespace trace {
namespace {

// The names in the file, and the words in the report.
constexpr std::pair<const char*, const char*> kReasons[] = {
    {"code", "outside the chosen kernels, files and functions"},
    {"launch", "outside the chosen launches"},
    {"block", "outside the chosen blocks"},
    {"sampling", "by sampling"},
    {"size", "at its size limit"},
    {"disk", "that could not be written"}};

void count_written(const Shape& shape, uint64_t accesses) {
  instrument::HostCounter* counters[] = {nullptr,
                                         &recorded.in_global,
                                         &recorded.in_shared,
                                         &recorded.in_local,
                                         &recorded.in_constant,
                                         nullptr,
                                         &recorded.in_host,
                                         nullptr};
  if (auto* counter = counters[shape.space]) counter->add({shape.site}, accesses);
}

uint64_t most_bytes() {
  constexpr double kMegabyte = 1 << 20, kMostMegabytes = 1e12;
  return kMegabyte * (options::max_mb ? std::min(options::max_mb, kMostMegabytes) : kMostMegabytes);
}

// The lines that end a trace. They may be written again, when a process goes on after its results
// were read.
class Trailer {
 public:
  explicit Trailer(Events& events) : events_(events) {}

  void write(Writer& writer, const std::array<uint64_t, kDeviceReasons>& dropped, bool is_killed) {
    writer.flush();
    const uint64_t counts[] = {dropped[kByCode],     dropped[kByLaunch], dropped[kByBlock],
                               dropped[kBySampling], writer.capped(),    writer.unwritten()};
    for (unsigned reason = 0; reason < std::size(counts); ++reason) {
      uint64_t count = counts[reason] - std::exchange(noted_[reason], counts[reason]);
      if (!count) continue;
      auto [name, words] = kReasons[reason];
      events_.note(line_of_type("dropped").add("reason", name).add("count", count));
      note_incomplete("the trace left out " + std::to_string(count) + " accesses " + words);
    }
    if (!is_killed) events_.note(line_of_type("end"));
    writer.flush();
  }

  void note_incomplete(const std::string& reason) {
    events_.note(line_of_type("incomplete").add("reason", reason));
    instrument::mark_incomplete(reason);
  }

 private:
  Events& events_;
  std::array<uint64_t, std::size(kReasons)> noted_{};
};

}  // namespace
}  // namespace trace
