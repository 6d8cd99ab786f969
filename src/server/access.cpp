#include "server/access.h"

#include <algorithm>
#include <cctype>

#include <openssl/crypto.h>

#include "server/api_error.h"

namespace stoker::api {
namespace {

// Digests are all of one length, so comparing them hides a key's length too.
Digest digest_of(std::string_view key) { return Sha256().add(std::as_bytes(std::span(key))).finish(); }

std::string_view bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "bearer ";
  const auto in_lower_case = [](unsigned char c) { return std::tolower(c); };
  const bool is_bearer =
      std::ranges::equal(authorization.substr(0, kScheme.size()), kScheme, {}, in_lower_case);
  return is_bearer ? authorization.substr(kScheme.size()) : "";
}

std::string_view host_of(std::string_view origin) {
  const size_t separator = origin.find("://");
  return separator == std::string_view::npos ? "" : origin.substr(separator + 3);
}

// An address, or a name that nobody can register in the public DNS.
bool is_local_name(std::string_view host) {
  if (host.starts_with('[')) return true;
  const std::string_view name = host.substr(0, host.find(':'));
  return name.find('.') == std::string_view::npos ||
         name.find_first_not_of("0123456789.") == std::string_view::npos || name.ends_with(".localhost") ||
         name.ends_with(".local") || name.ends_with(".internal");
}

}  // namespace

Access::Access(const AccessOptions& options)
    : allowed_origins_(options.allowed_origins),
      listens_on_loopback_(options.listens_on_loopback),
      has_public_metrics_(options.has_public_metrics) {
  for (const std::string& key : options.api_keys) key_digests_.push_back(digest_of(key));
}

void Access::check_origin(const HttpRequest& request) const {
  const std::string_view host = request.header("host").value_or("");
  if (const auto origin = request.header("origin")) {
    if (allows_origin(*origin) || (!host.empty() && host_of(*origin) == host && trusts_host(host))) return;
    throw ApiError(403,
                   fmt::format("Web pages from {:.200} may not use this server. To let them, start it with "
                               "--allowed-origins.",
                               *origin));
  }
  if (listens_on_loopback_ && !trusts_host(host)) {
    throw ApiError(403,
                   fmt::format("This local server does not answer to the name {:.200}. To put it behind a "
                               "proxy, start it with --api-key or --allowed-origins.",
                               host));
  }
}

void Access::check_key(const HttpRequest& request) const {
  if (key_digests_.empty() || is_public(request.path)) return;
  if (is_key(bearer_token(request.header("authorization").value_or("")))) return;
  if (is_key(request.header("x-api-key").value_or(""))) return;
  throw ApiError(
      401, "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.", "",
      "invalid_api_key");
}

bool Access::is_public(std::string_view path) const {
  return path == "/health" || path == "/" || (path == "/metrics" && has_public_metrics_);
}

bool Access::allows_origin(std::string_view origin) const {
  return std::ranges::any_of(allowed_origins_,
                             [&](const std::string& allowed) { return allowed == "*" || allowed == origin; });
}

bool Access::trusts_host(std::string_view host) const {
  const auto names_host = [&](const std::string& allowed) {
    return allowed == "*" || host_of(allowed) == host;
  };
  return !key_digests_.empty() || is_local_name(host) || std::ranges::any_of(allowed_origins_, names_host);
}

bool Access::is_key(std::string_view candidate) const {
  const Digest given = digest_of(candidate);
  bool found = false;
  for (const Digest& key : key_digests_) found |= CRYPTO_memcmp(given.data(), key.data(), key.size()) == 0;
  return found;
}

}  // namespace stoker::api
