#pragma once

#include <filesystem>
#include <string>

#include "base/units.h"

namespace stoker {

// The settings that Stoker shares with huggingface_hub, from the same variables and the same token file.
struct HubEnvironment {
  std::string endpoint;  // No trailing slash.
  std::filesystem::path cache;
  std::string token;  // May be empty.
  bool offline = false;
  bool show_progress = true;
  Seconds metadata_timeout{};  // Both count time without a byte.
  Seconds download_timeout{};

  static HubEnvironment read();  // Throws Error.
};

}  // namespace stoker
