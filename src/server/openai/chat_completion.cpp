#include "server/openai/encoder.h"
#include "server/openai/request.h"
#include "server/openai/routes.h"

namespace stoker::api::openai {
namespace {

class ChatEncoder final : public Encoder {
 public:
  ChatEncoder(const Field& body, std::shared_ptr<const Job> job, const ServedModel& model)
      : Encoder({"chatcmpl-", "chat.completion", "chat.completion.chunk", /*has_one_prompt=*/true}, body,
                std::move(job), model) {}

 private:
  void write_content(JsonWriter& json, const ChoiceDelta& delta, Part part) const override {
    json.key(part == Part::kWhole ? "message" : "delta").begin_object();
    if (part != Part::kLaterChunk) json.field("role", "assistant");
    if (part != Part::kLaterChunk || !delta.text.empty()) json.field("content", delta.text);
    json.end_object();
  }

  void write_logprobs(JsonWriter& json, std::span<const ReplyToken> tokens) const override {
    json.begin_object().key("content").begin_list();
    for (const ReplyToken& token : tokens) {
      write_token(json.begin_object(), {token.scored.token, token.scored.logprob});
      json.key("top_logprobs").begin_list();
      for (const TokenLogprob& alternative : token.scored.top)
        write_token(json.begin_object(), alternative).end_object();
      json.end_list().end_object();
    }
    json.end_list().end_object();
  }

  JsonWriter& write_token(JsonWriter& json, const TokenLogprob& scored) const {
    json.field("token", spell(scored.token))
        .field("logprob", finite(scored.logprob))
        .key("bytes")
        .begin_list();
    for (const char byte : tokenizer().bytes(scored.token)) json.value(static_cast<uint8_t>(byte));
    return json.end_list();
  }
};

std::optional<int> read_logprobs(const Field& body) {
  const Field alternatives = body["top_logprobs"];
  if (body["logprobs"].boolean_or(false)) return alternatives.integer_or(0, 0, kMaxTopLogprobs);
  if (alternatives.is_set()) alternatives.refuse("needs 'logprobs' to be true");
  return std::nullopt;
}

}  // namespace

Outcome chat_completion(const Field& body, const ServedModel& model) {
  const Field max_tokens = body[body["max_completion_tokens"] ? "max_completion_tokens" : "max_tokens"];
  auto job =
      std::make_shared<Job>(read_shared_fields(body, max_tokens.integer_or(kNoLimit, 0, kNoLimit), model));
  job->settings.logprobs = read_logprobs(body);
  add_conversation(*job, read_conversation(body), body["messages"], model);
  return Order{job, std::make_unique<ChatEncoder>(body, job, model), body["stream"].boolean_or(false)};
}

}  // namespace stoker::api::openai
