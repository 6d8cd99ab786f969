#pragma once

#include <memory>
#include <vector>

#include "base/worker_pool.h"
#include "server/metrics.h"
#include "server/open_request.h"

namespace stoker::api {

// What generations share. All of it outlives them.
struct GenerationContext {
  const ServedModel& model;
  HttpServer& server;
  Metrics& metrics;
  WorkerPool& workers;
};

// One order on its way through the engine and back to its client. It is made and submitted on a worker
// thread, and lives on the HTTP server's from then on, for as long as the engine or the client holds it.
class Generation : public std::enable_shared_from_this<Generation> {
 public:
  // Throws ApiError if the engine does not take all choices; none then runs.
  static void start(Order order, std::shared_ptr<OpenRequest> request, const GenerationContext& context);

  Generation(Order order, std::shared_ptr<OpenRequest> request, const GenerationContext& context);

 private:
  using Clock = OpenRequest::Clock;

  struct Choice {
    ChoiceDecoder decoder;
    RequestId id = 0;
    bool is_open = true;
    int generated_tokens = 0;
    Clock::time_point first_token, last_token;
  };

  struct Progress {
    int choice;
    GenerationEvent event;
  };

  void submit();
  void begin();
  void receive(Progress progress);
  void advance(int index, GenerationEvent event);
  void count_token(Choice& choice);
  void close_choice(int index, std::string_view reason);
  void close_all(std::string_view reason);
  void deliver(int index, ChoiceDelta delta);
  void send_whole();
  void fail(const ApiError& error);

  Order order_;
  std::shared_ptr<OpenRequest> request_;
  GenerationContext context_;
  std::vector<Choice> choices_;
  std::vector<ChoiceDelta> replies_;  // If the order does not stream.
  std::vector<Progress> early_;       // What overtook `begin`.
  bool has_begun_ = false;
  int open_choices_;
  Usage usage_;
  std::string events_;
};

}  // namespace stoker::api
