#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

// Settings that a user gives in place of a model's own (--hf-overrides). All functions throw Error.
namespace stoker {

struct OverriddenKey {
  std::string name;  // In GGUF, without the leading "ARCHITECTURE.".
  bool is_new;       // The file itself does not have it.
};

// A JSON object, whose `text_config` is merged into it: a setting means the language model's at either level.
nlohmann::json parse_overrides(std::string_view text);

void check_overrides(std::string_view text);  // For callers that do not know JSON.

// Objects are merged, and null removes a setting.
std::vector<OverriddenKey> override_config(nlohmann::json& config, const nlohmann::json& overrides);

// Takes GGUF's keys too. Those of config.json are stored as they are, for ModelSource::spell to prefer.
std::vector<OverriddenKey> override_gguf_keys(nlohmann::json& metadata, const nlohmann::json& overrides);

// A GGUF's numbers as the text of a config.json, under the names that `override_gguf_keys` takes.
std::string config_of_gguf(const nlohmann::json& metadata);

}  // namespace stoker
