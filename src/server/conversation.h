#pragma once

#include <vector>

#include "server/job.h"

namespace stoker::api {

// A chat request in OpenAI's terms, which other wire formats are translated into. Borrows the JSON.
struct Conversation {
  ChatInput input;
  Tokenizer::Framing framing = Tokenizer::Framing::kBare;
};

// Throws ApiError where the template refuses the conversation.
std::vector<TokenId> encode_conversation(const Conversation& conversation, const ModelText& text);

// Makes the conversation the job's prompt. `source` is the field to blame if it is too long.
void add_conversation(Job& job, const Conversation& conversation, const Field& source,
                      const ServedModel& model);

}  // namespace stoker::api
