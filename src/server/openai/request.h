#pragma once

#include "server/conversation.h"

namespace stoker::api::openai {

// The fields that completions and chats share. `max_tokens` limits the reply.
Job read_shared_fields(const Field& body, int max_tokens, const ServedModel& model);

Tokenizer::Framing read_framing(const Field& body, bool adds_by_default);

Conversation read_conversation(const Field& body);

}  // namespace stoker::api::openai
