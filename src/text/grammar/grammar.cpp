#include "text/grammar/grammar.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/grammar/json_syntax.h"
#include "text/grammar/program.h"
#include "text/grammar/recognizer.h"
#include "text/grammar/schema_compiler.h"
#include "text/tokenizer/tokenizer.h"

namespace stoker {
namespace {

std::vector<TokenId> control_tokens_in(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<TokenId> tokens = tokenizer.encode(text);
  // A character that has no token encodes to the unknown token, which the text does not spell.
  std::erase_if(tokens, [&](TokenId token) {
    return !tokenizer.is_control(token) || text.find(tokenizer.bytes(token)) == std::string_view::npos;
  });
  return tokens;
}

}  // namespace

size_t Grammar::bytes() const { return program_->bytes; }

GrammarBuilder::GrammarBuilder(const Tokenizer& tokenizer)
    : tokenizer_(&tokenizer),
      program_(std::make_unique<grammar::ProgramBuilder>()),
      json_syntax_(std::make_unique<grammar::JsonSyntax>(*program_)) {}

GrammarBuilder::~GrammarBuilder() = default;

GrammarBuilder::Part GrammarBuilder::literal(std::string_view text) {
  std::vector<Part> parts;
  for (const TokenId token : control_tokens_in(*tokenizer_, text)) {
    const std::string_view spelling = tokenizer_->bytes(token);
    if (tokenizer_->ends_generation(token)) fail("{} ends generation, so it cannot be forced", spelling);
    const size_t at = text.find(spelling);
    if (at == std::string_view::npos) continue;
    parts.push_back(program_->text(text.substr(0, at)));
    parts.push_back(program_->control_token(token));
    text.remove_prefix(at + spelling.size());
  }
  parts.push_back(program_->text(text));
  return sequence(parts);
}

GrammarBuilder::Part GrammarBuilder::sequence(const std::vector<Part>& parts) {
  return program_->sequence(parts);
}
GrammarBuilder::Part GrammarBuilder::choice(const std::vector<Part>& parts) {
  return program_->choice(parts);
}
GrammarBuilder::Part GrammarBuilder::repeat(Part part, uint32_t min, uint32_t max) {
  return program_->repeat(part, min, max);
}
GrammarBuilder::Part GrammarBuilder::any_order(std::vector<Member> members) {
  return program_->members(std::move(members), program_->nothing(), sequence({}), {});
}
GrammarBuilder::Part GrammarBuilder::whitespace() { return repeat(program_->byte_from(" \n"), 0, 4); }
GrammarBuilder::Part GrammarBuilder::any_text() { return repeat(program_->byte_from(~grammar::ByteSet())); }

GrammarBuilder::Part GrammarBuilder::text_until(std::string_view marker) {
  if (!control_tokens_in(*tokenizer_, marker).empty()) return sequence({any_text(), literal(marker)});

  grammar::Languages& languages = json_syntax_->languages();
  std::vector<grammar::Language> parts{grammar::Languages::kEverything};
  for (const char byte : marker)
    parts.push_back(languages.one_char(grammar::CharSet::of(static_cast<uint8_t>(byte))));
  const grammar::Language up_to_marker = languages.concat(parts);
  const grammar::Language past_marker =
      languages.concat({up_to_marker, languages.with_length(1, kUnbounded)});
  return byte_automaton(*program_, languages,
                        languages.all_of({up_to_marker, languages.complement(past_marker)}));
}

GrammarBuilder::Part GrammarBuilder::json(const nlohmann::ordered_json& schema) {
  return json(schema, schema);
}

GrammarBuilder::Part GrammarBuilder::json(const nlohmann::ordered_json& schema,
                                          const nlohmann::ordered_json& document) {
  return compile_schema(*json_syntax_, schema, document, schema_budget_);
}

GrammarBuilder::Part GrammarBuilder::json_object() { return json_syntax_->any_object(); }

GrammarBuilder::Part GrammarBuilder::json_with_raw_strings(const nlohmann::ordered_json& schema,
                                                           std::string_view quote) {
  if (!raw_syntax_) raw_syntax_ = std::make_unique<grammar::JsonSyntax>(*program_, literal(quote));
  return compile_schema(*raw_syntax_, schema, schema, schema_budget_);
}

Grammar GrammarBuilder::build(Part whole) {
  auto program = std::make_shared<const grammar::Program>(std::move(*program_).finish(whole));
  if (!(*program)[whole].productive) fail("no value can meet all that the schema demands");
  grammar::Recognizer(*program).check_distinct_lists();
  return Grammar(std::move(program));
}

}  // namespace stoker
