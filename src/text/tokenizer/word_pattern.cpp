#include "text/tokenizer/word_pattern.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/error.h"

namespace stoker::tokenizing {
namespace {

// The pattern comes from the model's files. Those of real models go back a few times per byte at most.
constexpr size_t kBacktracksPerSearch = 100'000;
constexpr size_t kBacktracksPerByte = 64;
constexpr uint32_t kMaxSearchKiB = 256 << 10;

std::string pcre2_message(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// PCRE2's \s takes in U+180E, which is no white space to Unicode or to `tokenizers`.
std::string with_unicode_spaces(std::string_view pattern) {
  std::string out;
  for (size_t at = 0; at < pattern.size();) {
    const std::string_view item = pattern.substr(at, pattern[at] == '\\' ? 2 : 1);
    out += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    at += item.size();
  }
  return out;
}

// The state of one thread's searches.
class WordSearch {
 public:
  explicit WordSearch(const pcre2_code* code) : code_(code) {
    pcre2_set_heap_limit(context_.get(), kMaxSearchKiB);
  }

  // The first match that starts at `from` or later; empty, and at the text's end, if there is none.
  std::string_view next(std::string_view text, size_t from) {
    // A fixed limit would either count a long run of spaces as runaway backtracking, or never bite.
    pcre2_set_match_limit(
        context_.get(),
        std::min<size_t>(kBacktracksPerSearch + kBacktracksPerByte * (text.size() - from), UINT32_MAX));
    const int result = pcre2_match(code_, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                   PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match_.get(), context_.get());
    if (result == PCRE2_ERROR_NOMATCH) return text.substr(text.size());
    if (result < 0) fail("the tokenizer's splitting pattern failed on this text: {}", pcre2_message(result));
    return text.substr(bounds_[0], bounds_[1] - bounds_[0]);
  }

 private:
  const pcre2_code* code_;
  std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match_{pcre2_match_data_create(1, nullptr),
                                                                        pcre2_match_data_free};
  const PCRE2_SIZE* bounds_ = pcre2_get_ovector_pointer(match_.get());
};

}  // namespace

WordPattern::WordPattern(std::string_view pattern) : code_(nullptr, pcre2_code_free) {
  const std::string source = with_unicode_spaces(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error,
                            &offset, nullptr));
  if (!code_) fail("the splitting pattern {} is not supported: {}", pattern, pcre2_message(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // Where this fails, PCRE2 interprets the pattern.
}

std::vector<std::string_view> WordPattern::split(const std::vector<std::string_view>& texts) const {
  std::vector<std::string_view> words;
  WordSearch search(code_.get());
  for (const std::string_view text : texts) {
    for (size_t at = 0; at < text.size();) {
      const std::string_view match = search.next(text, at);
      const size_t begin = match.data() - text.data();
      if (begin > at) words.push_back(text.substr(at, begin - at));
      if (!match.empty()) words.push_back(match);
      at = begin + match.size();
    }
  }
  return words;
}

}  // namespace stoker::tokenizing
