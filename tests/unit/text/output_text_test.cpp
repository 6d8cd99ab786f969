#include <random>

#include <gtest/gtest.h>

#include "text/byte_tokenizer.h"
#include "text/stop_strings.h"
#include "text/tokenizer/detokenizer.h"

namespace stoker {
namespace {

TEST(Detokenizer, ACharacterSplitOverTokensArrivesWhole) {
  const Tokenizer tokenizer = byte_tokenizer();
  Detokenizer stream(tokenizer);
  for (const TokenId token : {0xF0, 0x9F, 0xA6}) EXPECT_EQ(stream.push(token), "");
  EXPECT_EQ(stream.push(0x99), "\U0001F999");
  EXPECT_EQ(stream.finish(), "");
}

TEST(Detokenizer, BytesThatFormNoCharacterAreReplaced) {
  const Tokenizer tokenizer = byte_tokenizer();
  EXPECT_EQ(decode(tokenizer, std::vector<TokenId>{0xFF, 'a', 0xE2, 0x82, 'b', 0xC3}),
            "\uFFFDa\uFFFDb\uFFFD");
}

TEST(Detokenizer, IdsOutsideTheVocabularyAddNothing) {
  EXPECT_EQ(decode(byte_tokenizer(), std::vector<TokenId>{-1, 'a', 1'000'000}), "a");
}

TEST(Tokenizer, EncodesBytesThatAreNotUtf8AsReplacementCharacters) {
  const Tokenizer tokenizer = byte_tokenizer();
  EXPECT_EQ(tokenizer.encode("\xFF[CALL]\xE2\x82"), tokenizer.encode("\uFFFD[CALL]\uFFFD"));
}

TEST(StopStrings, HoldsBackOnlyWhatMayStartOne) {
  StopStrings stops(std::vector<std::string>{"END", ""});
  EXPECT_EQ(stops.push("the E"), "the ");
  EXPECT_EQ(stops.push("Nd EN"), "ENd ");
  EXPECT_EQ(stops.matched(), nullptr);
  EXPECT_EQ(stops.push("D more"), "");
  EXPECT_EQ(*stops.matched(), "END");
  EXPECT_EQ(stops.push("later") + stops.finish(), "");
}

TEST(StopStrings, AnySplitOfTheStreamGivesWhatAPlainSearchFinds) {
  std::mt19937 random(1);
  const auto letters = [&](size_t count) {
    std::string text(count, ' ');
    for (char& letter : text) letter = "aab"[random() % 3];
    return text;
  };
  for (int round = 0; round < 2000; ++round) {
    const std::vector<std::string> wanted{letters(1 + random() % 7), letters(3 + random() % 5)};
    const std::string text = letters(random() % 30);
    std::pair first{std::string::npos, text.size()};  // The end and the start of a match.
    for (const std::string& stop : wanted) {
      const size_t at = text.find(stop);
      if (at != std::string::npos) first = std::min(first, {at + stop.size(), at});
    }

    StopStrings stops(wanted);
    std::string released;
    for (size_t at = 0, size = 0; at < text.size(); at += size) {
      size = random() % 5;
      released += stops.push(text.substr(at, size));
    }
    ASSERT_EQ(released + stops.finish(), text.substr(0, first.second)) << text;
    ASSERT_EQ(stops.matched() != nullptr, first.first != std::string::npos) << text;
  }
}

}  // namespace
}  // namespace stoker
