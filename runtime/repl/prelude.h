// Prints the value of a last expression. It is included before the session's declarations.
#pragma once
#pragma clang system_header

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>

#include "printing.h"

// A call of this divides the initialisers of earlier inputs from those that are to run.
extern "C" int __instrument_repl_divide();

namespace __instrument_repl {

template <class T>
void show(const T& value);

// Follows the calls that `__builtin_dump_struct` makes, and prints `{x = 1, y = 2}`.
struct Fields {
  bool is_first = true;

  void start(const char* name) {
    if (!is_first) print(", ");
    if (*name) print(name), print(" = ");
    is_first = false;
  }
  void operator()(const char* format, const char* = "") {
    if (strchr(format, '{')) print("{"), is_first = true;
    if (strchr(format, '}')) print("}"), is_first = false;
  }
  void operator()(const char*, const char*, const char*, const char* name = "") { start(name); }
  template <class T>
  void operator()(const char* format, const char*, const char*, const char* name, T value) {
    start(name);
    if constexpr (std::is_pointer_v<T> && !std::is_void_v<std::remove_pointer_t<T>>) {
      if (strstr(format, "*%p")) return show(*value);
    }
    show(value);
  }
  template <class T>
  void operator()(const char*, const char*, const char*, const char* name, size_t, T bit_field) {
    start(name), show(bit_field);
  }
};

template <class Iterator, class End>
void show_elements(Iterator next, End end) {
  constexpr int kMostElements = 100;
  print("{");
  for (int count = 0; next != end; ++next, ++count) {
    if (count) print(", ");
    if (count == kMostElements) return print("...}");
    show(*next);
  }
  print("}");
}

template <class T>
const char* naming() {
  return __PRETTY_FUNCTION__;
}

template <class T>
using ValueOf = typename std::decay_t<T>::value_type;

template <class T, class Use>
constexpr bool allows(Use) {
  return std::is_invocable_v<Use, const T&>;
}
#define __INSTRUMENT_ALLOWS(use) allows<T>([](auto& it) -> decltype(void(use)) {})

template <class T>
void show_object(const T& value) {
  if constexpr (__INSTRUMENT_ALLOWS(print_text(it.data(), it.length()))) {
    print_text(value.data(), value.length());
  } else if constexpr (__INSTRUMENT_ALLOWS(it.begin() != it.end())) {
    show_elements(value.begin(), value.end());
  } else if constexpr (__INSTRUMENT_ALLOWS((it.first, it.second))) {
    print("{"), show(value.first), print(", "), show(value.second), print("}");
  } else if constexpr (__INSTRUMENT_ALLOWS(it.operator ValueOf<decltype(it)>())) {
    show(value.operator ValueOf<T>());  // an element of a device_vector, or an atomic
  } else if constexpr (__INSTRUMENT_ALLOWS(it.operator float())) {
    show(value.operator float());  // half and its kin
  } else if constexpr (std::is_aggregate_v<T> || std::is_trivially_copyable_v<T>) {
    Fields fields;
    __builtin_dump_struct(&value, fields);
  } else {
    print_type(naming<T>());
  }
}

template <class T>
void show(const T& given) {
  using Plain = std::remove_cv_t<T>;
  if constexpr (std::is_function_v<T>) {
    print_type(naming<T>());
  } else {
    const T& value = *static_cast<const T*>(on_host(__builtin_addressof(given), sizeof given));
    if constexpr (std::is_same_v<Plain, bool>) {
      print(value ? "true" : "false");
    } else if constexpr (std::is_same_v<Plain, char>) {
      print_character(value);
    } else if constexpr (std::is_same_v<Plain, cudaError_t>) {
      print(cudaGetErrorName(value));
    } else if constexpr (std::is_enum_v<T>) {
      show(std::underlying_type_t<T>(value));
    } else if constexpr (std::is_integral_v<T>) {
      print_integer(value < 0, value < 0 ? -__uint128_t(value) : __uint128_t(value));
    } else if constexpr (std::is_same_v<Plain, float>) {
      print_float(value);
    } else if constexpr (std::is_floating_point_v<T>) {
      print_double(value);
    } else if constexpr (std::is_same_v<Plain, const char*>) {
      value ? print_text(value, strlen(value)) : print_address(0);
    } else if constexpr (std::is_pointer_v<T> || std::is_null_pointer_v<T>) {
      print_address(uintptr_t(value));
    } else if constexpr (std::is_same_v<Plain, char[std::extent_v<T> + !std::is_array_v<T>]>) {
      print_text(value, strnlen(value, sizeof value));
    } else if constexpr (std::is_array_v<T>) {
      show_elements(value + 0, value + std::extent_v<T>);
    } else if constexpr (std::is_class_v<T> || std::is_union_v<T>) {
      show_object(value);
    } else {
      print_type(naming<T>());
    }
  }
}

// `(expression), Show()` is the built-in comma if the expression is void.
struct Show {};
template <class T>
void operator,(const T& value, Show) {
  if constexpr (!__INSTRUMENT_ALLOWS(it.rdbuf())) show(value);  // not the end of `cout << x`
}
#undef __INSTRUMENT_ALLOWS

}  // namespace __instrument_repl
