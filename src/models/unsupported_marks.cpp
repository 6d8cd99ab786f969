#include "models/unsupported_marks.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <iterator>
#include <span>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "formats/gguf_names.h"
#include "formats/model_folder.h"
#include "formats/quantization_config.h"
#include "models/settings.h"

// Anybody may add keys to a model, and most are notes: who quantised it, and when. Refusing all unknown keys
// would refuse most files in use, so a key is judged by its words.
namespace stoker {
namespace {

// These mean changed weights wherever they stand.
constexpr auto kTransformWords = std::to_array<std::string_view>(
    {"hadamard", "rotation", "rotations", "rotated", "quarot", "spinquant", "fwht"});

// These do outside GGUF's own sections, whose keys are known.
constexpr auto kArithmeticWords = std::to_array<std::string_view>(
    {"activation",  "adapter",     "alibi",      "attention", "attn",     "bias",   "clamp",
     "codebook",    "expert",      "fold",       "folded",    "logit",    "logits", "lora",
     "norm",        "permutation", "permute",    "rope",      "scale",    "scales", "scaling",
     "shift",       "smooth",      "smoothing",  "softcap",   "sparsity", "xielu",  "transform",
     "softcapping", "transforms",  "multiplier", "rotate"});

// "clip" is the vision encoder, which is not run.
constexpr auto kGgufSections = std::to_array<std::string_view>(
    {"general.", "tokenizer.", "split.", "quantize.", "imatrix.", "clip.", "training."});

// In config.json. "quantization" is MLX's, and the three after it are those of compressed-tensors.
constexpr auto kSchemeKeys = std::to_array<std::string_view>(
    {"quantization", "compression_config", "sparsity_config", "transform_config"});

bool has_word_of(std::string_view key, std::span<const std::string_view> words) {
  std::string spaced;  // "useHadamard" has two words.
  for (const char c : key) {
    if (std::isupper(static_cast<unsigned char>(c)) != 0 && !spaced.empty() && spaced.back() >= 'a')
      spaced += ' ';
    spaced += c;
  }
  std::vector<std::string> own = words_of_name(spaced);
  std::ranges::move(words_of_name(key), std::back_inserter(own));  // "RoPE" has one.
  return std::ranges::find_first_of(own, words) != own.end();
}

// A note has no reason to speak of single tensors.
bool names_gguf_tensors(std::string_view key, const nlohmann::json& value) {
  const auto is_tensor = [](const nlohmann::json& item) {
    const auto* text = item.get_ptr<const std::string*>();
    return text != nullptr && text->ends_with(".weight");
  };
  return key.find("blk.") != std::string_view::npos || std::ranges::any_of(value, is_tensor);
}

void refuse_marked_gguf_keys(const nlohmann::json& metadata, Settings settings) {
  const std::string own_section = settings.text("general.architecture") + ".";
  for (const auto& [key, value] : metadata.items()) {
    if (key.starts_with(own_section)) continue;  // Whatever the family leaves unread there is refused.
    const auto is_in = [&name = key](std::string_view section) { return name.starts_with(section); };
    const bool is_foreign = std::ranges::none_of(kGgufSections, is_in);
    if (has_word_of(key, kTransformWords) ||
        (is_foreign && (has_word_of(key, kArithmeticWords) || names_gguf_tensors(key, value)))) {
      settings.refuse_if_on(key);
    }
  }
}

void refuse_marked_config_keys(const nlohmann::json& config, Settings settings) {
  for (const auto& [key, value] : config.items()) {
    // Beside quant_method, these are for read_quantization_config to judge.
    const bool is_scheme = std::ranges::count(kSchemeKeys, key) > 0 && !config.contains("quant_method");
    if (is_scheme || has_word_of(key, kTransformWords)) settings.refuse_if_on(key);
    const auto inner = value.is_object() && key != "vision_config" ? settings.find_object(key) : std::nullopt;
    if (inner) refuse_marked_config_keys(value, *inner);
  }
}

}  // namespace

void refuse_unsupported_marks(const Checkpoint& checkpoint) {
  const nlohmann::json& metadata = checkpoint.metadata();
  if (checkpoint.format() == Checkpoint::Format::kGguf) {
    return refuse_marked_gguf_keys(metadata, {metadata, checkpoint.path()});
  }
  Settings config(metadata, checkpoint.path() / kConfigFile);
  refuse_marked_config_keys(metadata, config);
  for (const auto& [key, value] : metadata.items()) {
    const bool has_foreign_prefix = key.find('.') != std::string::npos;
    if (has_foreign_prefix && has_word_of(key, kArithmeticWords)) config.refuse_if_on(key);
  }
  const std::string path = checkpoint.path();
  refuse_unsupported_side_files(path, checkpoint.folder_listing());
  const auto is_float = [](const StoredTensor& tensor) { return is_plain_float(tensor.type); };
  if (!std::ranges::all_of(checkpoint.tensors(), is_float)) return;
  if (read_quantization_config(metadata, path).method != QuantizationConfig::Method::kNone) {
    fail("{} has a {}, but no quantised weights. If they were converted to floats, remove that key from {}.",
         path, kQuantizationKey, kConfigFile);
  }
  refuse_unsupported_side_files(path, checkpoint.folder_listing(), /*are_weights_plain=*/true);
}

}  // namespace stoker
