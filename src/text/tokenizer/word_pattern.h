#pragma once

#include <memory>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace stoker::tokenizing {

constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kSingleDigits = R"(\p{N})";

// A regular expression that cuts text into the words within which tokens merge. Any thread may use it.
class WordPattern {
 public:
  explicit WordPattern(std::string_view pattern);  // Throws Error.

  // Cuts each of `texts`, which are valid UTF-8, into the matches and the stretches between them.
  std::vector<std::string_view> split(const std::vector<std::string_view>& texts) const;

 private:
  std::unique_ptr<pcre2_real_code_8, void (*)(pcre2_real_code_8*)> code_;
};

}  // namespace stoker::tokenizing
