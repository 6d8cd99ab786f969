#pragma once

#include <string>

#include "generate/client.h"
#include "generate/model_set.h"
#include "server/wire.h"

// OpenAI's API, with the routes and fields that vLLM and llama-server add to it.
namespace stoker::api::openai {

Outcome completion(const Field& body, const ServedModel& model);
Outcome chat_completion(const Field& body, const ServedModel& model, const Client& client);
Outcome apply_template(const Field& body, const ServedModel& model);
Outcome tokenize(const Field& body, const ServedModel& model);
Outcome detokenize(const Field& body, const ServedModel& model);

std::string list_models(const ModelSet& models);
std::string describe_model(const ModelStatus& model);

std::string encode_error(const ApiError& error);

}  // namespace stoker::api::openai
