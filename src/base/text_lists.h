#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

namespace stoker {

// The items of "a, b,c", without the spaces around them. An empty item is kept.
inline std::vector<std::string_view> split_at_commas(std::string_view text) {
  std::vector<std::string_view> items;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(',', start), text.size());
    std::string_view item = text.substr(start, end - start);
    item.remove_prefix(std::min(item.find_first_not_of(' '), item.size()));
    items.push_back(item.substr(0, item.find_last_not_of(' ') + 1));
    start = end + 1;
  }
  return items;
}

}  // namespace stoker
