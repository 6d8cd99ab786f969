#include "cli/chat/backend.h"
#include "cli/chat/terminal.h"
#include "generate/conversation.h"
#include "net/event_stream_parser.h"
#include "tools/bench/http/discovery.h"
#include "tools/bench/http/wire.h"
#include "tools/bench/json_access.h"

namespace stoker::cli {
namespace {

constexpr Seconds kConnectTimeout{10};
constexpr Seconds kLongestSilence{3600};  // A long prompt on a CPU takes its time, and Ctrl-C ends the wait.

// Prints the events of a streamed chat completion.
class CompletionStream {
 public:
  explicit CompletionStream(ReplyPrinter& printer) : printer_(printer) {}

  void feed(std::string_view bytes) {
    parser_.feed(bytes, [this](std::string_view data) { take_event(data); });
  }

  bool is_finished() const { return is_finished_; }
  const ReplySummary& summary() const { return summary_; }

 private:
  void take_event(std::string_view data) {
    if (data.empty() || data == "[DONE]") return;
    const bench::Json event = bench::parse_or_discard(data);
    bench::require_completion_event(event, data);
    const bench::Json& choice = bench::first_element(bench::member(event, "choices"));
    const bench::Json& delta = bench::member(choice, "delta");
    const std::string_view thinking = bench::reasoning_in(delta);
    const std::string_view answer = bench::text_of(bench::member(delta, "content"));
    if (!thinking.empty() || !answer.empty()) printer_.note_token();
    printer_.add_thinking(thinking);
    printer_.add_answer(answer);

    const std::string_view reason = bench::text_of(bench::member(choice, "finish_reason"));
    is_finished_ |= !reason.empty() && reason != "abort" && reason != "error";
    summary_.is_cut |= reason == "length";
    summary_.is_partial |= event.contains("load_stage");
    const bench::Json& tokens = bench::member(bench::member(event, "usage"), "completion_tokens");
    summary_.tokens = bench::count_of(tokens).value_or(summary_.tokens);
  }

  ReplyPrinter& printer_;
  EventStreamParser parser_;
  ReplySummary summary_;
  bool is_finished_ = false;
};

const char* chat_role_name(Role role) {
  if (role == Role::kSystem) return "system";
  return role == Role::kUser ? "user" : "assistant";
}

// Here a message has its images first, each as a mark and a line break.
bench::Json wire_content(const Message& message) {
  if (message.attachments.empty()) return message.content;
  bench::Json parts = bench::Json::array();
  for (const Attachment& image : message.attachments)
    parts.push_back({{"type", "image_url"}, {"image_url", {{"url", *image.image}}}});
  parts.push_back({{"type", "text"},
                   {"text", message.content.substr(std::min(2 * parts.size(), message.content.size()))}});
  return parts;
}

class RemoteBackend final : public ChatBackend {
 public:
  RemoteBackend(bench::Endpoint endpoint, const std::string& model)
      : endpoint_(std::move(endpoint)),
        model_(bench::discover_facts(endpoint_, model, "as in `stoker chat NAME --url URL`").model) {}

  ReplySummary reply(const Conversation& conversation, const ChatSampling& sampling,
                     ReplyPrinter& printer) override {
    ClientRequest request = endpoint_.post("/v1/chat/completions", request_body(conversation, sampling));
    request.stall_timeout = kLongestSilence;
    request.cancelled = is_interrupted;
    CompletionStream stream(printer);
    try {
      const ClientResponse response =
          send_request(request, [&](const ClientResponse&, std::string_view bytes) { stream.feed(bytes); });
      if (!response.ok()) throw Error(bench::describe_refusal(response));
      if (!stream.is_finished()) fail("the stream ended before the reply was finished");
    } catch (const Error& error) {
      if (!is_interrupted()) fail("{}: {}", endpoint_.printable(), endpoint_.without_secrets(error.what()));
    }
    return stream.summary();
  }

 private:
  std::string request_body(const Conversation& conversation, const ChatSampling& sampling) const {
    bench::Json body = {{"model", model_}, {"stream", true}, {"stream_options", {{"include_usage", true}}}};
    for (const Message& message : conversation.messages)
      body["messages"].push_back(
          {{"role", chat_role_name(message.role)}, {"content", wire_content(message)}});
    if (sampling.temperature) body["temperature"] = *sampling.temperature;
    if (sampling.max_tokens) body["max_tokens"] = *sampling.max_tokens;
    if (sampling.seed) body["seed"] = *sampling.seed;
    return bench::dump_json(body);
  }

  bench::Endpoint endpoint_;
  std::string model_;
};

}  // namespace

std::unique_ptr<ChatBackend> make_remote_backend(const std::string& url, const std::string& api_key,
                                                 const std::string& model) {
  return std::make_unique<RemoteBackend>(bench::Endpoint(url, api_key, kConnectTimeout), model);
}

}  // namespace stoker::cli
