#pragma once

#include <memory>
#include <optional>
#include <string>

#include "cli/options.h"
#include "formats/checkpoint.h"
#include "models/spec.h"
#include "plan/vision_options.h"

namespace stoker::cli {

struct VisionFlags {
  VisionOptions options;
  std::optional<std::string> mmproj;

  void declare(Options& all);
  VisionOptions checked() const;  // Throws UsageError for flags that contradict each other.

  // Gives the spec of a GGUF its vision encoder, if one is named or was published with `model`. Returns that
  // file, which must outlive the spec, or null. It is downloaded only if `needs_weights`. Throws Error.
  std::unique_ptr<const Checkpoint> settle_encoder(const std::string& model, bool needs_weights,
                                                   ModelSpec& spec) const;
};

}  // namespace stoker::cli
