// The functions that the driver gives to prelude.h. All that is printed joins the value of the
// step.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace __instrument_repl {

void print(const char* text);
void print_text(const char* text, size_t size);
void print_character(char character);
void print_integer(bool is_negative, __uint128_t magnitude);
void print_float(float number);
void print_double(double number);
void print_address(uintptr_t address);
// Takes the signature of a template whose parameter is T.
void print_type(const char* signature);
// Returns where the host can read an object. An object in device memory is copied; the copy lives
// until the step ends.
const void* on_host(const volatile void* object, size_t size);

}  // namespace __instrument_repl
