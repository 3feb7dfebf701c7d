// Parses each line, given in hexadecimal, and writes what the runtime's parser made of it.
#include <instrument/json.h>

#include <iostream>

using instrument::Json;
using instrument::JsonArray;

JsonArray show(const Json& value) {
  JsonArray shown = JsonArray().add(value.number).add(value.text).add(JsonArray::of(value.keys));
  for (const Json& item : value.items) shown.add(show(item));
  return shown;
}

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    std::vector<char> text(line.size() / 2);  // exactly as long, so that an overrun is caught
    for (size_t at = 0; at < text.size(); ++at)
      text[at] = std::stoi(line.substr(2 * at, 2), nullptr, 16);
    std::optional<Json> value = Json::parse({text.data(), text.size()});
    std::cout << (value ? show(*value).text() : "null") << std::endl;
  }
}
