// `tokenizer_probe MODEL` answers each line of JSON on standard input with one on standard output.

#include <iostream>
#include <string>

#include <nlohmann/json.hpp>

#include "formats/checkpoint.h"
#include "text/marked_text.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/tokenizer.h"

namespace stoker {
namespace {

using nlohmann::json;

json answer(const Tokenizer& tokenizer, const json& request) {
  if (request.contains("encode")) {
    MarkedText text{.text = request["encode"]};
    for (const json& range : request["from_request"]) text.from_request.push_back({range[0], range[1]});
    using enum Tokenizer::Framing;
    return tokenizer.encode(text, request["add_special_tokens"] ? kAddSpecialTokens : kBare);
  }
  if (request.contains("decode")) {
    return decode(tokenizer, request["decode"].get<std::vector<TokenId>>(),
                  {.keep_control_tokens = request["keep_control_tokens"]});
  }
  return {{"size", tokenizer.size()},
          {"bos", tokenizer.bos_text()},
          {"eos", tokenizer.eos_text()},
          {"end_of_generation", tokenizer.end_of_generation()}};
}

}  // namespace
}  // namespace stoker

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  const stoker::Tokenizer tokenizer{stoker::Checkpoint(argv[1])};
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << stoker::answer(tokenizer, nlohmann::json::parse(line)) << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
