#include "models/source.h"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "formats/model_file.h"

namespace stoker {
namespace {

std::string supported_dtype_names() {
  std::vector<std::string_view> names;
  for (const DType type : supported_dtypes()) {
    if (find_dtype(static_cast<uint32_t>(type)) != nullptr) names.push_back(info(type).name);
  }
  return fmt::to_string(fmt::join(names, ", "));
}

bool has_tensors_under(const Checkpoint& checkpoint, std::string_view prefix) {
  return std::ranges::any_of(checkpoint.tensors(),
                             [&](const StoredTensor& tensor) { return tensor.name.starts_with(prefix); });
}

// AutoGPTQ gives every quantised matrix a bias, of zeros where the model has none.
bool is_idle_gptq_bias(const Checkpoint& checkpoint, const StoredTensor& tensor) {
  constexpr std::string_view kBias = ".bias";
  if (!tensor.name.ends_with(kBias) || !is_plain_float(tensor.type)) return false;
  const Weight matrix = checkpoint.find(tensor.name.substr(0, tensor.name.size() - kBias.size()) + ".weight");
  return matrix != nullptr && matrix->packing == Packing::kGptq &&
         std::ranges::all_of(tensor.bytes, [](std::byte byte) { return byte == std::byte{}; });
}

}  // namespace

Settings settings_of(const Checkpoint& checkpoint, std::string prefix) {
  const bool is_gguf = checkpoint.format() == Checkpoint::Format::kGguf;
  return {checkpoint.metadata(), is_gguf ? checkpoint.path() : checkpoint.path() / "config.json",
          std::move(prefix)};
}

ModelSource::ModelSource(const Checkpoint& checkpoint)
    : checkpoint_(checkpoint),
      family_(settings_of(checkpoint).text(spell({"model_type", "general.architecture"}))),
      settings_(settings_of(checkpoint, is_gguf() ? family_ + "." : "")) {}

bool ModelSource::is_gguf() const { return checkpoint_.format() == Checkpoint::Format::kGguf; }

std::string_view ModelSource::spell(Spelling name) const {
  if (!is_gguf()) return name.hugging_face;
  if (std::ranges::count(checkpoint_.overridden_keys(), name.hugging_face, &OverriddenKey::name) == 0)
    return name.gguf;
  superseded_keys_.emplace_back(name.gguf);
  return name.hugging_face;
}

Settings ModelSource::outer_settings() const { return settings_of(checkpoint_); }

void ModelSource::enter_text_model(std::string_view prefix) {
  if (is_gguf()) return;
  if (std::optional<Settings> text = settings_.find_object("text_config")) settings_ = std::move(*text);
  if (has_tensors_under(checkpoint_, prefix)) text_prefix_ = prefix;
}

void ModelSource::enter_nested_model(std::string_view prefix) {
  if (has_tensors_under(checkpoint_, prefix)) nest_ = prefix;
}

void ModelSource::skip(std::initializer_list<std::string_view> prefixes) {
  for (const StoredTensor& tensor : checkpoint_.tensors()) {
    const auto matches = [&](std::string_view prefix) { return tensor.name.starts_with(prefix); };
    if (std::ranges::any_of(prefixes, matches)) taken_.insert(&tensor);
  }
}

void ModelSource::skip_all_but(std::initializer_list<std::string_view> prefixes) {
  for (const StoredTensor& tensor : checkpoint_.tensors()) {
    if (std::ranges::none_of(prefixes, [&](std::string_view kept) { return tensor.name.starts_with(kept); }))
      taken_.insert(&tensor);
  }
}

void ModelSource::skip_blocks(int first, int count) {
  constexpr std::string_view kBlock = "blk.";
  for (const StoredTensor& tensor : checkpoint_.tensors()) {
    if (!tensor.name.starts_with(kBlock)) continue;
    const long block = std::strtol(tensor.name.c_str() + kBlock.size(), nullptr, 10);
    if (block >= first && block - first < count) taken_.insert(&tensor);
  }
}

Weight ModelSource::weight(Spelling name, const std::vector<int64_t>& shape) {
  return take(stored_name(spell(name)), shape);
}

Weight ModelSource::layer_weight(int layer, Spelling name, const std::vector<int64_t>& shape) {
  return take(stored_name(name_in_layer(layer, name)), shape);
}

Weight ModelSource::integers(Spelling name, int count) {
  const Weight found = peek(name);
  if (!found || (found->type != DType::kI32 && found->type != DType::kI64) ||
      found->shape != std::vector<int64_t>{count}) {
    fail("{} needs a tensor {} of {} integers, and has none. Use a complete {} language model.",
         checkpoint_.path().string(), stored_name(spell(name)), count, family_);
  }
  taken_.insert(found);
  return found;
}

Weight ModelSource::peek(Spelling name) const { return checkpoint_.find(stored_name(spell(name))); }

Weight ModelSource::peek(int layer, Spelling name) const {
  return checkpoint_.find(stored_name(name_in_layer(layer, name)));
}

std::string ModelSource::name_in_layer(int layer, Spelling name) const {
  return fmt::format("{}.{}.{}", spell({layers_prefix_, "blk"}), layer, spell(name));
}

std::string ModelSource::stored_name(std::string_view name) const {
  constexpr std::string_view kModel = "model.";
  if (!name.starts_with(kModel)) return nest_ + std::string(name);
  return nest_ + text_prefix_ + std::string(name.substr(kModel.size()));
}

Weight ModelSource::take(std::string_view name, const std::vector<int64_t>& shape) {
  const std::string path = checkpoint_.path();
  const Weight weight = checkpoint_.find(name);
  checkpoint_.require_imported(std::string(name));
  if (weight == nullptr) {
    fail("{} lacks tensor {}, which its settings call for. Use a complete {} language model.", path, name,
         family_);
  }
  if (weight->shape != shape) {
    fail(
        "tensor {} in {} has shape [{}], but the model's settings call for [{}]. Correct them, or use "
        "another model.",
        name, path, excerpt(fmt::to_string(fmt::join(weight->shape, ", "))), fmt::join(shape, ", "));
  }
  if (!is_supported(weight->type)) {
    fail(
        "{} stores tensor {} as {}, which Stoker cannot run. Use another quantisation, such as Q4_K_M. The "
        "supported types are {}.",
        path, name, info(weight->type).name, supported_dtype_names());
  }
  if (weight->columns() % column_multiple(weight->type) != 0) {
    fail(
        "tensor {} in {} has rows of {} numbers, but those of {} must be a multiple of {}. Use another "
        "quantisation.",
        name, path, weight->columns(), info(weight->type).name, column_multiple(weight->type));
  }
  taken_.insert(weight);
  return weight;
}

// A typing error would otherwise do nothing, and look like a setting that makes no difference.
void ModelSource::refuse_unused_overrides() const {
  for (const auto& [name, is_new] : checkpoint_.overridden_keys()) {
    if (!is_new || settings_.was_read(name)) continue;
    fail("--hf-overrides sets {}, which {} does not have and Stoker's {} does not read. Check its spelling.",
         excerpt(name), checkpoint_.path().string(), family_);
  }
}

void ModelSource::refuse_leftovers() {
  for (const std::string& key : superseded_keys_) settings_.ignore(key);
  // GGUF keeps only hyperparameters under the architecture's name, while config.json holds all sorts of
  // notes.
  if (is_gguf()) settings_.refuse_unread_if_on();
  for (const StoredTensor& tensor : checkpoint_.tensors()) {
    // Old checkpoints carry RoPE's frequencies, which transformers too computes afresh.
    if (taken_.contains(&tensor) || tensor.name.ends_with(".rotary_emb.inv_freq")) continue;
    if (is_idle_gptq_bias(checkpoint_, tensor)) continue;
    fail(
        "{} has tensor {}, which Stoker's {} does not implement; leaving it out would change the answers. "
        "Use a model without it.",
        checkpoint_.path().string(), excerpt(tensor.name), family_);
  }
}

}  // namespace stoker
