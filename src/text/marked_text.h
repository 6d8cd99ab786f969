#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace stoker {

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;  // One past the last byte.

  bool operator==(const ByteRange&) const = default;
};

// A prompt that remembers which of its bytes a client wrote. The tokenizer takes a control token's
// spelling for that token only where none of its bytes came from the request.
struct MarkedText {
  std::string text;
  std::vector<ByteRange> from_request;  // In order, none empty, none touching the next.

  bool operator==(const MarkedText&) const = default;
};

}  // namespace stoker
