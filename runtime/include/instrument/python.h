// What the libraries of runtime/python/ offer to the runtime. Tools do not use it.
//
// Each is compiled against the program's own Python or PyTorch when a run first needs it, and
// exports one function, `instrument_probe`.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace instrument::python {

struct Frame {
  std::string function, file;
  int line;
};
struct Stack {
  std::vector<Frame> frames;  // innermost first
  // The runtime's sites for an allocation and a free from here, once it has numbered them.
  mutable std::atomic<unsigned> allocating{~0u}, freeing{~0u};
};

// stacks.cpp: returns this thread's stack, or null if it has none. Equal stacks are one object,
// which is never destroyed. The thread need not hold the interpreter's lock.
using ReadStack = const Stack*();

// torch.cpp: calls `tell` from now on, first with what is allocated already. `what` is a
// `TensorChange::What`. It returns null, or why the allocator cannot be followed.
using Tell = void(int what, uint64_t start, uint64_t size, void* stream, uint64_t pool);
using FollowTorch = const char*(Tell* tell);

}  // namespace instrument::python
