#pragma once

#include <functional>
#include <string_view>

#include "models/decoder.h"

// What later families have kept of Qwen3.5. Both throw Error.
namespace stoker {

using ReadFeedForward = std::function<Block(int layer)>;

// `prefix` is that of the text model in a multimodal folder, and `rotated_share` the family's default.
DecoderShape read_qwen_hybrid_shape(ModelSource& source, std::string_view prefix, double rotated_share);

// Routed experts, and one that every token uses.
ReadFeedForward read_qwen_hybrid_experts(Decoder& decoder, bool normalizes);

}  // namespace stoker
