// The internal interface of the program that holds a session of `instrument repl`.
#pragma once

#include <instrument/host.h>
#include <instrument/support.h>

#include <functional>
#include <set>

extern "C" {
const void* __instrument_enter(const void* call);
void __instrument_flush();
void __instrument_unfold_findings();
const std::vector<instrument::Observer*>* __instrument_observers();
__attribute__((weak)) void __instrument_cpu_recover();
}

namespace instrument::repl {

// stopping.cpp
struct Outcome {
  std::string cause;  // empty if the step ran to its end
  int status = 0;     // what a program would have exited with
  bool is_exit = false;
};
// Runs the code of a library that was just loaded, and comes back however that code stops.
Outcome run_step(void (*entry)());
[[noreturn]] void stop_step(const std::string& cause, int status);
// Stops the step if it was interrupted. It is for a place within a CUDA call where no lock is held.
void stop_if_interrupted();

// watching.cpp
void start_watching();
// Tells the observers from `first` on of the modules and memory that came before them.
void introduce_observers(size_t first);
// Returns the files of the kernels launched since it was last called; "" stands for a graph.
std::set<std::string> take_launched_libraries();
bool is_capturing();
// Sets attributes on new kernels. Each step has its own copy of a kernel, which takes the
// attributes set on earlier copies.
void restore_kernel_attributes();

// printing.cpp
std::string take_value();

}  // namespace instrument::repl
