// Lets Python's tests reach chat templates, the reply parser and its grammars. Answers each line of JSON on
// standard input with one on standard output.

#include <array>
#include <iostream>
#include <random>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "text/chat_template.h"
#include "text/grammar/matcher.h"
#include "text/reply/forcing.h"
#include "text/reply/guide.h"
#include "text/reply/parser.h"
#include "text/tokenizer/definition.h"
#include "text/tokenizer/tokenizer.h"

namespace stoker {
namespace {

using Json = nlohmann::ordered_json;

const Json* member(const Json& order, const char* name) {
  return order.contains(name) ? &order[name] : nullptr;
}

ChatTemplate template_of(const Json& order) {
  const TemplateTokens tokens{"<s>", "</s>"};
  if (const Json* file = member(order, "file"))
    return ChatTemplate::from_file(file->get<std::string>(), tokens);
  if (const Json* model = member(order, "model")) {
    auto found = ChatTemplate::from_checkpoint(Checkpoint(model->get<std::string>()), tokens);
    if (!found) fail("there is no template");
    return *found;
  }
  return {order["template"].get<std::string>(), tokens};
}

Json render(const Json& order) {
  const ChatTemplate chat_template = template_of(order);
  const ChatInput input{.messages = &order["messages"],
                        .tools = member(order, "tools"),
                        .kwargs = member(order, "kwargs"),
                        .add_generation_prompt = order.value("add_generation_prompt", true),
                        .continue_final_message = order.value("continue_final_message", false)};
  const MarkedText prompt =
      order.value("from_api", false) ? chat_template.render_api_messages(input) : chat_template.render(input);
  Json ranges = Json::array();
  for (const ByteRange& range : prompt.from_request) ranges.push_back({range.begin, range.end});
  return {{"text", prompt.text}, {"from_request", ranges}};
}

ReplyDemands demands_of(const Json& order) {
  const std::string choice = order.value("tool_choice", "auto");
  return {.tools = member(order, "tools"),
          .tool_choice = choice == "auto"       ? ToolChoice::kAuto
                         : choice == "none"     ? ToolChoice::kNone
                         : choice == "required" ? ToolChoice::kRequired
                                                : ToolChoice::kNamed,
          .tool_name = choice,
          .parallel_calls = order.value("parallel_calls", true),
          .answer_schema = member(order, "answer_schema"),
          .strict_tools = order.value("strict", std::set<std::string>())};
}

// Every byte, and the markers as tokens of their own. The last token ends generation.
Tokenizer make_marker_tokenizer() {
  using enum tokenizing::TokenKind;
  tokenizing::Definition definition;
  for (int byte = 0; byte < 256; ++byte) definition.tokens.push_back({std::string(1, char(byte)), kNormal});
  for (const char* text :
       {"</parameter>", "\n</parameter>", "<parameter=", "</function>", "</atem:parameter>"}) {
    definition.tokens.push_back({text, kNormal});
  }
  for (const std::string text :
       {"<think>",    "</think>",   "<tool_call>",  "</tool_call>",  "[TOOL_CALLS]", "[ARGS]",  "[THINK]",
        "[/THINK]",   "<|start|>",  "<|channel|>",  "<|constrain|>", "<|message|>",  "<|end|>", "<|eom|>",
        "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>",  "<|\"|>",       "[END]"}) {
    const bool is_control = text.find_first_of("[|") != std::string::npos;
    definition.eos = static_cast<TokenId>(definition.tokens.size());
    definition.added.push_back({text, *definition.eos, is_control});
    definition.tokens.push_back({text, is_control ? kControl : kAdded});
  }
  return Tokenizer(std::move(definition));
}

const Tokenizer& marker_tokenizer() {
  static const Tokenizer tokenizer = make_marker_tokenizer();
  return tokenizer;
}

ReplySyntax syntax_of(const Json& order) {
  const std::string calls = order.value("tool_call_parser", "");
  const std::string reasoning = order.value("reasoning_parser", "");
  MarkedText prompt{.text = order.value("prompt", "")};
  if (const std::string begun = order.value("begun", ""); !begun.empty()) {
    prompt.from_request.push_back({prompt.text.size(), prompt.text.size() + begun.size()});
    prompt.text += begun;
  }
  const ReplyDemands demands = demands_of(order);
  ReplySyntax syntax(recognise_reply_format(order.value("template", ""), {calls, reasoning}), demands,
                     prompt);
  syntax.enforce_strict_tools(demands, marker_tokenizer());
  return syntax;
}

// With "before_finish", what a client has seen while the reply goes on.
Json parse(const Json& order) {
  constexpr std::array kKinds = {"reasoning", "content", "start", "arguments", "end"};
  ReplyParser parser(syntax_of(order), order.value("stop", std::vector<std::string>()));
  std::vector<ReplyPiece> pieces;
  for (const Json& chunk : order["chunks"]) {
    if (parser.matched_stop() != nullptr) break;
    chunk.is_string() ? parser.push(chunk.get_ref<const std::string&>(), pieces)
                      : parser.push_hidden(chunk["hidden"].get_ref<const std::string&>(), pieces);
  }
  const auto end = order.value("is_cut", false) ? ReplyParser::End::kCut : ReplyParser::End::kNatural;
  if (!order.value("before_finish", false)) parser.finish(pieces, end);
  Json listed = Json::array();
  for (const ReplyPiece& piece : pieces) {
    listed.push_back(Json::array({kKinds.at(static_cast<size_t>(piece.kind)), piece.text, piece.call_id}));
  }
  return {{"pieces", listed}, {"made_whole_calls", parser.made_whole_calls()}};
}

std::vector<TokenId> tokens_in(std::span<const uint32_t> mask) {
  std::vector<TokenId> lots;
  for (TokenId token = 0; token < marker_tokenizer().size(); ++token) {
    if ((mask[token / 32] >> token % 32 & 1) == 0 || (token >= 128 && token < 256)) continue;
    const bool ends_something = token >= 256 || marker_tokenizer().bytes(token).find_first_of("\"]},\n") == 0;
    lots.insert(lots.end(), ends_something ? 8 : 1, token);
  }
  if (lots.empty()) fail("only bytes beyond ASCII may follow");
  return lots;
}

// A byte, or a control token of the kind that has bars in its spelling.
TokenId take_free_token(std::string_view text, size_t& taken) {
  const std::string_view tag = text.substr(taken, text.find('>', taken) + 1 - taken);
  const auto added =
      tag.find('|') != std::string_view::npos ? marker_tokenizer().find_added(tag) : std::nullopt;
  taken += added ? tag.size() : 1;
  return added.value_or(static_cast<uint8_t>(text[taken - 1]));
}

// A reply as a server would pass it to the parser. It is drawn at random wherever there is a mask, and
// elsewhere it goes on with the text "free". Null if nothing limits it.
Json sample(const Json& order) {
  const Tokenizer& tokenizer = marker_tokenizer();
  static const GrammarVocabulary vocabulary(tokenizer);
  const ReplySyntax syntax = syntax_of(order);
  ReplyLimits limits{syntax, reply_grammar(syntax, demands_of(order), tokenizer), std::nullopt};
  if (const Json* budget = member(order, "thinking_budget")) limits.thinking_budget = budget->get<int>();
  if (limits.is_free()) return nullptr;

  ReplyGuide guide(limits, tokenizer, vocabulary);
  std::mt19937 random(order.value("seed", 0));
  const std::string free_text = order.value("free", "");
  size_t free_bytes = 0;
  std::string text;
  while (!guide.is_free() || free_bytes < free_text.size()) {
    const std::vector<TokenId> lots =
        guide.is_free() ? std::vector{take_free_token(free_text, free_bytes)} : tokens_in(guide.next_mask());
    const TokenId token = lots[random() % lots.size()];
    if (tokenizer.ends_generation(token)) break;
    guide.accept(token);
    if (!tokenizer.is_control(token) || syntax.is_marker(tokenizer.bytes(token)))
      text += tokenizer.bytes(token);
  }
  return text;
}

Json describe(const Json& order) {
  const ChatTemplate chat_template = template_of(order);
  return {{"shows_tools", chat_template.shows_tools()},
          {"are_calls_known", recognise_reply_format(chat_template.source()).are_calls_known}};
}

Json answer(const Json& order) {
  try {
    const Json& action = order["action"];
    return {{"result", action == "render"     ? render(order)
                       : action == "describe" ? describe(order)
                       : action == "parse"    ? parse(order)
                                              : sample(order)}};
  } catch (const Error& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace
}  // namespace stoker

int main() try {
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << stoker::answer(stoker::Json::parse(line)) << '\n' << std::flush;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
