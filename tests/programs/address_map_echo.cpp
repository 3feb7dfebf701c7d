// Runs each line's operation on an address map, and prints its answer and what the map then holds.
#include <instrument/address_map.h>
#include <instrument/json.h>

#include <iostream>

using instrument::JsonArray;

struct Range {
  uint64_t start, size;
};

int main() {
  instrument::AddressMap<Range> map;
  std::string operation;
  for (uint64_t start, size; std::cin >> operation >> start >> size;) {
    JsonArray answer, held;
    auto tell = [&](const Range* found) {
      if (found) answer.add(found->start);
    };
    auto tell_at = [&](auto at) { tell(at == map.end() ? nullptr : &at->second); };
    if (operation == "insert") map.insert({start, size}, [&](Range& stale) { tell(&stale); });
    if (operation == "erase" && map.erase(start)) answer.add(start);
    if (operation == "erase_span") map.erase(map.overlapping(start, start + size));
    if (operation == "erase_smaller") map.erase_if([&](Range each) { return each.size < size; });
    if (operation == "holding") tell(map.holding(start));
    if (operation == "starting_at") tell(map.starting_at(start));
    if (operation == "first_starting_after") tell_at(map.first_starting_after(start));
    if (operation == "first_ending_after") tell_at(map.first_ending_after(start));
    if (operation == "overlapping")
      for (auto& entry : map.overlapping(start, start + size)) tell(&entry.second);
    for (auto& [key, each] : map) held.add(JsonArray().add(key).add(each.size));
    std::cout << JsonArray().add(answer).add(held).text() << '\n';
  }
}
