#pragma once

#include <string>
#include <vector>

#include "base/sha256.h"
#include "image/processor.h"

namespace stoker {

// An image of a request, which is known to decode.
struct InputImage {
  Digest digest{};  // From ImageEncoder::digest_of.
  std::string file;
  ImageLayout layout;
  std::vector<RgbImage> views;  // If they are at hand. Otherwise the encoder makes them when it needs them.
};

}  // namespace stoker
