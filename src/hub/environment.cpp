#include "hub/environment.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>

#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include "base/error.h"

namespace stoker {
namespace {

// The first of `names` that is set and not empty.
std::optional<std::string> first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* const value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return std::nullopt;
}

bool switch_variable(std::initializer_list<const char*> names) {
  const std::string value = first_variable(names).value_or("");
  return std::ranges::any_of(std::initializer_list<const char*>{"1", "on", "yes", "true"},
                             [&](const char* word) { return strcasecmp(value.c_str(), word) == 0; });
}

Seconds timeout_variable(const char* name, Seconds fallback) {
  constexpr Seconds kLongest{24 * 3600};
  const double seconds = std::strtod(first_variable({name}).value_or("").c_str(), nullptr);
  return seconds > 0 ? std::min(Seconds(seconds), kLongest) : fallback;
}

std::filesystem::path home_folder() {
  if (const auto home = first_variable({"HOME"})) return *home;
  if (const passwd* const user = getpwuid(getuid())) return user->pw_dir;
  return "/";
}

// Service files and .env files leave a tilde unexpanded.
std::optional<std::filesystem::path> path_variable(std::initializer_list<const char*> names) {
  const auto value = first_variable(names);
  if (!value) return std::nullopt;
  return value->starts_with("~/") ? home_folder() / value->substr(2) : std::filesystem::path(*value);
}

std::string read_token(const std::filesystem::path& file) {
  std::string token;
  if (const auto given = first_variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})) {
    std::istringstream(*given) >> token;
  } else {
    std::ifstream(file) >> token;
  }
  // What is no part of any token, such as a byte order mark, must not reach a header.
  std::erase_if(token, [](unsigned char c) { return c < '!' || c > '~'; });
  return token;
}

}  // namespace

HubEnvironment HubEnvironment::read() {
  const std::filesystem::path home =
      path_variable({"HF_HOME"})
          .value_or(path_variable({"XDG_CACHE_HOME"}).value_or(home_folder() / ".cache") / "huggingface");
  std::string endpoint = first_variable({"HF_ENDPOINT"}).value_or("https://huggingface.co");
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  if (!endpoint.starts_with("https://") && !endpoint.starts_with("http://")) {
    fail("HF_ENDPOINT must be a URL that starts with https:// or http://. Correct it, or unset it.");
  }
  return {.endpoint = endpoint,
          .cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}).value_or(home / "hub"),
          .token = switch_variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})
                       ? ""
                       : read_token(path_variable({"HF_TOKEN_PATH"}).value_or(home / "token")),
          .offline = switch_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
          .show_progress = !switch_variable({"HF_HUB_DISABLE_PROGRESS_BARS"}),
          .metadata_timeout = timeout_variable("HF_HUB_ETAG_TIMEOUT", Seconds(10)),
          .download_timeout = timeout_variable("HF_HUB_DOWNLOAD_TIMEOUT", Seconds(30))};
}

}  // namespace stoker
