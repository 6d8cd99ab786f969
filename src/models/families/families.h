#pragma once

#include <array>
#include <string_view>

#include "models/source.h"
#include "models/spec.h"

namespace stoker {

ModelSpec read_bert(ModelSource& source);
ModelSpec read_gemma3(ModelSource& source);
ModelSpec read_gemma4(ModelSource& source);
ModelSpec read_gpt_oss(ModelSource& source);
ModelSpec read_idefics3(ModelSource& source);
ModelSpec read_llama(ModelSource& source);
ModelSpec read_mistral(ModelSource& source);
ModelSpec read_mixtral(ModelSource& source);
ModelSpec read_muse_glimmer(ModelSource& source);
ModelSpec read_qwen2(ModelSource& source);
ModelSpec read_qwen3(ModelSource& source);
ModelSpec read_qwen3_moe(ModelSource& source);
ModelSpec read_qwen3_next(ModelSource& source);
ModelSpec read_qwen3_5(ModelSource& source);
ModelSpec read_qwen3_5_moe(ModelSource& source);
ModelSpec read_qwen4(ModelSource& source);
ModelSpec read_xlm_roberta(ModelSource& source);
Layer read_qwen3_5_head(ModelSource& source);
Layer read_qwen3_5_moe_head(ModelSource& source);
Layer read_qwen4_head(ModelSource& source);

struct Family {
  std::string_view name;  // model_type in config.json, or general.architecture in GGUF.
  ModelSpec (*read)(ModelSource&);
  Layer (*read_draft_head)(ModelSource&) = nullptr;  // Gives no blocks if the files have no head.
};

inline constexpr std::array kFamilies = {
    Family{"gemma3", read_gemma3},
    Family{"gemma3_text", read_gemma3},
    Family{"gemma4", read_gemma4},
    Family{"gemma4_text", read_gemma4},
    Family{"gemma4_unified", read_gemma4},
    Family{"gemma4_unified_text", read_gemma4},
    Family{"gpt_oss", read_gpt_oss},
    Family{"gpt-oss", read_gpt_oss},  // In GGUF.
    Family{"idefics3", read_idefics3},
    Family{"smolvlm", read_idefics3},
    Family{"llama", read_llama},
    Family{"mistral", read_mistral},
    Family{"mixtral", read_mixtral},
    Family{"muse_glimmer", read_muse_glimmer},
    Family{"muse-glimmer", read_muse_glimmer},  // In GGUF.
    Family{"qwen2", read_qwen2},
    Family{"qwen3", read_qwen3},
    Family{"qwen3_moe", read_qwen3_moe},
    Family{"qwen3moe", read_qwen3_moe},  // In GGUF.
    Family{"qwen3_next", read_qwen3_next, read_qwen3_5_moe_head},
    Family{"qwen3next", read_qwen3_next, read_qwen3_5_moe_head},  // In GGUF.
    Family{"qwen3_5", read_qwen3_5, read_qwen3_5_head},
    Family{"qwen3_5_text", read_qwen3_5, read_qwen3_5_head},
    Family{"qwen35", read_qwen3_5, read_qwen3_5_head},  // In GGUF.
    Family{"qwen3_5_moe", read_qwen3_5_moe, read_qwen3_5_moe_head},
    Family{"qwen3_5_moe_text", read_qwen3_5_moe, read_qwen3_5_moe_head},
    Family{"qwen35moe", read_qwen3_5_moe, read_qwen3_5_moe_head},  // In GGUF.
    Family{"qwen4_exp", read_qwen4, read_qwen4_head},
    Family{"qwen4_exp_text", read_qwen4, read_qwen4_head},
    Family{"qwen4_moe", read_qwen4, read_qwen4_head},
    Family{"qwen4_moe_text", read_qwen4, read_qwen4_head},
    Family{"qwen4exp", read_qwen4, read_qwen4_head},  // In GGUF.
    Family{"bert", read_bert},
    Family{"xlm-roberta", read_xlm_roberta},
};

}  // namespace stoker
