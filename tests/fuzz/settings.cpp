// Targets that read other programs' settings.

#include <string>

#include <nlohmann/json.hpp>

#include "formats/json_object.h"
#include "formats/overrides.h"
#include "fuzz.h"
#include "tools/guard/config_ini.h"

namespace stoker::fuzz {

// Each setting that is read, written out plainly, reads the same again.
void config_ini(std::string_view input) {
  for (const llama::IniSetting& setting : llama::parse_config_ini(input)) {
    const auto again = llama::parse_config_ini(setting.key + " = " + setting.value);
    STOKER_CHECK(again.size() == 1 && again.front().key == setting.key &&
                 again.front().value == setting.value);
  }
}

// The overrides, and then a model's settings. Applying them twice changes nothing more.
void overrides(std::string_view input) {
  const std::vector<std::string_view> parts = split_parts(input, 2);
  const nlohmann::json given = parse_overrides(parts[0]);
  nlohmann::json config = parse_json_object(parts[1], "config.json");
  nlohmann::json gguf = config;
  override_config(config, given);
  const nlohmann::json once = config;
  override_config(config, given);
  STOKER_CHECK(config == once);
  override_gguf_keys(gguf, given);
  config_of_gguf(gguf);
}

}  // namespace stoker::fuzz
