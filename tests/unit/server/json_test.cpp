#include <random>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "server/json/parser.h"
#include "server/json/writer.h"

namespace stoker::api {
namespace {

// Few keys, so that objects repeat them.
std::string random_json(std::mt19937& random, int depth) {
  constexpr std::array kScalars{"null",   "true",           "-7",  "18446744073709551615",
                                "2.5e-3", R"("a\n\u00e9")", "\"\""};
  const unsigned kind = random() % (depth > 0 ? 3 : 1);
  if (kind == 0) return kScalars.at(random() % kScalars.size());
  std::string items;
  for (unsigned count = random() % 5; count > 0; --count) {
    if (kind == 2) items += '"' + std::to_string(random() % 4) + "\": ";
    items += random_json(random, depth - 1) + (count > 1 ? ", " : "");
  }
  return kind == 1 ? '[' + items + ']' : '{' + items + '}';
}

TEST(JsonParser, AgreesWithTheLibrary) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const std::string text = random_json(random, 4);
    EXPECT_EQ(parse_json(text).dump(), Json::parse(text).dump()) << text;
  }
}

TEST(JsonWriter, WritesAnyBytesAsOneLineOfValidJson) {
  constexpr std::array<std::string_view, 11> kWhole{"a",    "\"", "\\",     "\n", "\r", {"\0", 1},
                                                    "\x7f", "é",  "\u2028", "€",  "😀"};
  std::mt19937 random(2);
  for (int round = 0; round < 300; ++round) {
    std::string valid, noise;
    for (int count = 0; count < 8; ++count) {
      valid += kWhole.at(random() % kWhole.size());
      noise += static_cast<char>(random());
    }
    const std::string text =
        json_object([&](JsonWriter& json) { json.field("valid", valid).field("noise", noise); });
    EXPECT_EQ(Json::parse(text)["valid"], valid);
    EXPECT_EQ(text.find_first_of("\r\n"), std::string::npos);
    EXPECT_EQ(text.find("\u2028"), std::string::npos);
  }
}

}  // namespace
}  // namespace stoker::api
