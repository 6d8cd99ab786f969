#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/sha256.h"
#include "net/http_server.h"

namespace stoker::api {

struct AccessOptions {
  std::vector<std::string> api_keys;         // None: no key is needed.
  std::vector<std::string> allowed_origins;  // "https://chat.example.com", or "*" for all.
  bool listens_on_loopback = true;
  bool has_public_metrics = false;
};

// Who may use the server. Both checks throw ApiError.
class Access {
 public:
  explicit Access(const AccessOptions& options);

  // Keeps out web pages from elsewhere, also those that point their own DNS name at this machine.
  void check_origin(const HttpRequest& request) const;

  // Takes `Authorization: Bearer KEY` or `x-api-key: KEY`, in a time that says nothing about the keys.
  // /health and the built-in page need no key.
  void check_key(const HttpRequest& request) const;

 private:
  bool is_public(std::string_view path) const;
  bool allows_origin(std::string_view origin) const;
  bool trusts_host(std::string_view host) const;
  bool is_key(std::string_view candidate) const;

  std::vector<Digest> key_digests_;
  std::vector<std::string> allowed_origins_;
  bool listens_on_loopback_;
  bool has_public_metrics_;
};

}  // namespace stoker::api
