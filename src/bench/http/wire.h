#pragma once

#include <string>
#include <string_view>

#include "bench/sample.h"
#include "net/event_stream_parser.h"
#include "net/http_client.h"

// OpenAI's streamed completions and chat completions, as a client writes and reads them.
namespace stoker::bench {

std::string_view route_for(const Request& request);
std::string request_body(const Request& request, const std::string& model);

// "HTTP 400: " and the message in the body.
std::string describe_refusal(const ClientResponse& response);

// Fills in a sample from the body of a 2xx reply.
class ReplyReader {
 public:
  explicit ReplyReader(Sample sample) : sample_(std::move(sample)) {}

  // Whether the piece brought text. Throws Error if it holds nonsense or the server's own error.
  bool feed(std::string_view piece, Seconds now);

  // `failure` is why the transfer broke, or empty. A stream that merely stops has failed too.
  Sample finish(std::string failure, Seconds now) &&;

 private:
  void take_event(std::string_view data, Seconds now);

  Sample sample_;
  EventStreamParser parser_;
  bool saw_choice_ = false;
  bool saw_done_ = false;
};

}  // namespace stoker::bench
