#include "hub/remote_repository.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include <nlohmann/json.hpp>

#include "formats/json_object.h"
#include "formats/model_file.h"

namespace stoker {
namespace {

constexpr int kMaxHubRedirects = 10;

bool is_plain_id(std::string_view text) {
  return !text.empty() && text.size() <= 128 &&
         std::ranges::all_of(text, [](unsigned char c) { return std::isalnum(c) != 0 || c == '-'; });
}

bool stays_in_folder(const std::string& file) {
  const std::filesystem::path path(file);
  return path.is_relative() && std::find(path.begin(), path.end(), "..") == path.end() &&
         file.find('\0') == std::string::npos;
}

std::string escape_url_path(std::string_view path) {
  std::string escaped;
  for (const unsigned char c : path) {
    const bool plain = std::isalnum(c) != 0 || std::string_view("/-._").find(c) != std::string_view::npos;
    escaped += plain ? std::string(1, c) : fmt::format("%{:02X}", c);
  }
  return escaped;
}

std::optional<uint64_t> size_header(const ClientResponse& response, std::string_view name) {
  const std::string text = response.header(name).value_or("");
  uint64_t size = 0;
  return std::from_chars(text.data(), text.data() + text.size(), size).ec == std::errc{} ? std::optional(size)
                                                                                         : std::nullopt;
}

}  // namespace

RemoteRepository::RemoteRepository(HubEnvironment environment, std::string repository)
    : environment_(std::move(environment)), repository_(std::move(repository)) {
  const std::string url = fmt::format("{}/api/models/{}/revision/main", environment_.endpoint, repository_);
  const std::string origin = "the reply from " + printable_url(url);
  nlohmann::json listing =
      parse_json_object(exchange({.url = url, .stall_timeout = environment_.metadata_timeout}).body, origin);
  if (listing["sha"].is_string()) commit_ = listing["sha"];
  if (!is_plain_id(commit_) || !listing["siblings"].is_array())
    fail("{} is no list of a model's files. Check HF_ENDPOINT.", origin);
  for (nlohmann::json& sibling : listing["siblings"]) {
    if (sibling.is_object() && sibling["rfilename"].is_string() && stays_in_folder(sibling["rfilename"])) {
      files_.insert(sibling["rfilename"].get<std::string>());
    }
  }
}

RemoteFile RemoteRepository::describe(const std::string& file) const {
  if (!files_.contains(file))
    fail("{} lacks {}, which the model needs. Use another repository.", repository_, excerpt(file));
  const ClientResponse response =
      exchange({.method = "HEAD", .url = url_of(file), .stall_timeout = environment_.metadata_timeout});
  std::string etag = response.header("x-linked-etag").value_or(response.header("etag").value_or(""));
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  if (!is_plain_id(etag))
    fail("the hub gave no usable ETag for {} of {}. Check HF_ENDPOINT.", excerpt(file), repository_);
  std::optional<uint64_t> size = size_header(response, "x-linked-size");
  if (!size && response.ok()) size = size_header(response, "content-length");
  return {file, etag, size};
}

void RemoteRepository::download(const std::string& file, uint64_t start, const BodySink& sink,
                                std::optional<uint64_t> end) const {
  exchange({.url = url_of(file),
            .range_start = start,
            .range_end = end,
            .stall_timeout = environment_.download_timeout},
           sink);
}

std::string RemoteRepository::url_of(const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", environment_.endpoint, repository_, commit_,
                     escape_url_path(file));
}

ClientResponse RemoteRepository::exchange(ClientRequest request, const BodySink& sink) const {
  for (int redirects = 0; redirects <= kMaxHubRedirects; ++redirects) {
    request.headers.clear();
    if (!environment_.token.empty() && same_origin(request.url, environment_.endpoint)) {
      request.headers.emplace_back("Authorization", "Bearer " + environment_.token);
    }
    ClientResponse response = send_request(request, sink);
    const auto location = response.status / 100 == 3 ? response.header("location") : std::nullopt;
    // The hub describes a file in the redirect itself; the storage behind it has ETags of its own.
    const bool describes_file = location && request.method == "HEAD" && response.header("x-linked-etag");
    if (response.ok() || describes_file) return response;
    if (!location) fail_with_status(response, printable_url(request.url));
    request.url = resolve_url(request.url, *location);
  }
  fail("the hub redirects more than {} times for {}. Check HF_ENDPOINT.", kMaxHubRedirects, repository_);
}

void RemoteRepository::fail_with_status(const ClientResponse& response, const std::string& url) const {
  const int status = response.status;
  if (status == 408 || status == 429 || status >= 500)
    throw NetworkError(fmt::format("{} answered HTTP {}", url, status));
  const std::string_view token_advice =
      environment_.token.empty() ? "set HF_TOKEN" : "check that your token (HF_TOKEN) gives access";
  if (response.header("x-error-code") == "GatedRepo") {
    fail("{} is gated. Accept its terms at {}, and {}.", repository_,
         printable_url(environment_.endpoint + "/" + repository_), token_advice);
  }
  if (commit_.empty()) {  // The hub answers alike for what does not exist and what is private.
    fail(
        "{} is neither a path here nor a model that the hub lets you read (HTTP {}). Check the spelling; if "
        "it is private, {}.",
        repository_, status, token_advice);
  }
  fail("{} answered HTTP {}. Try again; if {} is private, {}.", url, status, repository_, token_advice);
}

}  // namespace stoker
