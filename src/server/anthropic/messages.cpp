#include <utility>

#include <fmt/core.h>

#include "generate/prompt.h"
#include "server/anthropic/request.h"
#include "server/anthropic/routes.h"
#include "server/job_fields.h"
#include "server/json/writer.h"
#include "server/signature.h"

namespace stoker::api::anthropic {
namespace {

using enum ReplyPiece::Kind;

const char* error_type_for(int status) {
  switch (status) {
    case 401: return "authentication_error";
    case 403: return "permission_error";
    case 404: return "not_found_error";
    case 413: return "request_too_large";
    case 503: return "overloaded_error";
    default: return status >= 500 ? "api_error" : "invalid_request_error";
  }
}

// Each event's data repeats its name.
void write_typed_event(std::string& out, const char* type, std::invocable<JsonWriter&> auto write_fields) {
  write_event(out, type, [&](JsonWriter& json) { write_fields(json.field("type", type)); });
}

// Unlike OpenAI's, these input tokens leave out the cached ones.
void write_usage(JsonWriter& json, const Usage& usage) {
  json.key("usage").begin_object().field("input_tokens", usage.prompt_tokens - usage.cached_tokens);
  json.field("cache_creation_input_tokens", 0).field("cache_read_input_tokens", usage.cached_tokens);
  json.field("output_tokens", usage.output_tokens).key("output_tokens_details").begin_object();
  json.field("thinking_tokens", usage.reasoning_tokens).end_object().end_object();
}

void write_text_block(JsonWriter& json, ReplyPiece::Kind kind, std::string_view text,
                      std::string_view signature) {
  const char* type = kind == kReasoning ? "thinking" : "text";
  json.begin_object().field("type", type).field(type, text);
  if (kind == kReasoning) json.field("signature", signature);
  json.end_object();
}

void write_call_block(JsonWriter& json, const ReplyPiece& start, std::string_view input) {
  json.begin_object().field("type", "tool_use").field("id", make_call_id("toolu_", start));
  json.field("name", start.text).key("input").raw(input).end_object();
}

// Clients run a `tool_use` block whatever the stop reason, and its input must be an object. So a broken call
// is text. Only one that the limit has cut is an empty block, which is how Anthropic asks for a higher limit.
void write_call(JsonWriter& json, std::span<const ReplyPiece> rest, bool was_cut) {
  const bool has_arguments = rest.size() > 1 && rest[1].kind == kCallArguments;
  const std::string_view arguments = has_arguments ? std::string_view(rest[1].text) : "";
  const std::span<const ReplyPiece> after = rest.subspan(has_arguments ? 2 : 1);
  if (!after.empty() && after[0].kind == kCallEnd) return write_call_block(json, rest[0], arguments);
  if (after.empty() && was_cut) return write_call_block(json, rest[0], "{}");
  write_text_block(json, kContent, fmt::format("[A broken call of {}: {}]", rest[0].text, arguments), "");
}

void write_blocks(JsonWriter& json, const ChoiceDelta& reply, bool omits_thinking) {
  const std::span<const ReplyPiece> pieces = reply.pieces;
  for (size_t at = 0; at < pieces.size(); ++at) {
    const ReplyPiece& piece = pieces[at];
    if (piece.kind == kReasoning && omits_thinking) {
      write_text_block(json, piece.kind, "", make_signature(piece.text));
    } else if (piece.kind == kReasoning || piece.kind == kContent) {
      write_text_block(json, piece.kind, piece.text, make_signature(""));
    } else if (piece.kind == kCallStart) {
      write_call(json, pieces.subspan(at), reply.ending == Ending::kLength);
    }
  }
}

class MessageEncoder final : public ReplyEncoder {
 public:
  MessageEncoder(const Field& body, const Job& job, const ServedModel& model)
      : model_name_(model.name),
        id_(make_id("msg_")),
        max_tokens_(job.settings.max_tokens),
        omits_thinking_(omits_thinking(body)) {}

  std::string whole(std::span<const ChoiceDelta> choices, const Usage& usage) const override {
    return json_object([&](JsonWriter& json) { write_message(json, choices[0], usage); });
  }

  // How much of the prompt is cached is not known yet. The last event corrects the counts.
  void begin_stream(const Usage& usage, std::string& out) override {
    write_typed_event(out, "message_start", [&](JsonWriter& json) {
      write_message(json.key("message").begin_object(), {}, usage);
      json.end_object();
    });
  }

