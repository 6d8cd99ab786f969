#include "net/curl_transfer.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

namespace stoker {
namespace {

constexpr long kMaxRedirects = 10;
constexpr size_t kMaxReplyHeaders = 1000;

std::string_view strip_header_space(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

// The curl program reads these variables; the library does not.
const char* certificate_bundle() {
  for (const char* name : {"CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    const char* path = std::getenv(name);
    if (path != nullptr && *path != '\0') return path;
  }
  return nullptr;
}

}  // namespace

void initialise_curl() {
  static const CURLcode result = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (result != CURLE_OK) fail("libcurl cannot start: {}.", curl_easy_strerror(result));
}

CurlTransfer::CurlTransfer(ClientRequest request, BodySink sink)
    : request_(std::move(request)), sink_(std::move(sink)) {
  initialise_curl();
  handle_.reset(curl_easy_init());
  STOKER_CHECK(handle_ != nullptr);
  curl_easy_setopt(handle(), CURLOPT_URL, request_.url.c_str());
  curl_easy_setopt(handle(), CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(handle(), CURLOPT_FOLLOWLOCATION, request_.follow_redirects ? 1L : 0L);
  curl_easy_setopt(handle(), CURLOPT_MAXREDIRS, kMaxRedirects);
  curl_easy_setopt(handle(), CURLOPT_CONNECTTIMEOUT_MS,
                   static_cast<long>(request_.connect_timeout.count() * 1000));
  curl_easy_setopt(handle(), CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle(), CURLOPT_USERAGENT, "stoker");
  curl_easy_setopt(handle(), CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  if (const char* bundle = certificate_bundle()) curl_easy_setopt(handle(), CURLOPT_CAINFO, bundle);
  set_method();
  set_headers();
  set_callbacks();
}

void CurlTransfer::set_method() {
  if (request_.method == "GET") return;
  if (request_.method == "HEAD") {
    curl_easy_setopt(handle(), CURLOPT_NOBODY, 1L);
    return;
  }
  curl_easy_setopt(handle(), CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request_.body.size()));
  curl_easy_setopt(handle(), CURLOPT_POSTFIELDS, request_.body.data());
  if (request_.method != "POST") curl_easy_setopt(handle(), CURLOPT_CUSTOMREQUEST, request_.method.c_str());
}

void CurlTransfer::set_headers() {
  const auto add = [&](const std::string& line) {
    headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
  };
  for (const auto& [name, value] : request_.headers) {
    if (value.find_first_of("\r\n") != std::string::npos)
      fail("The value for the {} header has a line break.", name);
    add(fmt::format("{}: {}", name, value));
  }
  if (request_.range_end) {
    add(fmt::format("Range: bytes={}-{}", request_.range_start, *request_.range_end - 1));
  } else if (request_.range_start > 0) {
    add(fmt::format("Range: bytes={}-", request_.range_start));
  }
  add("Expect:");  // Otherwise a large body waits up to a second for "100 Continue".
  curl_easy_setopt(handle(), CURLOPT_HTTPHEADER, headers_.get());
}

// An exception must not cross libcurl's frames, so it waits for finish().
template <void (CurlTransfer::*Take)(std::string_view)>
size_t CurlTransfer::receive(char* data, size_t size, size_t count, void* transfer) {
  auto& self = *static_cast<CurlTransfer*>(transfer);
  try {
    (self.*Take)({data, size * count});
    self.last_heard_ = std::chrono::steady_clock::now();
    return size * count;
  } catch (...) {
    self.failure_ = std::current_exception();
    return CURL_WRITEFUNC_ERROR;
  }
}

int CurlTransfer::check_progress(void* transfer, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  const auto& self = *static_cast<CurlTransfer*>(transfer);
  return self.stalled() || (self.request_.cancelled && self.request_.cancelled()) ? 1 : 0;
}

void CurlTransfer::set_callbacks() {
  curl_easy_setopt(handle(), CURLOPT_ERRORBUFFER, detail_);
  curl_easy_setopt(handle(), CURLOPT_HEADERFUNCTION, &receive<&CurlTransfer::take_header>);
  curl_easy_setopt(handle(), CURLOPT_HEADERDATA, this);
  curl_easy_setopt(handle(), CURLOPT_WRITEFUNCTION, &receive<&CurlTransfer::take_body>);
  curl_easy_setopt(handle(), CURLOPT_WRITEDATA, this);
  curl_easy_setopt(handle(), CURLOPT_XFERINFOFUNCTION, &check_progress);
  curl_easy_setopt(handle(), CURLOPT_XFERINFODATA, this);
  curl_easy_setopt(handle(), CURLOPT_NOPROGRESS, 0L);
}

void CurlTransfer::take_header(std::string_view line) {
  if (line.starts_with("HTTP/")) {
    long status = 0;
    curl_easy_getinfo(handle(), CURLINFO_RESPONSE_CODE, &status);
    response_ = {.status = static_cast<int>(status)};
    return;
  }
  const size_t colon = line.find(':');
  if (colon == std::string_view::npos) return;
  if (response_.headers.size() == kMaxReplyHeaders) {
    throw NetworkError(fmt::format("the reply has more than {} headers", kMaxReplyHeaders));
  }
  std::string name(line.substr(0, colon));
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  response_.headers.emplace_back(std::move(name), strip_header_space(line.substr(colon + 1)));
}

void CurlTransfer::take_body(std::string_view piece) {
  if (sink_ && response_.ok()) {
    sink_(response_, piece);
    return;
  }
  if (response_.body.size() + piece.size() > request_.max_body_bytes) {
    throw NetworkError(fmt::format("the reply is larger than {}", format_size(request_.max_body_bytes)));
  }
  response_.body += piece;
}

bool CurlTransfer::stalled() const {
  return std::chrono::steady_clock::now() - last_heard_ > request_.stall_timeout;
}

ClientResponse CurlTransfer::finish(CURLcode result) {
  if (failure_) std::rethrow_exception(failure_);
  if (result == CURLE_OK) return std::move(response_);
  if (result != CURLE_ABORTED_BY_CALLBACK)
    throw NetworkError(*detail_ != '\0' ? detail_ : curl_easy_strerror(result));
  if (!stalled()) throw NetworkError("the request was cancelled");
  throw NetworkError(fmt::format("the server sent nothing for {:g} s", request_.stall_timeout.count()));
}

}  // namespace stoker
