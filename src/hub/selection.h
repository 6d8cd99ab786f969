#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>

// Which of a repository's files a hub name stands for.
namespace stoker {

struct HubName {
  std::string repository;  // "org/name"
  std::string variant;     // How a GGUF file's name ends, such as "Q4_K_M"; may be empty.

  static std::optional<HubName> parse(std::string_view text);  // Nothing if `text` can only be a path.
};

// Makes a file of the repository present, and returns where it lies. Throws Error.
using FetchFile = std::function<std::filesystem::path(const std::string& file)>;

// Fetches those of `available` that the model needs, weights last, and returns the path for Checkpoint.
// Throws Error.
std::filesystem::path gather_model(const HubName& name, const std::set<std::string>& available,
                                   const FetchFile& fetch);

}  // namespace stoker
