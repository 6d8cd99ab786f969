#pragma once

#include <array>
#include <string_view>

#include "model/source.h"
#include "model/spec.h"

namespace stoker {

ModelSpec read_llama(ModelSource& source);
ModelSpec read_mistral(ModelSource& source);
ModelSpec read_qwen2(ModelSource& source);
ModelSpec read_qwen3(ModelSource& source);

struct Family {
  std::string_view name;  // model_type in config.json, or general.architecture in GGUF.
  ModelSpec (*read)(ModelSource&);
};

inline constexpr std::array kFamilies = {
    Family{"llama", read_llama},
    Family{"mistral", read_mistral},
    Family{"qwen2", read_qwen2},
    Family{"qwen3", read_qwen3},
};

}  // namespace stoker
