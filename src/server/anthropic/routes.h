#pragma once

#include <string>

#include "generate/client.h"
#include "server/wire.h"

// Anthropic's Messages API.
namespace stoker::api::anthropic {

Outcome messages(const Field& body, const ServedModel& model, const Client& client);
Outcome count_tokens(const Field& body, const ServedModel& model);

std::string encode_error(const ApiError& error);

}  // namespace stoker::api::anthropic
