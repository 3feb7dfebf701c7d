// Memory that is allocated and freed in a stream's order, or a graph's.
#pragma once

#include <memory>

namespace instrument::cpu {

// The memory that a graph's node allocates. Its address lasts while a graph names it, or it is
// live.
struct GraphMemory {
  void* address;
  size_t size;
  std::shared_ptr<GraphMemory> while_live;  // itself

  ~GraphMemory();
};
std::shared_ptr<GraphMemory> allocate_for_graph(size_t bytes);
std::shared_ptr<GraphMemory> graph_memory_at(const void* address);  // null if there is none

}  // namespace instrument::cpu
