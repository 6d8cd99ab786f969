#include <gtest/gtest.h>

#include "base/error.h"
#include "base/sha256.h"
#include "base/units.h"

namespace stoker {
namespace {

TEST(Units, ReadsSizesAsPeopleTypeThem) {
  EXPECT_EQ(parse_size("4096"), 4096);
  EXPECT_EQ(parse_size("512MiB"), 512 * kMiB);
  EXPECT_EQ(parse_size(" 1.5 gib "), 1536 * kMiB);
  EXPECT_EQ(parse_size("8G"), 8 * kGiB);
  EXPECT_EQ(parse_size("8g"), 8'000'000'000);
  EXPECT_EQ(parse_size("8GB"), 8'000'000'000);
}

TEST(Units, RefusesWhatIsNotASize) {
  for (const char* text : {"", "G", "-1G", "1,5G", "8 gallons", "nan", "1e30"}) {
    EXPECT_THROW(parse_size(text), Error) << text;
  }
}

TEST(Units, ReadsDurations) {
  EXPECT_DOUBLE_EQ(parse_duration("500ms").count(), 0.5);
  EXPECT_DOUBLE_EQ(parse_duration("20m").count(), 1200);
  EXPECT_DOUBLE_EQ(parse_duration("3").count(), 3);
  EXPECT_THROW(parse_duration("soon"), Error);
}

TEST(Units, FormatsForPeople) {
  EXPECT_EQ(format_size(1000), "1000 B");
  EXPECT_EQ(format_size(1536 * kMiB), "1.5 GiB");
  EXPECT_EQ(format_count(999), "999");
  EXPECT_EQ(format_count(4'920'734'016), "4,920,734,016");
}

TEST(Sha256, MatchesThePublishedVectorEachTimeItIsReused) {
  Sha256 hash;
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(to_hex(hash.add(std::as_bytes(std::span("abc", 3))).finish()),
              "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  }
}

}  // namespace
}  // namespace stoker
