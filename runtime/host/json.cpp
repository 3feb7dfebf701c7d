#include <instrument/json.h>

#include <algorithm>
#include <charconv>
#include <cstdio>

namespace instrument {
namespace {

constexpr int kMaxDepth = 64;
const Json& nothing() {
  static const Json* empty = new Json;
  return *empty;
}

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  bool at_end() { return peek() == 0 && rest_.empty(); }

  bool value(Json& into, int depth) {
    if (depth > kMaxDepth) return false;
    if (accept("[")) return members(into, "]", depth);
    if (accept("{")) return members(into, "}", depth);
    if (peek() == '"') return string(into.text);
    if (accept("true")) return (into.number = 1);
    return accept("false") || accept("null") || number(into.number);
  }

 private:
  char peek() {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(" \t\r\n")));
    return rest_.empty() ? 0 : rest_[0];
  }

  bool accept(std::string_view word) {
    if (peek() != word[0] || rest_.substr(0, word.size()) != word) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  bool members(Json& into, std::string_view closer, int depth) {
    if (accept(closer)) return true;
    do {
      if (closer == "}" && !(string(into.keys.emplace_back()) && accept(":"))) return false;
      if (!value(into.items.emplace_back(), depth + 1)) return false;
    } while (accept(","));
    return accept(closer);
  }

  bool number(int64_t& into) {
    std::string_view word = rest_.substr(0, rest_.find_first_not_of("0123456789.eE+-"));
    rest_.remove_prefix(word.size());
    auto parses_as = [&](auto& value) {
      auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
      return error == std::errc() && end == word.data() + word.size();
    };
    uint64_t bits = 0;
    double real = 0;
    if (parses_as(into)) return true;
    if (parses_as(bits)) return into = bits, true;
    if (!parses_as(real)) return false;
    into = real >= 0x1p63 ? INT64_MAX : real < -0x1p63 ? INT64_MIN : int64_t(real);
    return true;
  }

  bool hex(unsigned& into) {
    if (rest_.size() < 4) return false;
    bool is_hex = std::from_chars(rest_.data(), rest_.data() + 4, into, 16).ptr == rest_.data() + 4;
    rest_.remove_prefix(4);
    return is_hex;
  }

  bool code_point(std::string& into) {
    unsigned code = 0, low = 0;
    if (!hex(code)) return false;
    if (code >> 10 == 0x36 && rest_.substr(0, 2) == "\\u") {
      rest_.remove_prefix(2);
      if (!hex(low)) return false;
      code = 0x10000 + ((code & 0x3FF) << 10) + (low & 0x3FF);
    }
    int more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    into += char(more ? (0xFF80 >> more) | code >> 6 * more : code);
    while (more--) into += char(0x80 | (code >> 6 * more & 63));
    return true;
  }

  bool string(std::string& into) {
    if (!accept("\"")) return false;
    for (;;) {
      size_t special = rest_.find_first_of("\"\\");
      if (special == rest_.npos) return false;
      into += rest_.substr(0, special);
      bool is_end = rest_[special] == '"';
      rest_.remove_prefix(special + 1);
      if (is_end) return true;
      if (rest_.empty()) return false;
      char escape = rest_[0];
      rest_.remove_prefix(1);
      size_t control = std::string_view("bfnrt").find(escape);
      if (escape != 'u') {
        into += control == rest_.npos ? escape : "\b\f\n\r\t"[control];
      } else if (!code_point(into)) {
        return false;
      }
    }
  }

  std::string_view rest_;
};

}  // namespace

const Json& Json::operator[](std::string_view key) const {
  for (size_t index = 0; index < keys.size(); ++index)
    if (keys[index] == key) return items[index];
  return nothing();
}

const Json& Json::at(size_t index) const { return index < items.size() ? items[index] : nothing(); }

std::optional<Json> Json::parse(std::string_view text) {
  Parser parser(text);
  Json result;
  if (parser.value(result, 0) && parser.at_end()) return result;
  return std::nullopt;
}

void Json::append_quoted(std::string& to, std::string_view text) {
  auto needs_escape = [](unsigned char each) { return each < ' ' || each == '"' || each == '\\'; };
  to += '"';
  while (true) {
    size_t plain = std::find_if(text.begin(), text.end(), needs_escape) - text.begin();
    to += text.substr(0, plain);
    if (plain == text.size()) break;
    char escape[8];
    to.append(escape, snprintf(escape, sizeof escape, "\\u%04x", uint8_t(text[plain])));
    text.remove_prefix(plain + 1);
  }
  to += '"';
}

}  // namespace instrument
