#pragma once

#include <string>
#include <vector>

#include "generate/client.h"
#include "generate/conversation.h"
#include "generate/job.h"

// From a conversation to its tokens. All functions throw RequestError.
namespace stoker {

std::string text_of_conversation(const Conversation& conversation, const ServedModel& model);
std::vector<TokenId> encode_conversation(const Conversation& conversation, const ServedModel& model);

// Makes the conversation the job's prompt, and holds the replies to its demands. The job's other settings
// must be in place.
void add_conversation(Job& job, const Conversation& conversation, const ServedModel& model,
                      const Client& client = {});

// For a job of raw prompts: each reply must be JSON under the schema, which the request has in `field`.
void demand_json(Job& job, const nlohmann::ordered_json& schema, const std::string& field,
                 const ModelText& text);

}  // namespace stoker