  void stream(int /*choice*/, const ChoiceDelta& delta, const Usage& /*usage*/, std::string& out) override {
    for (const ReplyPiece& piece : delta.pieces) {
      if (piece.kind == kCallEnd) {
        close_block(out);
      } else if (piece.kind == kCallArguments) {
        write_delta(out, "input_json_delta", "partial_json", piece.text);
      } else {
        if (piece.kind == kCallStart || open_block_ != piece.kind) open_block(piece, out);
        if (piece.kind == kReasoning) add_thinking(piece.text, out);
        if (piece.kind == kContent) write_delta(out, "text_delta", "text", piece.text);
      }
    }
    if (delta.ending) last_ = delta;
  }

  void end_stream(const Usage& usage, std::string& out) override {
    close_block(out);
    write_typed_event(out, "message_delta", [&](JsonWriter& json) {
      write_stop(json.key("delta").begin_object(), last_, usage);
      write_usage(json.end_object(), usage);
      write_load_stage(json);
    });
    write_typed_event(out, "message_stop", [](JsonWriter&) {});
  }

  void fail_stream(const ApiError& error, std::string& out) override {
    out.append("event: error\ndata: ").append(encode_error(error)).append("\n\n");
  }

  Ping ping() const override { return {Seconds(2), "event: ping\ndata: {\"type\":\"ping\"}\n\n"}; }

 private:
  void write_message(JsonWriter& json, const ChoiceDelta& reply, const Usage& usage) const {
    json.field("id", id_).field("type", "message").field("role", "assistant").field("model", model_name_);
    write_blocks(json.key("content").begin_list(), reply, omits_thinking_);
    write_stop(json.end_list(), reply, usage);
    write_usage(json, usage);
    write_load_stage(json);
  }

  void write_stop(JsonWriter& json, const ChoiceDelta& reply, const Usage& usage) const {
    json.field("stop_reason", reply.ending ? stop_reason(*reply.ending, usage) : nullptr)
        .key("stop_sequence");
    reply.ending == Ending::kStopString ? json.value(reply.stop_string) : json.value(nullptr);
  }

  const char* stop_reason(Ending ending, const Usage& usage) const {
    if (ending == Ending::kToolCalls) return "tool_use";
    if (ending == Ending::kStopString) return "stop_sequence";
    if (ending == Ending::kEndOfText) return "end_turn";
    return usage.output_tokens < max_tokens_ ? "model_context_window_exceeded" : "max_tokens";
  }

  void open_block(const ReplyPiece& first, std::string& out) {
    close_block(out);
    open_block_ = first.kind;
    write_typed_event(out, "content_block_start", [&](JsonWriter& json) {
      json.field("index", block_index_).key("content_block");
      first.kind == kCallStart ? write_call_block(json, first, "{}")
                               : write_text_block(json, first.kind, "", "");
    });
  }

  void write_delta(std::string& out, const char* type, const char* key, std::string_view text) const {
    write_typed_event(out, "content_block_delta", [&](JsonWriter& json) {
      json.field("index", block_index_).key("delta").begin_object();
      json.field("type", type).field(key, text).end_object();
    });
  }

  void add_thinking(std::string_view text, std::string& out) {
    if (!omits_thinking_) return write_delta(out, "thinking_delta", "thinking", text);
    omitted_thinking_ += text;
  }

  void close_block(std::string& out) {
    if (!open_block_) return;
    if (open_block_ == kReasoning) {
      write_delta(out, "signature_delta", "signature", make_signature(std::exchange(omitted_thinking_, {})));
    }
    write_typed_event(out, "content_block_stop",
                      [&](JsonWriter& json) { json.field("index", block_index_); });
    open_block_.reset();
    ++block_index_;
  }

  const std::string& model_name_;
  const std::string id_;
  const int max_tokens_;
  const bool omits_thinking_;
  std::string omitted_thinking_;  // Of the open block.
  std::optional<ReplyPiece::Kind> open_block_;
  int block_index_ = 0;
  ChoiceDelta last_;
};

}  // namespace

Outcome messages(const Field& body, const ServedModel& model, const Client& client) {
  auto job = std::make_shared<Job>(read_job(body, model));
  job->settings.max_tokens = body["max_tokens"].integer(0, kNoLimit);
  if (const Field stop = body["stop_sequences"]) job->stop_strings = read_stop_strings(stop);
  add_conversation(*job, read_conversation(body), model, client);
  return Order{job, std::make_unique<MessageEncoder>(body, *job, model), body["stream"].boolean_or(false)};
}

Outcome count_tokens(const Field& body, const ServedModel& model) {
  const size_t count = encode_conversation(read_conversation(body), model).size();
  return json_object([&](JsonWriter& json) { json.field("input_tokens", count); });
}

std::string encode_error(const ApiError& error) {
  return json_object([&](JsonWriter& json) {
    json.field("type", "error").key("error").begin_object();
    json.field("type", error_type_for(error.status)).field("message", error.what()).end_object();
  });
}

}  // namespace stoker::api::anthropic
