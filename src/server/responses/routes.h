#pragma once

#include <string>
#include <string_view>

#include "generate/client.h"
#include "server/responses/store.h"
#include "server/wire.h"

// OpenAI's Responses API. Its errors are those of openai::encode_error. The store must outlive the reply.
namespace stoker::api::responses {

Outcome create(const Field& body, const ServedModel& model, ResponseStore& store, const Client& client);
Outcome count_input_tokens(const Field& body, const ServedModel& model, ResponseStore& store);

// Both throw ApiError for a response that is not kept.
std::string retrieve(std::string_view id, const ResponseStore& store);
std::string remove(std::string_view id, ResponseStore& store);

}  // namespace stoker::api::responses
