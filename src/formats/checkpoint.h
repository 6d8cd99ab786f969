#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "formats/model_file.h"
#include "formats/overrides.h"
#include "formats/stored_tensor.h"

namespace stoker {

// A model on disk: a GGUF file with its splits, or a Hugging Face folder with its safetensors shards.
// Immutable, so any thread may read it.
class Checkpoint {
 public:
  enum class Format { kGguf, kHuggingFace };

  // Reads headers only. `path` may also be any of the splits or shards, a shard index, a folder's
  // config.json, or a folder that holds one GGUF model. Throws Error, naming the cause and the way out.
  // `shown_path` stands in for `path()` where the files are a temporary copy.
  explicit Checkpoint(const std::filesystem::path& path, const std::filesystem::path& shown_path = {});
  Checkpoint(Checkpoint&&) noexcept;
  ~Checkpoint();

  // The same files, whose `metadata` has these overrides: a JSON object, or nothing. Throws Error.
  Checkpoint with_overrides(std::string_view overrides) const;
  std::span<const OverriddenKey> overridden_keys() const { return overridden_keys_; }

  Format format() const;
  const std::filesystem::path& path() const;

  // GGUF's key-value pairs as one flat object, or the folder's config.json.
  const nlohmann::json& metadata() const;

  // The names of all files in a Hugging Face folder. Empty for a GGUF.
  const std::set<std::string>& folder_listing() const;

  // The content of a file beside the weights, such as "tokenizer.json". A GGUF has none.
  // A leading byte order mark is dropped. Throws Error for an unreadable file or a Git LFS pointer.
  std::optional<std::string> read_side_file(std::string_view name) const;

  ModelFiles files() const;  // Those that hold the tensors.

  // Both throw UnknownTensorType if the files have such a tensor, or an unknown scheme of quantisation. The
  // constructor leaves that to them, so that a model's family and settings, which explain more, can be
  // refused first.
  std::span<const StoredTensor> tensors() const;
  const StoredTensor* find(std::string_view name) const;  // Null if absent.

  // Throws Error if the files have a quantised weight of that name which could not be imported.
  void require_imported(const std::string& name) const;

 private:
  struct Content;

  Checkpoint(const Checkpoint&) = default;

  std::shared_ptr<const Content> content_;
  std::shared_ptr<const nlohmann::json> overridden_;  // Null if the files' own metadata hold.
  std::vector<OverriddenKey> overridden_keys_;
};

}  // namespace stoker
