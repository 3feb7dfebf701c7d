// The trace's lines of JSON, which wait here until the file takes them.
#pragma once

#include <instrument/host.h>

#include <mutex>
#include <set>

namespace trace {

using instrument::JsonObject;

inline JsonObject line_of_type(const char* type) { return JsonObject().add("type", type); }

// The lines that the file has yet to take. It has a lock of its own, so that the program's CUDA
// calls never wait for the disk.
class Events {
 public:
  void note(const JsonObject& line) {
    std::lock_guard lock(mutex_);
    append(line);
  }

  void describe_site(unsigned site) {
    std::lock_guard lock(mutex_);
    describe(site);
  }

  // Returns how many launches came before it.
  unsigned add(const instrument::Event& event) {
    std::lock_guard lock(mutex_);
    undescribed_.insert(event.site);
    append(line_of(event).add("site", event.site).add("event", count_++));
    return event.kind == instrument::Kind::launch ? launches_++ : launches_;
  }

  void add_array(const char* type, const instrument::Array& array) {
    std::lock_guard lock(mutex_);
    JsonObject line = line_of_type(type);
    line.add("address", array.start).add("size", array.size).add("memory", "array");
    append(line.add("site", instrument::kNoSite).add("event", count_++));
  }

  unsigned count() const { return count_; }

  std::string take() {
    std::lock_guard lock(mutex_);
    std::string events = std::exchange(pending_, "");
    // All at once, since finding the lines of code that we did not build starts a program.
    for (unsigned site : std::exchange(undescribed_, {})) describe(site);
    return std::exchange(pending_, "") + events;
  }

 private:
  void append(const JsonObject& line) { pending_.append(line.text()) += '\n'; }

  void describe(unsigned site) {
    if (site == instrument::kNoSite) return;
    if (site >= is_described_.size()) is_described_.resize(site + 1);
    if (is_described_[site]) return;
    is_described_[site] = true;
    instrument::Location place = instrument::locate(site);
    JsonObject line = line_of_type("site");
    line.add("site", site).add("file", place.file).add("line", place.line);
    append(line.add("kernel", place.kernel));
  }

  JsonObject line_of(const instrument::Event& event) const {
    static constexpr const char* kMemories[] = {"device", "managed", "pinned", "registered"};
    switch (event.kind) {
      case instrument::Kind::launch:
        return line_of_type("launch")
            .add("launch", launches_)
            .add("kernel", event.kernel)
            .add("grid_x", event.grid.x)
            .add("grid_y", event.grid.y)
            .add("grid_z", event.grid.z)
            .add("block_x", event.block.x)
            .add("block_y", event.block.y)
            .add("block_z", event.block.z)
            .add("shared_bytes", event.shared_bytes)
            .add("stream", uintptr_t(event.stream));
      case instrument::Kind::allocate:
        return line_of_type("allocation")
            .add("address", uintptr_t(event.address))
            .add("size", event.size)
            .add("memory", kMemories[unsigned(event.memory)]);
      case instrument::Kind::free:
        return line_of_type("free").add("address", uintptr_t(event.address));
      default:
        return line_of_type("copy")
            .add("operation", event.is_memset ? "memset" : "memcpy")
            .add("destination", uintptr_t(event.address))
            .add("source", uintptr_t(event.source))
            .add("size", event.size * event.rows * event.slices)
            .add("rows", event.rows * event.slices)
            .add("stream", uintptr_t(event.stream));
    }
  }

  std::mutex mutex_;
  std::string pending_;
  std::set<unsigned> undescribed_;
  std::vector<bool> is_described_;
  std::atomic<unsigned> count_{0};
  unsigned launches_ = 0;
};

}  // namespace trace
