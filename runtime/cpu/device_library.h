// printf, assert, malloc and the other services that kernels call.
#pragma once

namespace instrument::cpu {

// Prints what kernels have printed. As on a GPU, what kernels print appears when the host next
// waits for them.
void flush_device_output();

bool device_heap_in_use();
void reset_device_heap();

}  // namespace instrument::cpu
