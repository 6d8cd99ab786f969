#pragma once

#include <string_view>

namespace stoker::cli {

// What `stoker stages` reads by default: some 800 tokens of prose, arithmetic, code and dialogue.
extern const std::string_view kStagesText;

}  // namespace stoker::cli
