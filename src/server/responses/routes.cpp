#include "server/responses/routes.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <utility>

#include "generate/prompt.h"
#include "server/openai/request.h"
#include "server/responses/ids.h"
#include "server/responses/output.h"
#include "server/responses/request.h"

namespace stoker::api::responses {
namespace {

struct Echoed {
  std::string_view key;
  std::string_view if_absent;  // JSON.
};

// A response repeats these fields of its request.
constexpr auto kEchoedFields = std::to_array<Echoed>({{"instructions", "null"},
                                                      {"max_output_tokens", "null"},
                                                      {"metadata", "{}"},
                                                      {"parallel_tool_calls", "true"},
                                                      {"previous_response_id", "null"},
                                                      {"reasoning", "null"},
                                                      {"store", "true"},
                                                      {"text", R"({"format":{"type":"text"}})"},
                                                      {"tool_choice", R"("auto")"},
                                                      {"tools", "[]"},
                                                      {"truncation", R"("disabled")"}});

OutputOptions read_output_options(const Field& body, DeclaredTools tools) {
  const auto is_encrypted = [](const Field& each) { return each.text() == "reasoning.encrypted_content"; };
  const Field reasoning = body["reasoning"];
  return {.response_id = make_id(kResponsePrefix),
          .tools = std::move(tools),
          .as_summary = reasoning["summary"].text_or(reasoning["generate_summary"].text_or("none")) != "none",
          .with_encrypted = std::ranges::any_of(body["include"].items(), is_encrypted)};
}

void write_response_usage(JsonWriter& json, const Usage& usage) {
  json.begin_object().field("input_tokens", usage.prompt_tokens).key("input_tokens_details").begin_object();
  json.field("cached_tokens", usage.cached_tokens).field("cache_write_tokens", 0).end_object();
  json.field("output_tokens", usage.output_tokens).key("output_tokens_details").begin_object();
  json.field("reasoning_tokens", usage.reasoning_tokens).end_object();
  json.field("total_tokens", usage.prompt_tokens + usage.output_tokens).end_object();
}

class ResponseEncoder final : public ReplyEncoder {
 public:
  ResponseEncoder(const Field& body, Request request, const Job& job, const ServedModel& model,
                  ResponseStore& store)
      : model_name_(model.name),
        sampling_(job.settings.sampling),
        options_(read_output_options(body, std::move(request.tools))),
        store_(body["store"].boolean_or(true) ? &store : nullptr),
        record_(store_ ? std::move(request.record) : StoredResponse{}) {
    for (const auto& [key, if_absent] : kEchoedFields) {
      echoed_.emplace_back(key, body[key] ? body[key].json().dump() : std::string(if_absent));
    }
  }

  std::string whole(std::span<const ChoiceDelta> choices, const Usage& usage) const override {
    EventLog unheard(/*is_on=*/false);
    Output output(options_, unheard);
    for (const ReplyPiece& piece : choices[0].pieces) output.add(piece);
    return conclude(output, choices[0].ending == Ending::kLength, usage);
  }

  void begin_stream(const Usage& /*usage*/, std::string& out) override {
    const std::string response = describe(output_, {.status = "in_progress"});
    announce("response.created", response, out);
    announce("response.in_progress", response, out);
  }

  void stream(int /*choice*/, const ChoiceDelta& delta, const Usage& /*usage*/, std::string& out) override {
    for (const ReplyPiece& piece : delta.pieces) output_.add(piece);
    was_cut_ = delta.ending == Ending::kLength;
    events_.move_to(out);
  }

  void end_stream(const Usage& usage, std::string& out) override {
    const std::string response = conclude(output_, was_cut_, usage);
    announce(was_cut_ ? "response.incomplete" : "response.completed", response, out);
  }

  void fail_stream(const ApiError& error, std::string& out) override {
    announce("response.failed", describe(output_, {.status = "failed", .error = &error}), out);
  }

  Ping ping() const override { return {Seconds(30), ": ping\n\n"}; }

 private:
  struct Progress {
    std::string_view status;
    const Usage* usage = nullptr;
    const ApiError* error = nullptr;
  };

