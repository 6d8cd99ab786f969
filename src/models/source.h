#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "models/settings.h"
#include "models/spec.h"

namespace stoker {

// One setting or weight, as each format spells it.
struct Spelling {
  std::string_view hugging_face;
  std::string_view gguf;  // For a setting, without the leading "ARCHITECTURE.".
};

// A checkpoint as a family reads it. Whatever the family leaves unread is a part of the model that the engine
// would silently drop, so `refuse_leftovers` turns it into an error. Every method may throw Error.
class ModelSource {
 public:
  explicit ModelSource(const Checkpoint& checkpoint);

  bool is_gguf() const;
  const Checkpoint& checkpoint() const { return checkpoint_; }
  const std::string& family() const { return family_; }  // model_type, or general.architecture.
  // A setting that the user has overridden keeps config.json's name in a GGUF too.
  std::string_view spell(Spelling name) const;
  Settings& settings() { return settings_; }

  Settings outer_settings() const;  // All of the file's, even after `enter_text_model`.

  // In a multimodal checkpoint, `settings` becomes text_config, and `prefix` stands in for "model.".
  void enter_text_model(std::string_view prefix);

  // The same where the whole language model, with its output matrix, may lie under `prefix`.
  void enter_nested_model(std::string_view prefix);

  // Where a model was saved without its output matrix, and so without "model." before its names.
  void enter_bare_model() { text_prefix_.clear(); }

  // In safetensors, the layers lie under `prefix` from now on, as a draft head's do.
  void enter_layers(std::string prefix) { layers_prefix_ = std::move(prefix); }

  // For tensors that play no part in answering text.
  void skip(std::initializer_list<std::string_view> prefixes);
  void skip(int layer, Spelling name) { taken_.insert(peek(layer, name)); }  // If it is there.
  void skip_all_but(std::initializer_list<std::string_view> prefixes);
  void skip_blocks(int first, int count);  // Of a GGUF.

  // Each checks the weight's shape and storage type.
  Weight weight(Spelling name, const std::vector<int64_t>& shape);
  Weight layer_weight(int layer, Spelling name, const std::vector<int64_t>& shape);

  Weight integers(Spelling name, int count);

  // Unchecked; null if absent.
  Weight peek(Spelling name) const;
  Weight peek(int layer, Spelling name) const;

  std::string name_in_layer(int layer, Spelling name) const;  // Before any change of prefix.

  void refuse_unused_overrides() const;
  void refuse_leftovers();

 private:
  std::string stored_name(std::string_view name) const;
  Weight take(std::string_view name, const std::vector<int64_t>& shape);

  const Checkpoint& checkpoint_;
  mutable std::vector<std::string> superseded_keys_;  // Of a GGUF, by overrides.
  std::string family_;
  Settings settings_;
  std::string nest_;
  std::string text_prefix_ = "model.";
  std::string layers_prefix_ = "model.layers";
  std::unordered_set<Weight> taken_;
};

// All of the checkpoint's metadata whose keys start with `prefix`.
Settings settings_of(const Checkpoint& checkpoint, std::string prefix = "");

}  // namespace stoker
