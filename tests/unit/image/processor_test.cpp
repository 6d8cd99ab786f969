#include "image/processor.h"

#include <random>

#include <gtest/gtest.h>

#include "base/error.h"
#include "image/data_url.h"

namespace stoker {
namespace {

// The planner sizes the encoder's buffers by these bounds.
TEST(ImageProcessor, NoLayoutExceedsItsMostTokens) {
  std::minstd_rand random(1);
  const auto up_to = [&](int bits) { return static_cast<int>(1 + random() % (2 << random() % bits)); };
  for (int trial = 0; trial < 20000; ++trial) {
    ImageProcessor processor{.patch_size = 16, .merge = 2, .min_pixels = 65536, .max_pixels = 1 << 24};
    if (trial % 3 == 0) processor.tiling = {64, up_to(11), trial % 2 == 0};
    processor = processor.with_tokens(up_to(10), trial % 5 == 0 ? std::nullopt : std::optional(up_to(12)));
    const ImageSize size{up_to(14), up_to(14)};
    if (!processor.tiling && (size.width > 200 * size.height || size.height > 200 * size.width)) {
      EXPECT_THROW(processor.layout_of(size), Error);
      continue;
    }
    const ImageLayout layout = processor.layout_of(size);
    ASSERT_GT(layout.tokens_per_view(), 0) << size.width << " by " << size.height;
    ASSERT_LE(layout.tokens_per_view(), processor.most_tokens_per_view())
        << size.width << " by " << size.height;
    ASSERT_LE(layout.all_tokens(), processor.most_tokens()) << size.width << " by " << size.height;
  }
}

TEST(DataUrl, TakesBase64AsClientsWriteIt) {
  for (const std::string bytes : {"\xfb\xff", "a", "ab", "abc", "abcd"})
    EXPECT_EQ(read_inline_data(make_data_url("image/png", bytes)), bytes);
  for (const char* url :
       {"+/8=", "-_8", "+/\r\n8=\n", "DATA:image/jpeg;charset=utf-8;BASE64,+/8=", " data:;base64,+/8"})
    EXPECT_EQ(read_inline_data(url), "\xfb\xff") << url;
  for (const char* url :
       {"", "A", "AA*A", "data:image/png,AAAA", "http://localhost/a", "file:///a", "/tmp/a.png"})
    EXPECT_THROW(read_inline_data(url), Error) << url;
}

}  // namespace
}  // namespace stoker
