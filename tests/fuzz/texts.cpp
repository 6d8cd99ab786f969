// Targets that read text: templates, schemas, replies, event streams and request bodies.

#include <algorithm>
#include <array>
#include <chrono>
#include <optional>
#include <random>
#include <string>

#include <nlohmann/json.hpp>

#include "fuzz.h"
#include "net/event_stream_parser.h"
#include "server/json/parser.h"
#include "text/byte_tokenizer.h"
#include "text/chat_template.h"
#include "text/grammar/matcher.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/json.h"
#include "text/jinja/parser.h"
#include "text/lone_surrogates.h"
#include "text/reply/forcing.h"
#include "text/reply/parser.h"
#include "text/tokenizer/utf8.h"

namespace stoker::fuzz {
namespace {

using api::Json;

constexpr std::string_view kTemplateVariables = R"({
  "text": " Héllo, <b>\n\"2nd\" line ", "words": ["pear", "Apple", ""], "numbers": [3, -1, 2.5, 1e21],
  "record": {"b": 18446744073709551615, "a": [null, true]}, "people": [{"name": "b", "age": 3}],
  "tools": [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {
    "type": "object", "properties": {"s": {"type": "string"}, "n": {"type": "integer"}, "l": {"type": "array"},
                                     "b": {"type": ["boolean", "null"]}, "o": {"type": "object"}}}}}],
  "messages": [
    {"role": "system", "content": "s"}, {"role": "user", "content": "u"},
    {"role": "assistant", "content": "a", "reasoning_content": "r", "tool_calls": [
      {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"n": 1}}}]},
    {"role": "tool", "tool_call_id": "123456789", "content": "t"}]})";

const Json& sample(const char* name) {
  static const Json variables = Json::parse(kTemplateVariables);
  return variables.at(name);
}

// Lets 1e999 pass, which the grammar of JSON allows and the library refuses.
struct SyntaxCheck : nlohmann::detail::json_sax_acceptor<Json> {
  static bool parse_error(size_t, const std::string&, const Json::exception& error) {
    constexpr int kNumberOverflow = 406;
    STOKER_CHECK(error.id == kNumberOverflow);
    return false;
  }
};

void check_is_json(std::string_view text) {
  SyntaxCheck check;
  Json::sax_parse(text, &check);
}

// Follows the masks at random, and returns the text if it ends.
std::optional<std::string> walk(const Grammar& grammar, const Tokenizer& tokenizer, size_t seed) {
  static const GrammarVocabulary vocabulary(tokenizer);
  GrammarMatcher matcher(grammar, vocabulary);
  std::minstd_rand random(seed);
  std::vector<uint32_t> mask(vocabulary.mask_words());
  const auto is_allowed = [&](TokenId token) { return (mask[token / 32] >> token % 32 & 1) != 0; };
  std::string text;
  while (text.size() < 48) {
    matcher.fill_mask(mask);
    if (is_allowed(kEndToken) && random() % 2 == 0) return text;
    constexpr std::array<TokenId, 4> kClosers{'"', ']', '}', ','};
    TokenId token = random() % 2 == 0 ? kClosers[random() % 4] : static_cast<TokenId>(random() % 256);
    while (!is_allowed(token)) token = (token + 1) % tokenizer.size();
    if (token == kEndToken) return text;
    STOKER_CHECK(matcher.accept(token));
    text += tokenizer.bytes(token);
  }
  return std::nullopt;
}

void check_calls(const std::vector<ReplyPiece>& pieces) {
  for (size_t at = 1; at < pieces.size(); ++at) {
    if (pieces[at].kind != ReplyPiece::Kind::kCallEnd) continue;
    STOKER_CHECK(pieces[at - 1].kind == ReplyPiece::Kind::kCallArguments);
    check_is_json(pieces[at - 1].text);
  }
}

// A byte below the number of `tokens` stands for one of them.
std::vector<ReplyPiece> parse_reply(const ReplySyntax& syntax, std::span<const std::string> stops,
                                    const std::vector<std::string_view>& chunks,
                                    std::span<const std::string_view> tokens = {}) {
  ReplyParser parser(syntax, stops);
  std::vector<ReplyPiece> pieces;
  std::string unfinished;
  for (const std::string_view chunk : chunks) {
    std::string characters;  // As the detokenizer hands them on.
    unfinished = std::string(tokenizing::append_characters(unfinished.append(chunk), characters));
    std::string_view rest = characters;
    const auto is_token = [&](uint8_t byte) { return byte < tokens.size(); };
    while (!rest.empty()) {
      const size_t at = std::ranges::find_if(rest, is_token) - rest.begin();
      parser.push(rest.substr(0, at), pieces);
      if (at < rest.size()) parser.push_hidden(tokens[rest[at]], pieces);
      rest.remove_prefix(std::min(at + 1, rest.size()));
    }
  }
  parser.finish(pieces);
  return pieces;
}

