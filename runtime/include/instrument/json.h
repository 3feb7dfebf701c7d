// Just enough JSON to read the site table that each object embeds, and to write results.
//
// What the writers give is always well formed and on one line. Strings are escaped, and their other
// bytes are kept, even if they are not UTF-8.
//
//   JsonObject().add("site", 7).add("lanes", JsonArray().add(0).add(1)).text()
//   // {"site":7,"lanes":[0,1]}
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace instrument {

// A parsed value.
struct Json {
  int64_t number = 0;  // true is 1; a fraction is cut off
  std::string text;
  std::vector<Json> items;        // of an array, or an object's values
  std::vector<std::string> keys;  // of an object

  // A missing member is an empty value.
  const Json& operator[](std::string_view key) const;
  const Json& at(size_t index) const;

  // Returns nothing if the text is malformed, or nested more than 64 deep.
  static std::optional<Json> parse(std::string_view text);
  static void append_quoted(std::string& to, std::string_view text);
};

// Text that is JSON already.
struct RawJson {
  std::string_view text;
};

// The base of the two writers. A value is an integer, a bool, a string, `RawJson` or a writer.
class JsonWriter {
 public:
  // Returns the JSON, which is whole after each addition.
  const std::string& text() const { return text_; }

 protected:
  explicit JsonWriter(const char* brackets) : text_(brackets) {}

  template <class Value>
  void append(std::optional<std::string_view> key, const Value& value) {
    char closer = text_.back();
    text_.pop_back();
    if (text_.size() > 1) text_ += ',';
    if (key) Json::append_quoted(text_, *key), text_ += ':';
    if constexpr (std::is_same_v<Value, bool>)
      text_ += value ? "true" : "false";
    else if constexpr (std::is_integral_v<Value>)
      text_ += std::to_string(value);
    else if constexpr (std::is_same_v<Value, RawJson>)
      text_ += value.text;
    else if constexpr (std::is_base_of_v<JsonWriter, Value>)
      text_ += value.text();
    else
      Json::append_quoted(text_, value);
    text_ += closer;
  }

 private:
  std::string text_;
};

class JsonObject : public JsonWriter {
 public:
  JsonObject() : JsonWriter("{}") {}

  template <class Value>
  JsonObject& add(std::string_view key, const Value& value) {
    return append(key, value), *this;
  }
};

class JsonArray : public JsonWriter {
 public:
  JsonArray() : JsonWriter("[]") {}

  template <class Values>
  static JsonArray of(const Values& values) {
    JsonArray made;
    for (const auto& each : values) made.add(each);
    return made;
  }

  template <class Value>
  JsonArray& add(const Value& value) {
    return append(std::nullopt, value), *this;
  }
};

}  // namespace instrument
