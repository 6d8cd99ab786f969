#include "formats/overrides.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/json_object.h"
#include "formats/quantization_config.h"

namespace stoker {
namespace {

using NamePair = std::pair<std::string_view, std::string_view>;

// GGUF keeps positions in keys of their own, where config.json has objects.
constexpr auto kGgufPositionKeys = std::to_array<NamePair>({
    {"max_position_embeddings", "context_length"},
    {"rope_theta", "rope.freq_base"},
    {"rope_type", "rope.scaling.type"},
    {"type", "rope.scaling.type"},
    {"factor", "rope.scaling.factor"},
    {"original_max_position_embeddings", "rope.scaling.original_context_length"},
    {"beta_fast", "rope.scaling.yarn_beta_fast"},
    {"beta_slow", "rope.scaling.yarn_beta_slow"},
    {"attention_factor", "rope.scaling.yarn_attn_factor"},
    {"truncate", "rope.scaling.yarn_truncate"},
    {"mrope_section", "rope.dimension_sections"},
});

// Those worth a sweep.
constexpr auto kGgufSweptKeys = std::to_array<NamePair>({
    {"indexer_budget", "attention.indexer.top_k"},
    {"num_experts_per_tok", "expert_used_count"},
    {"sliding_window", "attention.sliding_window"},
});

std::string gguf_prefix(const nlohmann::json& metadata) {
  const nlohmann::json architecture = metadata.value("general.architecture", nlohmann::json());
  return (architecture.is_string() ? architecture.get<std::string>() : "") + ".";
}

// Takes the settings out of the objects for RoPE.
nlohmann::json flatten_rope(nlohmann::json settings) {
  for (const char* name : {"rope_scaling", "rope_parameters"}) {
    if (!settings.contains(name)) continue;
    const nlohmann::json rope =
        settings[name].is_null() ? nlohmann::json{{"rope_type", "default"}} : settings[name];
    if (!rope.is_object()) fail("{} in --hf-overrides must be an object.", name);
    settings.erase(name);
    settings.update(rope);
  }
  if (settings.contains("mrope_interleaved") && settings["mrope_interleaved"] == true)
    settings.erase("mrope_interleaved");
  return settings;
}

}  // namespace

nlohmann::json parse_overrides(std::string_view text) {
  nlohmann::json overrides = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!overrides.is_object()) fail(R"(it must be a JSON object, such as '{{"indexer_budget": 1024}}'.)");
  overrides = parse_json_object(text, "--hf-overrides");  // This limits the depth.
  if (!overrides.contains("text_config")) return overrides;
  const nlohmann::json nested = overrides["text_config"];
  if (!nested.is_object() || nested.contains("text_config"))
    fail("text_config must be an object of settings.");
  overrides.erase("text_config");
  overrides.update(nested);
  return overrides;
}

void check_overrides(std::string_view text) { parse_overrides(text); }

std::vector<OverriddenKey> override_config(nlohmann::json& config, const nlohmann::json& overrides) {
  // The weights have been imported by now.
  if (overrides.contains(kQuantizationKey))
    fail("--hf-overrides cannot change {}. Edit it in config.json.", kQuantizationKey);
  const auto nested = config.find("text_config");
  const bool is_nested = nested != config.end() && nested->is_object();
  std::vector<OverriddenKey> keys;
  for (const auto& [name, value] : overrides.items()) {
    const bool is_outside = config.contains(name);
    keys.push_back({name, !is_outside && !(is_nested && nested->contains(name))});
    if (is_nested) nested->merge_patch({{name, value}});
    if (is_outside || !is_nested) config.merge_patch({{name, value}});
  }
  return keys;
}

std::vector<OverriddenKey> override_gguf_keys(nlohmann::json& metadata, const nlohmann::json& overrides) {
  const std::string prefix = gguf_prefix(metadata);
  const nlohmann::json flat = flatten_rope(overrides);
  std::vector<OverriddenKey> keys;
  for (const auto& [given_name, given_value] : flat.items()) {
    const auto* known = std::ranges::find(kGgufPositionKeys, given_name, &NamePair::first);
    std::string name = known != kGgufPositionKeys.end() ? std::string(known->second) : given_name;
    nlohmann::json value = given_value;
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
    if (name == "rope.scaling.type" && value == "default") value = "none";
    if (const nlohmann::json dim = metadata.value(prefix + "attention.key_length", nlohmann::json());
        name == "partial_rotary_factor" && value.is_number() && dim.is_number()) {
      name = "rope.dimension_count";
      value = std::floor(value.get<double>() * dim.get<double>());
    }
    const std::string key = metadata.contains(name) ? name : prefix + name;
    keys.push_back({name, !metadata.contains(key)});
    metadata[key] = value;
  }
  return keys;
}

std::string config_of_gguf(const nlohmann::json& metadata) {
  const std::string prefix = gguf_prefix(metadata);
  nlohmann::json config = nlohmann::json::object();
  for (const auto& [key, value] : metadata.items()) {
    if (!key.starts_with(prefix) || !value.is_number()) continue;
    const std::string name = key.substr(prefix.size());
    config[name] = value;
    const auto* known = std::ranges::find(kGgufSweptKeys, name, &NamePair::second);
    if (known != kGgufSweptKeys.end()) config[known->first] = value;
  }
  return config.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace stoker
