#include "models/families/gemma4_settings.h"

#include <algorithm>
#include <cmath>
#include <string>

#include <fmt/core.h>

namespace stoker {
namespace {

constexpr int kMostLayers = 1000;  // To look through before any weight has vouched for their number.
constexpr std::string_view kOverrides = "per_layer_config";
constexpr std::string_view kKvHeadsInGguf = "attention.head_count_kv";

// "Unified" is the size that has no encoders of its own.
bool is_unified(const ModelSource& source) { return source.family().starts_with("gemma4_unified"); }

DecoderShape read_gemma4_shape(ModelSource& source) {
  Settings& settings = source.settings();
  settings.refuse_if_on("attention_bias");
  // With "vision", only the tokens of an image see each other.
  if (settings.find_text("use_bidirectional_attention").value_or("vision") != "vision")
    settings.refuse("use_bidirectional_attention");
  if (!source.is_gguf() && !settings.find_object("rope_parameters"))
    settings.reject("rope_parameters", "an object");
  settings.ignore(kOverrides);
  const double cap = settings.find_number("final_logit_softcapping").value_or(0);
  DecoderShape shape = read_decoder_shape(source, {.heads = 8,
                                                   .kv_heads = source.is_gguf() ? 1 : 4,
                                                   .head_dim = 256,
                                                   .context_length = is_unified(source) ? 262'144 : 131'072,
                                                   .activation = Activation::kGeluTanh,
                                                   .ties_embeddings = true,
                                                   .window_rope_theta = 1e4});
  shape.embedding_scale = std::sqrt(static_cast<float>(shape.width));
  shape.logit_cap = static_cast<float>(cap);
  return shape;
}

void check_heads(const HeadShape& shape, const Settings& settings, std::string_view key) {
  if (shape.kv_heads < 1 || shape.heads % shape.kv_heads != 0 || shape.head_dim % 2 != 0)
    settings.reject(
        key,
        fmt::format("such that heads have an even size, and the KV heads divide the {} heads", shape.heads));
}

}  // namespace

Gemma4Settings::Gemma4Settings(ModelSource& source) : source_(source) {
  source.enter_text_model("model.language_model.");
  source.skip({"model.vision_tower.", "model.audio_tower.", "model.embed_vision.", "model.embed_audio.",
               "model.vision_embedder."});
  Settings& settings = source.settings();
  const std::vector<int> kv_heads = settings.find_integers(kKvHeadsInGguf);
  shape_ = read_gemma4_shape(source);
  windows_.emplace(source, shape_, read_window(source, is_unified(source) ? 1024 : 512),
                   [](int layer) { return (layer + 1) % 6 != 0; });
  if (source.is_gguf()) {
    read_heads_of_gguf(kv_heads);
  } else {
    shape_.window_heads = shape_.heads_with(0);
    const HeadShape full = read_full_heads_of_config();
    shape_.kv_heads = full.kv_heads;
    shape_.head_dim = full.head_dim;
  }
  has_experts_ = source.is_gguf() ? source.peek(0, {.gguf = "ffn_gate_inp.weight"}) != nullptr
                                  : settings.find_flag("enable_moe_block").value_or(false);
  per_layer_width_ =
      settings
          .find_integer(source.spell({"hidden_size_per_layer_input", "embedding_length_per_layer_input"}), 0)
          .value_or(source.is_gguf() || is_unified(source) ? 0 : 256);
  read_shared_layers();
  if (has_experts_ && (shared_layers_ > 0 || per_layer_width_ > 0))
    settings.refuse(source.spell({"enable_moe_block", "expert_count"}));
}

// The last layer sees everything, whatever the settings say.
int Gemma4Settings::window_of(int layer) const {
  return layer + 1 == shape_.layers ? 0 : windows_->of_layer(layer);
}

int64_t Gemma4Settings::mlp_width_of(int layer) const {
  Settings& settings = source_.settings();
  constexpr std::string_view kWidths = "feed_forward_length";
  if (settings.is_list(kWidths)) {
    const std::vector<int> widths = settings.find_integers(kWidths);
    if (std::ssize(widths) != shape_.layers || widths[layer] < 1)
      settings.reject(kWidths, "a width for each layer");
    return widths[layer];
  }
  const bool is_doubled = settings.find_flag("use_double_wide_mlp").value_or(false) && shares_kv(layer);
  return int64_t{read_feed_forward_width(source_)} * (is_doubled ? 2 : 1);
}

void Gemma4Settings::check_override(int layer) const {
  const HeadShape heads = shape_.heads_with(window_of(layer));
  if (read_override(layer, heads) != heads) source_.settings().refuse(kOverrides);
}

// The keys are the layers' numbers, padded with zeros to one length.
HeadShape Gemma4Settings::read_override(int layer, HeadShape heads) const {
  std::optional<Settings> all = source_.settings().find_object(kOverrides);
  for (const int digits : {1, 2, 3}) {
    std::optional<Settings> own = all ? all->find_object(fmt::format("{:0{}}", layer, digits)) : std::nullopt;
    if (!own) continue;
    heads = {heads.heads, own->count("num_key_value_heads", heads.kv_heads),
             own->count("head_dim", heads.head_dim)};
    own->refuse_unread_if_on();
  }
  check_heads(heads, source_.settings(), kOverrides);
  return heads;
}

// transformers writes overrides for single layers. Google's own files have two keys in their place.
HeadShape Gemma4Settings::read_full_heads_of_config() const {
  Settings& settings = source_.settings();
  HeadShape heads = shape_.heads_with(0);
  if (settings.mentions(kOverrides)) return read_override(shape_.layers - 1, heads);
  heads.head_dim = settings.count("global_head_dim", 512);
  check_heads(heads, settings, "global_head_dim");
  if (settings.find_flag("attention_k_eq_v").value_or(false))
    heads.kv_heads = settings.count("num_global_key_value_heads", heads.kv_heads);
  check_heads(heads, settings, "num_global_key_value_heads");
  return heads;
}

// The shapes of the weights will show if two layers of one kind differ.
void Gemma4Settings::read_heads_of_gguf(const std::vector<int>& kv_heads) {
  Settings& settings = source_.settings();
  if (kv_heads.empty()) settings.reject(kKvHeadsInGguf, "a whole number, or one for each layer");
  shape_.kv_heads = kv_heads.back();
  HeadShape window{shape_.heads, kv_heads.back(), settings.count("attention.key_length_swa")};
  for (int layer = 0; layer < std::min<int>(std::ssize(kv_heads), shape_.layers); ++layer) {
    if (window_of(layer) > 0) window.kv_heads = kv_heads[layer];
  }
  check_heads(shape_.heads_with(0), settings, kKvHeadsInGguf);
  check_heads(window, settings, kKvHeadsInGguf);
  if (settings.count("attention.value_length_swa", window.head_dim) != window.head_dim)
    settings.refuse("attention.value_length_swa");
  shape_.window_heads = window;
}

void Gemma4Settings::read_shared_layers() {
  const std::string_view key = source_.spell({"num_kv_shared_layers", "attention.shared_kv_layers"});
  shared_layers_ = source_.settings().find_integer(key, 0).value_or(0);
  if (shared_layers_ == 0) return;
  bool has_full = false;
  bool has_window = false;
  for (int layer = 0; !shares_kv(layer) && layer < kMostLayers; ++layer)
    (window_of(layer) > 0 ? has_window : has_full) = true;
  if (!has_full || !has_window)
    source_.settings().reject(key, "few enough that a layer of each kind has keys and values of its own");
}

}  // namespace stoker
