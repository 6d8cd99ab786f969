// Routes that tell about the model and do not run it.

#include <array>
#include <ctime>

#include <fmt/chrono.h>

#include "generate/prompt.h"
#include "generate/token_limits.h"
#include "server/json/writer.h"
#include "server/openai/request.h"
#include "server/openai/routes.h"
#include "server/unsupported_fields.h"

namespace stoker::api::openai {
namespace {

constexpr size_t kMaxDetokenizedBytes = 32 * kMiB;

const int64_t kStartTime = std::time(nullptr);

// llama-server's form of the request, which adds no BOS unless it is asked to.
std::vector<TokenId> tokens_of_content(const Field& body, const Tokenizer& tokenizer) {
  using enum Tokenizer::Framing;
  constexpr std::array kUnsupported{
      UnsupportedField{"with_pieces", is_set, "Set 'return_token_strs' instead"},
      UnsupportedField{"parse_special", is_false}};
  refuse_unsupported(body, kUnsupported);
  refuse_if_too_long_to_count(body["content"].text(), {}, "content", tokenizer);
  return tokenizer.encode(body["content"].text(),
                          body["add_special"].boolean_or(false) ? kAddSpecialTokens : kBare);
}

std::vector<TokenId> tokens_of(const Field& body, const ServedModel& model) {
  if (body["messages"]) return encode_conversation(read_conversation(body), model);
  if (body["content"] && !body["prompt"]) return tokens_of_content(body, model.tokenizer());
  refuse_if_too_long_to_count(body["prompt"].text(), {}, "prompt", model.tokenizer());
  return model.tokenizer().encode(body["prompt"].text(), read_framing(body));
}

}  // namespace

Outcome apply_template(const Field& body, const ServedModel& model) {
  const std::string prompt = text_of_conversation(read_conversation(body), model);
  return json_object([&](JsonWriter& json) { json.field("prompt", prompt); });
}

Outcome tokenize(const Field& body, const ServedModel& model) {
  const std::vector<TokenId> tokens = tokens_of(body, model);
  return json_object([&](JsonWriter& json) {
    json.field("count", tokens.size()).field("max_model_len", model.context_length()).field("tokens", tokens);
    if (!body["return_token_strs"].boolean_or(false)) return;
    json.key("token_strs").begin_list();
    for (const TokenId token : tokens) json.value(model.tokenizer().bytes(token));
    json.end_list();
  });
}

Outcome detokenize(const Field& body, const ServedModel& model) {
  const std::vector<TokenId> tokens = body["tokens"].tokens(model.spec.vocab_size);
  size_t bytes = 0;
  for (const TokenId token : tokens) bytes += model.tokenizer().bytes(token).size();
  if (bytes > kMaxDetokenizedBytes) {
    body["tokens"].refuse(fmt::format("stands for more than {} of text", format_size(kMaxDetokenizedBytes)));
  }
  const std::string text = decode(model.tokenizer(), tokens, {.keep_control_tokens = true});
  // vLLM's clients read the first name, and llama-server's the second.
  return json_object([&](JsonWriter& json) { json.field("prompt", text).field("content", text); });
}

std::string describe_model(const ModelStatus& model) {
  return json_object([&](JsonWriter& json) {
    json.field("id", model.name).field("object", "model").field("created", kStartTime);
    json.field("owned_by", "stoker").field("max_model_len", model.context_length);
    // Anthropic's clients ask the same route, and need these.
    json.field("type", "model").field("display_name", model.name).field("lifecycle", "active");
    json.field("created_at", fmt::format("{:%FT%TZ}", fmt::gmtime(kStartTime)));
    json.field("max_input_tokens", model.context_length).field("generates_text", model.generates_text);
  });
}

std::string list_models(const ModelSet& models) {
  std::vector<ModelStatus> listed;
  for (int index = 0; index < models.size(); ++index) {
    if (models.spec(index) != nullptr) listed.push_back(models.status(index));
  }
  return json_object([&](JsonWriter& json) {
    json.field("object", "list").key("data").begin_list();
    for (const ModelStatus& model : listed) json.raw(describe_model(model));
    json.end_list();
    json.field("has_more", false).field("first_id", listed.front().name).field("last_id", listed.back().name);
  });
}

}  // namespace stoker::api::openai
