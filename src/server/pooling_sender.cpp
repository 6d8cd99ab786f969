#include "server/pooling_sender.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "server/request_memory.h"

namespace stoker::api {
namespace {

// The reply to a request that holds so little, such as one query, is written in less time than a worker needs
// to wake up and hand it back.
constexpr int64_t kMostBytesAnsweredAtOnce = 128 * kKiB;

// Lives for as long as the engine or the client holds it. The engine's thread fills in the results, and hands
// them over with its last event.
class PoolingSender : public std::enable_shared_from_this<PoolingSender> {
 public:
  PoolingSender(PoolingOrder order, std::shared_ptr<OpenRequest> request, const SenderContext& context)
      : order_(std::move(order)),
        request_(std::move(request)),
        context_(context),
        memory_(request_->memory),
        hidden_(order_.inputs.size()),
        unfinished_(order_.inputs.size()) {
    charge_memory(memory_, memory_for_pooling(order_, *context.model.spec.pooler));
  }

  void submit() {
    try {
      for (size_t index = 0; index < order_.inputs.size(); ++index) submit(index);
    } catch (...) {
      cancel();
      throw;
    }
    context_.server.post([self = shared_from_this()] {
      if (self->request_->client_left) return self->cancel();
      if (!self->has_ended_) self->request_->exchange->on_client_left([self] { self->abort(); });
    });
  }

 private:
  void submit(size_t index) {
    GenerationRequest request = pooling_request(order_.inputs[index], *context_.model.spec.pooler);
    request.cache_salt = order_.cache_salt;
    request.tenant = request_->tenant;
    if (index > 0) request.group = ids_.front();
    const Submission submission = context_.model.engine->submit(
        std::move(request),
        [self = shared_from_this(), index](const GenerationEvent& event) { self->receive(index, event); });
    if (submission.refusal)
      throw RequestError(RequestError::Cause::kUnavailable, "The server is stopping, or its queue is full.");
    ids_.push_back(submission.id);
  }

  void cancel() const {
    for (const RequestId id : ids_) context_.model.engine->cancel(id);
  }

  // The engine's last events follow, and end the request.
  void abort() const {
    request_->client_left = true;
    request_->place.release();
    cancel();
  }

  // On the engine's thread.
  void receive(size_t index, const GenerationEvent& event) {
    hidden_[index].insert(hidden_[index].end(), event.hidden.begin(), event.hidden.end());
    if (!event.finish) return;
    if (event.finish == FinishReason::kError) {
      failure_.emplace(500, event.error);
    } else if (event.finish != FinishReason::kLength) {
      failure_.emplace(503, "The server is stopping.");
    }
    if (--unfinished_ == 0) context_.server.post([self = shared_from_this()] { self->end(); });
  }

  void end() {
    has_ended_ = true;
    const std::string_view reason = request_->client_left ? "abort" : failure_ ? "error" : "stop";
    const Seconds total_time = OpenRequest::Clock::now() - request_->arrival;
    size_t tokens = 0;
    for (const PoolingInput& input : order_.inputs) {
      context_.metrics.count({.reason = reason,
                              .prompt_tokens = static_cast<int>(input.tokens.size()),
                              .total_time = total_time});
      tokens += input.tokens.size();
    }
    if (request_->client_left) return;
    request_->exchange->request_log().add("inputs={} prompt_tokens={}", order_.inputs.size(), tokens);
    if (failure_) return request_->refuse(*failure_);
    if (memory_.size() <= kMostBytesAnsweredAtOnce) return respond(encode());
    context_.workers.run(memory_.size(), request_->tenant, [self = shared_from_this()] {
      self->context_.server.post(
          [self, response = self->encode()]() mutable { self->respond(std::move(response)); });
    });
  }

  void respond(HttpResponse response) {
    memory_.release();  // The connection counts the response from here on.
    request_->respond(std::move(response));
  }

  HttpResponse encode() try {
    std::vector<HiddenNumbers> hidden = std::move(hidden_);
    for (const HiddenNumbers& numbers : hidden) {
      if (std::ranges::all_of(numbers, [](float number) { return std::isfinite(number); })) continue;
      fail("The model's output holds a NaN or an infinity. Its weights may be corrupt.");
    }
    return json_response(order_.encode(order_.inputs, hidden));
  } catch (const std::exception& error) {
    return error_response(ApiError(500, error.what()), request_->encode_error);
  }

  PoolingOrder order_;
  std::shared_ptr<OpenRequest> request_;
  SenderContext context_;
  Quota::Lease memory_;
  std::vector<RequestId> ids_;  // Complete before the server's thread reads it.
  std::vector<HiddenNumbers> hidden_;
  size_t unfinished_;
  std::optional<ApiError> failure_;
  bool has_ended_ = false;  // For the server's thread.
};

}  // namespace

void start_pooling(PoolingOrder order, std::shared_ptr<OpenRequest> request, const SenderContext& context) {
  std::make_shared<PoolingSender>(std::move(order), std::move(request), context)->submit();
}

}  // namespace stoker::api