  // The response is stored before the client learns that it has ended, so the next request finds it.
  std::string conclude(Output& output, bool was_cut, const Usage& usage) const {
    output.finish(was_cut);
    std::string response =
        describe(output, {.status = was_cut ? "incomplete" : "completed", .usage = &usage});
    if (store_ != nullptr) {
      StoredResponse record = record_;
      record.id = options_.response_id;
      record.body = response;
      JsonWriter json(record.output);
      output.write_items(json);
      store_->add(std::move(record));
    }
    return response;
  }

  std::string describe(const Output& output, const Progress& progress) const {
    return json_object([&](JsonWriter& json) {
      json.field("id", options_.response_id).field("object", "response").field("created_at", created_);
      json.field("model", model_name_).field("status", progress.status);
      output.write_items(json.key("output"));
      json.key("incomplete_details")
          .raw(progress.status == "incomplete" ? R"({"reason":"max_output_tokens"})" : "null");
      if (progress.usage != nullptr) write_response_usage(json.key("usage"), *progress.usage);
      if (progress.error != nullptr) {
        json.key("error")
            .begin_object()
            .field("code", "server_error")
            .field("message", progress.error->what())
            .end_object();
      } else {
        json.field("error", nullptr);
      }
      json.field("temperature", sampling_.temperature).field("top_p", sampling_.top_p);
      for (const auto& [key, value] : echoed_) json.key(key).raw(value);
      write_load_stage(json);
    });
  }

  void announce(std::string_view type, const std::string& response, std::string& out) {
    events_.add(type, [&](JsonWriter& json) { json.key("response").raw(response); });
    events_.move_to(out);
  }

  const std::string& model_name_;
  const SamplingParams sampling_;
  const OutputOptions options_;
  ResponseStore* const store_;  // Null if the response is not to be kept.
  const StoredResponse record_;
  const std::time_t created_ = std::time(nullptr);
  std::vector<std::pair<std::string_view, std::string>> echoed_;

  // For a stream.
  EventLog events_{/*is_on=*/true};
  Output output_{options_, events_};
  bool was_cut_ = false;
};

Job read_response_job(const Field& body, const ServedModel& model) {
  Job job = openai::read_shared_fields(body, kNoLimit, model);
  if (job.samples > 1) body[body["n"] ? "n" : "n_cmpl"].refuse("must be 1, since a response has no choices");
  job.settings.max_tokens = body["max_output_tokens"].integer_or(job.settings.max_tokens, 0, kNoLimit);
  if (body["prompt_cache_options"]["prewarm"].boolean_or(false)) job.settings.max_tokens = 0;
  return job;
}

void add_truncated(Job& job, Conversation& conversation, const ServedModel& model, const Client& client) {
  while (true) {
    try {
      return add_conversation(job, conversation, model, client);
    } catch (const RequestError& error) {
      if (error.cause != RequestError::Cause::kPromptTooLong || !drop_older_turns(conversation.messages))
        throw;
    }
  }
}

[[noreturn]] void refuse_unknown_id(std::string_view id) {
  throw ApiError(404, fmt::format("Response with id '{:.80}' not found.", id));
}

}  // namespace

Outcome create(const Field& body, const ServedModel& model, ResponseStore& store, const Client& client) {
  auto job = std::make_shared<Job>(read_response_job(body, model));
  Request request = read_request(body, store);
  const Field truncation = body["truncation"];
  if (truncation && truncation.one_of({"auto", "disabled"}) == "auto") {
    add_truncated(*job, request.conversation, model, client);
  } else {
    add_conversation(*job, request.conversation, model, client);
  }
  return Order{job, std::make_unique<ResponseEncoder>(body, std::move(request), *job, model, store),
               body["stream"].boolean_or(false)};
}

Outcome count_input_tokens(const Field& body, const ServedModel& model, ResponseStore& store) {
  const size_t count = encode_conversation(read_request(body, store).conversation, model).size();
  return json_object(
      [&](JsonWriter& json) { json.field("object", "response.input_tokens").field("input_tokens", count); });
}

std::string retrieve(std::string_view id, const ResponseStore& store) {
  const ResponseStore::Entry response = store.find(id);
  if (!response) refuse_unknown_id(id);
  return response->body;
}

std::string remove(std::string_view id, ResponseStore& store) {
  if (!store.remove(id)) refuse_unknown_id(id);
  return json_object(
      [&](JsonWriter& json) { json.field("id", id).field("object", "response").field("deleted", true); });
}

}  // namespace stoker::api::responses
