#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stoker::jinja {

struct Token {
  enum class Kind { kData, kPrintBegin, kTagBegin, kClose, kName, kSymbol, kString, kInteger, kFloat, kEnd };

  Kind kind;
  std::string text;  // For a string, with its escapes resolved.
  int line;
};

// Splits a template as Jinja does with trim_blocks and lstrip_blocks. The last token is kEnd. Throws Error.
std::vector<Token> tokenize(std::string_view source);

}  // namespace stoker::jinja
