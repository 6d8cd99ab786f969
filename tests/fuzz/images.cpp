// Targets that read images.

#include <string>

#include "fuzz.h"
#include "image/data_url.h"
#include "image/decode.h"
#include "image/processor.h"

namespace stoker::fuzz {

// A file decodes to the size that its header gives, and resizes to that of its layout.
void image_file(std::string_view input) {
  constexpr int64_t kMostQuickPixels = 1 << 18;
  const ImageHeader header = read_image_header(input);
  if (header.size.pixels() > kMostQuickPixels) return;
  RgbImage image = decode_image(input);
  STOKER_CHECK(image.size == header.size);
  ImageProcessor processor{.patch_size = 2, .merge = 2, .min_pixels = 64, .max_pixels = 1024};
  if (input.size() % 2 == 0) processor.tiling = {.tile_side = 8, .longest_side = 24};
  const ImageLayout layout = processor.layout_of(header.size);
  const std::vector<RgbImage> views = processor.views_of(std::move(image), layout);
  STOKER_CHECK(std::ssize(views) == layout.views() && views.front().size == layout.view);
}

void data_url(std::string_view input) {
  STOKER_CHECK(read_inline_data(make_data_url("image/png", input)) == input);
  STOKER_CHECK(read_inline_data(input).size() < input.size());
}

}  // namespace stoker::fuzz
