#include "formats/minifloat.h"

#include <cmath>

#include <gtest/gtest.h>

namespace stoker {
namespace {

TEST(E4M3, RoundsToTheNearestAndTiesToEven) {
  for (int code = 0; code < 0x7e; ++code) {
    const float middle = (e4m3_to_float(code) + e4m3_to_float(code + 1)) / 2;
    EXPECT_EQ(float_to_e4m3(-e4m3_to_float(code)), code | 0x80);
    EXPECT_EQ(float_to_e4m3(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(float_to_e4m3(middle), code + code % 2);
    EXPECT_EQ(float_to_e4m3(std::nextafter(middle, INFINITY)), code + 1);
  }
  EXPECT_EQ(e4m3_to_float(float_to_e4m3(1e9F)), kLargestE4M3);
}

}  // namespace
}  // namespace stoker
