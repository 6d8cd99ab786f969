#include "generate/prompt.h"
#include "server/openai/encoder.h"
#include "server/openai/request.h"
#include "server/openai/routes.h"

namespace stoker::api::openai {
namespace {

// What a delta holds of one tool call.
struct CallStretch {
  int index;
  const ReplyPiece* start = nullptr;  // Null if it started earlier.
  std::string_view arguments;
};

std::vector<CallStretch> list_calls(std::span<const ReplyPiece> pieces, int earlier_calls) {
  std::vector<CallStretch> calls;
  for (const ReplyPiece& piece : pieces) {
    if (piece.kind == ReplyPiece::Kind::kCallStart) calls.push_back({earlier_calls++, &piece});
    if (piece.kind != ReplyPiece::Kind::kCallArguments) continue;
    if (calls.empty()) calls.push_back({earlier_calls - 1});
    calls.back().arguments = piece.text;
  }
  return calls;
}

class ChatEncoder final : public Encoder {
 public:
  ChatEncoder(const Field& body, std::shared_ptr<const Job> job, const ServedModel& model)
      : Encoder({"chatcmpl-", "chat.completion", "chat.completion.chunk", /*has_one_prompt=*/true}, body,
                std::move(job), model) {}

 private:
  void write_content(JsonWriter& json, const ChoiceDelta& delta, Part part,
                     int earlier_calls) const override {
    json.key(part == Part::kWhole ? "message" : "delta").begin_object();
    if (part != Part::kLaterChunk) json.field("role", "assistant");
    const std::string content = delta.text();
    const std::string reasoning = delta.text(ReplyPiece::Kind::kReasoning);
    const std::vector<CallStretch> calls = list_calls(delta.pieces, earlier_calls);
    if (!content.empty()) {
      json.field("content", content);
    } else if (part != Part::kLaterChunk) {
      json.field("content", calls.empty() && reasoning.empty() ? "" : nullptr);
    }
    // vLLM's clients read the first name, and llama.cpp's and DeepSeek's the second.
    if (!reasoning.empty()) json.field("reasoning", reasoning).field("reasoning_content", reasoning);
    if (!calls.empty()) {
      json.key("tool_calls").begin_list();
      for (const CallStretch& call : calls) write_call(json, call, part);
      json.end_list();
    }
    json.end_object();
  }

  static void write_call(JsonWriter& json, const CallStretch& call, Part part) {
    json.begin_object();
    if (part != Part::kWhole) json.field("index", call.index);
    if (call.start) json.field("id", make_call_id("call_", *call.start)).field("type", "function");
    json.key("function").begin_object();
    if (call.start) json.field("name", call.start->text);
    json.field("arguments", call.arguments).end_object().end_object();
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

void read_logprobs(const Field& body, std::optional<int>& logprobs) {
  const Field alternatives = body["top_logprobs"];
  if (body["logprobs"].boolean_or(false)) {
    logprobs = alternatives.integer_or(logprobs.value_or(0), 0, kMaxTopLogprobs);
  } else if (alternatives.is_set()) {
    alternatives.refuse("needs 'logprobs' to be true");
  }
}

}  // namespace

Outcome chat_completion(const Field& body, const ServedModel& model, const Client& client) {
  if (body["echo"].is_set()) body["echo"].refuse("works only on /v1/completions");
  auto job = std::make_shared<Job>(read_shared_fields(body, kNoLimit, model));
  read_logprobs(body, job->settings.logprobs);
  add_conversation(*job, read_conversation(body), model, client);
  return Order{job, std::make_unique<ChatEncoder>(body, job, model), body["stream"].boolean_or(false)};
}

}  // namespace stoker::api::openai
