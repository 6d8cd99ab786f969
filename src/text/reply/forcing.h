#pragma once

#include <optional>

#include "text/grammar/grammar.h"
#include "text/reply/syntax.h"

namespace stoker {

// The grammar that holds a reply to its demands: thinking, where the syntax allows it, and then forced calls,
// or JSON under the answer's schema, or either one if tools are on offer too. Nothing if the reply is free.
// `demands` are those that `syntax` was made from. Throws Error, which is the request's fault, for a schema
// that cannot be enforced.
std::optional<Grammar> reply_grammar(const ReplySyntax& syntax, const ReplyDemands& demands,
                                     const Tokenizer& tokenizer);

}  // namespace stoker