std::vector<std::string> parse_events(const std::vector<std::string_view>& pieces) {
  EventStreamParser parser;
  std::vector<std::string> events;
  for (const std::string_view piece : pieces)
    parser.feed(piece, [&](std::string_view data) { events.emplace_back(data); });
  return events;
}

}  // namespace

void jinja_template(std::string_view input) {
  std::string source;
  tokenizing::append_characters(input, source);
  // A short time limit sorts out the templates that would run up to the real ones.
  jinja::Arena arena(std::chrono::milliseconds(50));
  const jinja::Block program = jinja::parse(source);
  const MarkedText text = jinja::render(arena, program, jinja::parse_json(arena, kTemplateVariables)->dict());
  for (const ByteRange& range : text.from_request)
    STOKER_CHECK(range.begin < range.end && range.end <= text.text.size());
  if (source.find("messages") == std::string::npos) return;
  ChatTemplate(source, {"<s>", "</s>"})
      .render_api_messages({.messages = &sample("messages"), .tools = &sample("tools")});
}

// As the schema of an answer, and as the parameters of a free and of a forced call in XML.
void schema(std::string_view input) {
  static const Tokenizer bytes = byte_tokenizer();
  const Json parameters = api::parse_json(input);
  accepts([&] {
    GrammarBuilder builder(bytes);
    if (const auto text = walk(builder.build(builder.json(parameters)), bytes, input.size()))
      check_is_json(*text);
  });
  if (!parameters.is_object() || !parameters.contains("properties")) return;
  Json tools = sample("tools");
  tools[0]["function"]["parameters"] = parameters;
  std::string call = "<tool_call>\n<function=f>\n";
  for (const auto& property : parameters["properties"].items())
    call += fmt::format("<parameter={}>\n[1, {{\"a\": \"2\"}}]\n</parameter>\n", property.key());
  parse_reply(ReplySyntax({CallFormat::kQwenXml}, {.tools = &tools}, {}), {}, {call, "</function>"});
  const ReplyDemands demands{.tools = &tools, .tool_choice = ToolChoice::kRequired};
  reply_grammar(ReplySyntax({CallFormat::kQwenXml}, demands, {}), demands, bytes);
}

// The first byte picks the format, and the rest is a model's reply.
void tool_calls(std::string_view input) {
  if (input.empty()) return;
  const auto choice = static_cast<uint8_t>(input[0]);
  const std::array<ThinkingMarkers, 2> thinking{{{}, {"<think>", "</think>"}}};
  const ReplySyntax syntax({static_cast<CallFormat>(choice % 5), thinking[choice / 5 % 2]},
                           {.tools = &sample("tools"), .parallel_calls = choice / 10 % 2 == 0},
                           {.text = choice / 20 % 2 == 0 ? "" : "<think>"});
  std::vector<std::string> stops;
  if (choice / 40 % 4 == 3) stops = {"\n\n", "ab", "</tool_call>"};
  const std::vector<ReplyPiece> pieces = parse_reply(syntax, stops, {input.substr(1)});
  STOKER_CHECK(pieces == parse_reply(syntax, stops, cut_up(input.substr(1))));
  check_calls(pieces);
}

// The first byte picks a format whose markers are tokens, and in the rest, the lowest bytes stand for those.
void token_formats(std::string_view input) {
  if (input.empty()) return;
  constexpr auto kTokens =
      std::to_array<std::string_view>({"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|channel>",
                                       "<channel|>", "<|tool_call>", "<tool_call|>", R"(<|"|>)"});
  constexpr auto kParsers =
      std::to_array<ParserNames>({{"gemma4", "gemma4"}, {"openai", ""}, {"muse_glimmer", ""}});
  const auto choice = static_cast<uint8_t>(input[0]);
  const ReplySyntax syntax(recognise_reply_format("", kParsers[choice % 3]), {.tools = &sample("tools")}, {});
  const std::vector<ReplyPiece> pieces = parse_reply(syntax, {}, {input.substr(1)}, kTokens);
  STOKER_CHECK(pieces == parse_reply(syntax, {}, cut_up(input.substr(1)), kTokens));
  check_calls(pieces);
}

void event_stream(std::string_view input) {
  STOKER_CHECK(parse_events({input}) == parse_events(cut_up(input)));
}

// Below its limits, the server's parser must agree with the library's.
void request_json(std::string_view input) {
  Json value;
  if (accepts([&] { value = api::parse_json(input); })) {
    STOKER_CHECK(value == Json::parse(mend_lone_surrogates(input).value_or(std::string(input))));
  } else {
    const size_t brackets = std::ranges::count_if(input, [](char c) { return c == '[' || c == '{'; });
    STOKER_CHECK(!Json::accept(input) || brackets > api::kMaxJsonDepth);
  }
}

}  // namespace stoker::fuzz
