#include "printing.h"

#include <charconv>
#include <cstdio>
#include <list>

#include "driver.h"

namespace __instrument_repl {
namespace {

constexpr size_t kMostCharacters = 10000;
constexpr size_t kMostAlignment = 256;
constexpr int kErrorStatus = 66;

std::string printed;
std::list<std::vector<char>> copies;

template <class... Arguments>
void print_number(Arguments... arguments) {
  char digits[64];
  printed.append(digits, std::to_chars(digits, std::end(digits), arguments...).ptr);
}

void print_quoted(std::string_view text, char quote) {
  printed += quote;
  for (char each : text.substr(0, kMostCharacters)) {
    char escaped[8] = {each};
    if (static_cast<unsigned char>(each) < ' ') snprintf(escaped, sizeof escaped, "\\%03o", each);
    if (each == quote || each == '\\') snprintf(escaped, sizeof escaped, "\\%c", each);
    printed += each == '\n' ? "\\n" : each == '\t' ? "\\t" : escaped;
  }
  printed += quote;
  if (text.size() > kMostCharacters) printed += "...";
}

void require_copied(cudaError_t status) {
  if (!status) return;
  cudaGetLastError();
  instrument::repl::stop_step("could not read its value from the device", kErrorStatus);
}

}  // namespace

void print(const char* text) { printed += text; }
void print_text(const char* text, size_t size) { print_quoted({text, size}, '"'); }
void print_character(char character) { print_quoted({&character, 1}, '\''); }
void print_float(float number) { print_number(number); }
void print_double(double number) { print_number(number); }

void print_integer(bool is_negative, __uint128_t magnitude) {
  if (is_negative) printed += '-';
  if (magnitude >= 10) print_integer(false, magnitude / 10);
  printed += char('0' + magnitude % 10);
}

void print_address(uintptr_t address) {
  print(address ? "0x" : "nullptr");
  if (address) print_number(address, 16);
}

void print_type(const char* signature) {
  std::string text = signature;
  text.erase(0, text.find("T = ") + 4).pop_back();
  printed += "<" + text + ">";
}

const void* on_host(const volatile void* object, size_t size) {
  const void* address = const_cast<const void*>(object);
  cudaPointerAttributes attributes{};
  if (cudaPointerGetAttributes(&attributes, address) || attributes.type != cudaMemoryTypeDevice)
    return address;
  char* room = copies.emplace_back(size + kMostAlignment).data();
  room += -reinterpret_cast<uintptr_t>(room) % kMostAlignment;
  require_copied(cudaMemcpy(room, address, size, cudaMemcpyDeviceToHost));
  return room;
}

// Copies a device variable to its shadow. The host sees only a shadow for a device variable, which
// would always read as zero.
extern "C" void __instrument_repl_refresh(void* host_shadow, size_t size) {
  if (!instrument::repl::is_capturing())
    require_copied(cudaMemcpyFromSymbol(host_shadow, host_shadow, size));
}

}  // namespace __instrument_repl

std::string instrument::repl::take_value() {
  __instrument_repl::copies.clear();
  return std::exchange(__instrument_repl::printed, "");
}
