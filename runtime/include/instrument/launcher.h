// The API for code that launches instrumented kernels without CUDA. It binds a state buffer, and
// hands that back afterwards; the runtime then prints findings and writes the process's results
// file. It is C, and may be called from several threads.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct instrument_module instrument_module;

// Opens a module. `table` is the site table's JSON, and `results` the folder that the build was
// given, or "".
instrument_module* instrument_open_module(const char* table, size_t size, const char* results);

// Does the same in a process that is not ours to end, such as Python's: its exit status is left
// alone, and the module has a results file of its own. Null if that cannot be made. A library takes
// one.
instrument_module* instrument_open_guest(const char* table, size_t size, const char* results);
const char* instrument_guest_file(const instrument_module* module);
void instrument_close_guest(instrument_module* module);

// These return the bytes to allocate on the device; and the first part of them, which must be
// initialised.
size_t instrument_state_size(const instrument_module* module);
size_t instrument_state_prefix(const instrument_module* module);

typedef struct instrument_launch {
  const char* kernel;
  unsigned groups[3], group_size[3];  // 0 where the driver chooses
  const uint64_t* argument_bytes;     // of each buffer; UINT64_MAX if that is not known
  unsigned argument_count;
} instrument_launch;

// Fills in the prefix, to be copied to the device. With a null `launch` the state serves any number
// of launches, but tools that need to know of each one will say that their report is incomplete.
void instrument_reset_state(const instrument_module* module, const instrument_launch* launch,
                            void* prefix);

// Returns how many bytes of the state are in use, from its start, given the prefix as kernels left
// it.
size_t instrument_state_used(const instrument_module* module, const void* prefix);

// Takes the results out of that many bytes, once. Reset the state before it is used again.
void instrument_collect(instrument_module* module, const instrument_launch* launch,
                        const void* state);

// Makes the results file hold all that was collected. That happens by itself at exit.
void instrument_flush(void);

void instrument_mark_incomplete(const char* reason);

// Registers a callback. `collect` is called at exit, before anything that was set up earlier is
// taken down; or, with `is_dying`, from the runtime's own thread when a fatal signal comes, and
// must then not wait long.
void instrument_before_end(void (*collect)(int is_dying));

#ifdef __cplusplus
}
#endif
