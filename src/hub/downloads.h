#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

// The models in huggingface_hub's cache, whichever program fetched them. Nothing here uses the network.
namespace stoker {

struct Download {
  std::string name;                       // As it is given for MODEL: "org/name[@REVISION][:VARIANT]".
  std::string short_name;                 // Without the variant if that means the same model, or else `name`.
  std::filesystem::path path;             // For Checkpoint. Empty for what an interrupted download has left.
  std::filesystem::path repository;       // The folder in the cache.
  std::set<std::filesystem::path> files;  // Those of earlier commits of its branch too.
  std::set<std::filesystem::path> companions;  // Of `files`, those that other quantisations may use too.
  uint64_t bytes = 0;

  bool is_complete() const { return !path.empty(); }
};

// In the order of their names. Throws Error.
std::vector<Download> list_downloads();

// The download that this name means. Throws Error if there is none.
Download find_download(const std::string& model);

// Keeps the repository's other files, content that they share with it, and companions that are still in use.
// Returns the bytes that were freed.
// Throws Error.
uint64_t remove_download(const Download& download);

}  // namespace stoker
