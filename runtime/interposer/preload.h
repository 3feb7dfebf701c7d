// The preloaded library's internal interface. Every process of a run has this library, so it uses
// libc alone, and does nothing until CUDA is called. instrument/interposer/libraries.py builds it.
#pragma once

#include <instrument/preload.h>

extern "C" instrument::preload::Interface __instrument_preload;

namespace instrument::preload {

// routing.cpp
// The call that the hook now running stands for. Take it before any other call.
struct Forward {
  void* function;
  const void* caller;
  template <class... Arguments>
  int operator()(Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }
};
Forward forward();
// Returns one of the driver's own functions, or null.
void* driver_symbol(const char* name);
// Returns the definition that the caller would have got without this library.
void* next_function(const char* name, const void* caller);

// binaries.cpp
struct Place {
  const char* file;  // null outside any binary
  bool is_read_only;
  bool is_ours;  // the binary has our runtime
};
Place place_of(const void* address);

// images.cpp
const Image* image_of(const void* handle);
void note_image(const void* handle, const void* code);
// Appends what a descriptor has, up to its end. False if reading failed.
bool read_all(int file, Bytes& into);

// helper.cpp
Bytes ask_helper(const char* line, const Image* image, const char* doing);

// compilers.cpp
void* compiler_hook(const char* name, void* real, const void* caller);

}  // namespace instrument::preload
