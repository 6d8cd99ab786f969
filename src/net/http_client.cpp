#include "net/http_client.h"

#include <strings.h>

#include "net/curl_transfer.h"

namespace stoker {
namespace {

class ParsedUrl {
 public:
  explicit ParsedUrl(const std::string& text) { follow(text); }

  void follow(const std::string& text) {
    const CURLUcode result = curl_url_set(url_.get(), CURLUPART_URL, text.c_str(), 0);
    if (result != CURLUE_OK) fail("The URL is not valid: {}.", curl_url_strerror(result));
  }

  void remove(CURLUPart part) { curl_url_set(url_.get(), part, nullptr, 0); }

  std::string get(CURLUPart part, unsigned flags = 0) const {
    char* text = nullptr;
    if (curl_url_get(url_.get(), part, &text, flags) != CURLUE_OK) return {};
    return std::unique_ptr<char, decltype(&curl_free)>(text, curl_free).get();
  }

  std::string origin() const {
    return fmt::format("{}://{}:{}", get(CURLUPART_SCHEME), get(CURLUPART_HOST),
                       get(CURLUPART_PORT, CURLU_DEFAULT_PORT));
  }

 private:
  std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url_{curl_url(), curl_url_cleanup};
};

}  // namespace

std::optional<std::string> ClientResponse::header(std::string_view lower_case_name) const {
  for (const auto& [name, value] : headers) {
    if (name == lower_case_name) return value;
  }
  return std::nullopt;
}

ClientResponse send_request(const ClientRequest& request, const BodySink& sink) {
  CurlTransfer transfer(request, sink);
  return transfer.finish(curl_easy_perform(transfer.handle()));
}

std::string resolve_url(const std::string& base, const std::string& location) {
  ParsedUrl url(base);
  url.follow(location);
  return url.get(CURLUPART_URL);
}

bool same_origin(const std::string& first_url, const std::string& second_url) {
  return strcasecmp(ParsedUrl(first_url).origin().c_str(), ParsedUrl(second_url).origin().c_str()) == 0;
}

std::string printable_url(const std::string& url) {
  ParsedUrl parsed(url);
  for (const CURLUPart part : {CURLUPART_USER, CURLUPART_PASSWORD, CURLUPART_QUERY, CURLUPART_FRAGMENT}) {
    parsed.remove(part);
  }
  return parsed.get(CURLUPART_URL);
}

}  // namespace stoker
