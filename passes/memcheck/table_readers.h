// The launches that look pointers up in the table, and may still be running.
#pragma once

#include <instrument/host.h>

#include <chrono>
#include <map>
#include <thread>

namespace memcheck {

class TableReaders {
 public:
  // Straight after a launch.
  void add(cudaStream_t stream) {
    cudaEvent_t& done = latest_[stream];
    if (!done) cudaEventCreateWithFlags(&done, cudaEventDisableTiming);
    cudaEventRecord(done, stream);
  }

  // They may be waiting for this very thread, so it gives up at last, and is then false.
  bool await() && {
    instrument::OutsideCapture outside;
    auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
    bool have_ended = true;
    for (auto [stream, done] : latest_) {
      while (have_ended && cudaEventQuery(done) == cudaErrorNotReady)
        have_ended = std::chrono::steady_clock::now() < deadline, std::this_thread::yield();
      cudaEventDestroy(done);
    }
    return have_ended;
  }

 private:
  std::map<cudaStream_t, cudaEvent_t> latest_;
};

}  // namespace memcheck
