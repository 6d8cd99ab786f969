#pragma once

#include <functional>
#include <memory>
#include <string>
#include <variant>

#include "net/http_client.h"

namespace stoker {

// Thousands of requests at once on the calling thread, each on a connection of its own. A poll costs time
// for the streams that have news, not for all that are open. Connections are kept for later requests.
class StreamClient {
 public:
  // The reply, or why none came: a network failure, or the message of an Error from the sink.
  using Outcome = std::variant<ClientResponse, std::string>;

  StreamClient();  // Raises the process's limit on open files as far as it may.
  ~StreamClient();

  // Both callbacks run inside `poll`. A stream that stays wholly silent is never woken, so deadlines are
  // the caller's to keep, with `cancel_all`.
  void start(ClientRequest request, BodySink sink, std::function<void(Outcome)> on_end);

  // Handles what has arrived, waiting at most `patience` for the first news. A signal ends the wait.
  void poll(Seconds patience);

  void cancel_all();  // Without calling `on_end`.

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stoker
