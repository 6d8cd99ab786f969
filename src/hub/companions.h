#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

// Which files go with a GGUF model, judged by names alone. An "mtp-*.gguf" holds the model's layer for
// multi-token prediction, and an "mmproj-*.gguf" its vision encoder.
namespace stoker {

// The first file of each head for `model` in a repository with this listing, the most suitable first. A head
// must bear the model's name, unless none does and the repository has no model of another name.
std::vector<std::string> draft_heads_in_repository(const std::string& model,
                                                   const std::set<std::string>& listing);

// The most suitable head that bears the name of `model`, which is a GGUF file or a folder with one. It lies
// beside that file, or in a folder "MTP" that is beside the file or beside its folder. Throws Error.
std::optional<std::filesystem::path> find_local_draft_head(const std::filesystem::path& model);

// As `draft_heads_in_repository`.
std::vector<std::string> projectors_in_repository(const std::string& model,
                                                  const std::set<std::string>& listing);

// The same among the files beside `model`, or in the folder above a split model's own. Throws Error.
std::optional<std::filesystem::path> find_local_projector(const std::filesystem::path& model);

}  // namespace stoker
