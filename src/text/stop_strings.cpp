#include "text/stop_strings.h"

#include <algorithm>
#include <utility>

namespace stoker {

StopStrings::Search::Search(std::string stop) : text(std::move(stop)), borders(text.size() + 1) {
  for (size_t at = 1; at < text.size(); ++at) {
    advance(text[at]);
    borders[at + 1] = matched_bytes;
  }
  matched_bytes = 0;
}

void StopStrings::Search::advance(char byte) {
  while (matched_bytes > 0 && text[matched_bytes] != byte) matched_bytes = borders[matched_bytes];
  if (text[matched_bytes] == byte) ++matched_bytes;
}

StopStrings::StopStrings(std::span<const std::string> stops) {
  for (const std::string& stop : stops) {
    if (!stop.empty()) searches_.emplace_back(stop);
  }
  // Of two that end together the longer one counts, or its first part would get out.
  std::ranges::stable_sort(searches_, std::greater{},
                           [](const Search& search) { return search.text.size(); });
}

std::string StopStrings::push(std::string_view text) {
  if (match_ >= 0) return {};
  for (const char byte : text) {
    held_ += byte;
    for (Search& search : searches_) {
      search.advance(byte);
      if (search.matched_bytes < search.text.size()) continue;
      match_ = static_cast<int>(&search - searches_.data());
      held_.resize(held_.size() - search.text.size());
      return finish();
    }
  }
  size_t undecided = 0;
  for (const Search& search : searches_) undecided = std::max<size_t>(undecided, search.matched_bytes);
  std::string released = held_.substr(0, held_.size() - undecided);
  held_.erase(0, released.size());
  return released;
}

std::string StopStrings::finish() {
  for (Search& search : searches_) search.matched_bytes = 0;
  return std::exchange(held_, {});
}

const std::string* StopStrings::matched() const { return match_ < 0 ? nullptr : &searches_[match_].text; }

}  // namespace stoker
