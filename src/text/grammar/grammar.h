#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "text/grammar/schema_budget.h"

namespace stoker {

class Tokenizer;

namespace grammar {
struct Program;
class ProgramBuilder;
class JsonSyntax;
}  // namespace grammar

// The texts that a request may generate. Immutable and cheap to copy, so it may be cached and shared between
// threads. It belongs to the tokenizer that it was built for.
class Grammar {
 public:
  size_t bytes() const;  // About what it takes in memory.

  // Whether the whole text is one of them. In a very ambiguous grammar it may miss that.
  bool matches(std::string_view text) const;

 private:
  friend class GrammarBuilder;
  friend class GrammarMatcher;

  explicit Grammar(std::shared_ptr<const grammar::Program> program) : program_(std::move(program)) {}

  std::shared_ptr<const grammar::Program> program_;
};

// Puts a grammar together from parts. A forced tool call after optional thinking, for example:
//
//   GrammarBuilder g(tokenizer);
//   auto thinking = g.optional(g.sequence({g.literal("<think>"), g.text_until("</think>"), g.whitespace()}));
//   auto call = g.sequence({g.literal("<tool_call>\n{\"name\": \"add\", \"arguments\": "), g.json(schema),
//                           g.literal("}\n</tool_call>")});
//   Grammar grammar = g.build(g.sequence({thinking, call}));
//
// Every function may throw Error, which is the request's fault: a limit is passed or a schema is refused.
class GrammarBuilder {
 public:
  // May be used any number of times, in the builder that made it.
  enum class Part : uint32_t {};

  // A key of plain bytes, and what follows it.
  struct Member {
    std::string key;
    Part value;
    bool required = false;
    bool keeps_order = true;  // Among the required members.
  };

  static constexpr uint32_t kUnbounded = std::numeric_limits<uint32_t>::max();

  explicit GrammarBuilder(const Tokenizer& tokenizer);
  ~GrammarBuilder();

  // Exactly this text. A control token spelled in it stands for that token, which must not be one that ends
  // generation. No other part lets a control token through.
  Part literal(std::string_view text);

  Part sequence(const std::vector<Part>& parts);
  Part choice(const std::vector<Part>& parts);
  Part repeat(Part part, uint32_t min = 0, uint32_t max = kUnbounded);
  Part optional(Part part) { return repeat(part, 0, 1); }

  // Each member at most once, with nothing between them. The required ones all come, in the order given, and
  // the optional ones may stand anywhere. No key is empty or a prefix of another.
  Part any_order(std::vector<Member> members);

  Part whitespace();  // Up to four spaces and line feeds, or none.
  Part any_text();
  Part text_until(std::string_view marker);  // Any text up to and including the first `marker`, a literal.

  // One JSON value that is valid under the schema, with no white space around it. The Error names every
  // keyword that cannot be enforced. References are looked up in `document`, of which the schema is a part.
  Part json(const nlohmann::ordered_json& schema);
  Part json(const nlohmann::ordered_json& schema, const nlohmann::ordered_json& document);
  Part json_object();

  // The same values in Gemma's notation, whose strings have no escapes and stand between two of `quote`. That
  // is a control token, and always the same.
  Part json_with_raw_strings(const nlohmann::ordered_json& schema, std::string_view quote);

  // Uses up the builder. Throws Error if no text matches `whole`.
  Grammar build(Part whole);

 private:
  const Tokenizer* tokenizer_;
  std::unique_ptr<grammar::ProgramBuilder> program_;
  std::unique_ptr<grammar::JsonSyntax> json_syntax_;
  std::unique_ptr<grammar::JsonSyntax> raw_syntax_;
  grammar::SchemaBudget schema_budget_;
};

}  // namespace stoker
