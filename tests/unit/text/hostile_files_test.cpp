// What a model's own files could do to hold a server up for good.

#include <chrono>
#include <functional>
#include <string>

#include <gtest/gtest.h>

#include "base/error.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/parser.h"
#include "text/tokenizer/definition.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/word_pattern.h"

namespace stoker {
namespace {

void expect_refusal(const std::function<void()>& work, std::string_view cause) {
  try {
    work();
    ADD_FAILURE() << "nothing was refused";
  } catch (const Error& error) {
    EXPECT_NE(std::string_view(error.what()).find(cause), std::string_view::npos) << error.what();
  }
}

TEST(HostileFiles, ATemplateOfFewButDearStepsRunsOutOfTime) {
  const jinja::Block program = jinja::parse(
      "{% set a = 'x' * 1000 * 10000 %}{% set d = {a[:-1] ~ 'y': 1} %}"
      "{% for i in range(99999) %}{{ a in d }}{% endfor %}");
  jinja::Arena arena(std::chrono::milliseconds(100));
  expect_refusal([&] { jinja::render(arena, program, {}); }, "the limit of 0.1 s");
}

TEST(HostileFiles, ASplittingPatternCannotBacktrackWithoutEnd) {
  const tokenizing::WordPattern pattern(R"((?:a|aa)+$)");
  expect_refusal([&] { pattern.split({std::string(36, 'a') + "b"}); }, "match limit");
}

TEST(HostileFiles, ALongRunOfSpacesIsNoRunaway) {
  const tokenizing::WordPattern pattern(R"(\s*[\r\n]+|\s+(?!\S)|\s+)");
  EXPECT_EQ(pattern.split({std::string(2'000'000, ' ') + "a"}).size(), 3);
}

TEST(HostileFiles, AScoredTokenCannotBeHuge) {
  const tokenizing::Definition definition{
      .sentencepiece = true,
      .tokens = {{std::string(2000, 'a'), tokenizing::TokenKind::kNormal}},
      .scores = {0}};
  expect_refusal([&] { Tokenizer{definition}; }, "longer than 1024 bytes");
}

}  // namespace
}  // namespace stoker
