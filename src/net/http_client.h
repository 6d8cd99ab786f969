#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/units.h"

// A blocking client for http and https. Safe from any thread. Certificates are checked against
// CURL_CA_BUNDLE or SSL_CERT_FILE where one is set, and the usual proxy variables apply.
namespace stoker {

using HeaderList = std::vector<std::pair<std::string, std::string>>;

struct ClientRequest {
  std::string method = "GET";
  std::string url;
  HeaderList headers;
  std::string body;
  uint64_t range_start = 0;  // Asks for the body from this byte on. The reply is 206 if the server obeys.
  std::optional<uint64_t> range_end;  // And only up to, not including, this one.
  bool follow_redirects = false;
  Seconds connect_timeout{10};
  Seconds stall_timeout{30};            // The longest time without a byte from the server.
  uint64_t max_body_bytes = 64 * kMiB;  // For a body that is kept in the response.
  std::function<bool()> cancelled;      // Asked about once a second; true ends the request.
};

struct ClientResponse {
  int status = 0;
  HeaderList headers;  // Names in lower case.
  std::string body;

  bool ok() const { return status >= 200 && status < 300; }
  std::optional<std::string> header(std::string_view lower_case_name) const;
};

// No whole reply came. An HTTP status, whatever it is, is a reply.
class NetworkError : public Error {
 public:
  using Error::Error;
};

// Takes the next piece of a 2xx body. The response holds the status and the headers.
using BodySink = std::function<void(const ClientResponse&, std::string_view piece)>;

// With a sink, a 2xx body goes to it, without a size limit; any other body is kept in the response.
// Throws NetworkError, or whatever the sink throws.
ClientResponse send_request(const ClientRequest& request, const BodySink& sink = {});

// The absolute URL that a Location header means in a reply from `base`. Throws Error.
std::string resolve_url(const std::string& base, const std::string& location);

// Whether scheme, host and port are all equal. Throws Error.
bool same_origin(const std::string& first_url, const std::string& second_url);

// The URL without user name, password, query and fragment, any of which may hold a secret. Throws Error.
std::string printable_url(const std::string& url);

}  // namespace stoker
