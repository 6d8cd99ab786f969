#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace stoker {

// Cuts a stream of text where a stop string first ends, however the stream is split into pieces. Text that
// may turn out to start a stop string is held back. Costs amortised constant time per byte and stop string.
class StopStrings {
 public:
  // Empty strings are ignored.
  explicit StopStrings(std::span<const std::string> stops);

  // The text that is now known to lie before any stop string. Once one has matched, returns nothing more.
  std::string push(std::string_view text);

  // What was held back, for when the stream ends with no match.
  std::string finish();

  // The stop string that ended the stream, or null.
  const std::string* matched() const;

 private:
  // Knuth-Morris-Pratt search for one string.
  struct Search {
    explicit Search(std::string stop);
    void advance(char byte);

    std::string text;
    std::vector<uint32_t> borders;  // Of each prefix, the longest proper suffix that is a prefix too.
    uint32_t matched_bytes = 0;
  };

  std::vector<Search> searches_;
  std::string held_;
  int match_ = -1;
};

}  // namespace stoker
